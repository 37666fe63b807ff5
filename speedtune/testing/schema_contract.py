"""Test a library on samples that are more than an image and a class label."""

from typing import Any

import numpy as np
import pytest
from torch.utils.data import DataLoader, default_collate
from torchvision import transforms as T

from speedtune.errors import UnsupportedError
from speedtune.testing.awkward_samples import COUNT, Assorted, Captioned, Uniform, assert_same
from speedtune.testing.contract import Build, Contract, on_every_reader


class SchemaContract(Contract):
    @on_every_reader
    @pytest.mark.parametrize(("dataset", "collate"), [(Assorted, list), (Uniform, None)])
    def test_any_tree_arrives_as_from_a_data_loader(
        self, build: Build, variant: dict[str, Any], dataset: Any, collate: Any
    ) -> None:
        theirs = DataLoader(dataset(), 8, collate_fn=collate)
        if variant["layout"] == "encoded":
            with pytest.raises(UnsupportedError, match="no files to keep encoded"):
                build(theirs, convert=True)
        elif loader := self.unless_refused("other samples", variant, lambda: build(theirs, convert=True)):
            assert_same(list(loader), list(theirs))

    @on_every_reader
    def test_other_fields_stay_with_their_image(self, build: Build, variant: dict[str, Any]) -> None:
        source, transform = Captioned(), T.Compose([T.CenterCrop(10), T.RandomHorizontalFlip(1), T.ToTensor()])
        if variant["layout"] == "encoded":
            with pytest.raises(UnsupportedError, match="no files to keep encoded"):
                build(source, transform=transform)
        elif loader := self.unless_refused("pixels in memory", variant, lambda: build(source, transform=transform)):
            batches = list(loader)
            assert sorted(np.concatenate([batch["row"] for batch in batches])) == list(range(COUNT))
            for batch in batches:
                samples = [each | {"image": transform(each["image"])} for each in source.samples(batch["row"].numpy())]
                assert_same(batch, default_collate(samples), atol=1e-6)
