"""convert=True: copies of an opaque Dataset."""

import gc
import random
import resource

import pytest
import torch
from helpers import LIBRARIES, SMALL, Numbers, config_for, studies, torch_and
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms as T

import speedtune
from speedtune import SpeedtuneError, UnsupportedError, make_loader
from speedtune.cache.store import Cache


class Drawn(Dataset):
    def __len__(self):
        return 21

    def __getitem__(self, index):
        return Image.new("RGB", (20 + index, 16), (index, 9, 200)), index % 4


class Noisy(Dataset):
    def __init__(self, log=None):
        self._log = [log]

    def __len__(self):
        return 21

    def __getitem__(self, index):
        if self._log[0]:
            self._log[0].touch()
        return {"wave": torch.ones(index), "text": "é" * index, "noise": random.random()}


@pytest.mark.parametrize("library", torch_and("litdata", "dali"))
def test_images_from_an_opaque_dataset_reach_every_library(library):
    transform = T.Compose([T.CenterCrop(12), T.ToTensor()])
    config = config_for(library, 32, layout="decoded")
    with pytest.warns(UserWarning, match="convert=True"):
        assert make_loader(Drawn(), config, transform=transform).config.layout == "source"
    ((images, labels),) = make_loader(Drawn(), config, transform=transform, convert=True, shuffle=False)
    torch.testing.assert_close(images, torch.stack([transform(Drawn()[index][0]) for index in range(21)]))
    assert labels.tolist() == [index % 4 for index in range(21)]


@pytest.mark.parametrize("library", LIBRARIES[:6])
def test_other_samples_are_frozen_as_they_came(library):
    own = DataLoader(Noisy(), 8, collate_fn=lambda samples: samples)
    with make_loader(own, config_for(library, layout="decoded"), convert=True) as loader:
        first, second = ([sample for batch in loader for sample in batch] for _ in range(2))
    assert [(len(sample["wave"]), sample["text"]) for sample in first] == [(n, "é" * n) for n in range(21)]
    assert [sample["noise"] for sample in first] == [sample["noise"] for sample in second]


def test_only_data_version_lets_a_copy_be_reused(tmp_path):
    def reads(**keywords):
        (log := tmp_path / "read").unlink(missing_ok=True)
        make_loader(Noisy(log), config_for("torch", 1, layout="decoded"), convert=True, **keywords).close()
        gc.collect()
        return log.exists()

    assert [reads(), reads()] == [True, True]
    assert not any(entry.name.startswith("samples") for entry in Cache().entries())
    assert [reads(data_version=1), reads(data_version="1", prepare=False), reads(data_version=2)] == [True, False, True]
    with pytest.raises(speedtune.SpeedtuneError, match="prepare=True"):
        reads(data_version=3, prepare=False)


@pytest.mark.parametrize("fault", ["raise", "die"])
def test_a_dataset_that_fails_leaves_no_copy(fault):
    with pytest.raises(UnsupportedError, match="cannot be copied"):
        make_loader(Numbers(fault), config_for("webdataset"), convert=True)
    assert Cache().entries() == []


@pytest.mark.slow
@pytest.mark.usefixtures("no_trials")
def test_tuning_tries_copies_only_when_told_to_and_within_the_disk_budget():
    search = {**SMALL, "libraries": "torch,webdataset", "num_workers": 0, "trials": 4}
    best = speedtune.tune(Numbers(), convert=True, **search)
    assert {"torch", "webdataset"} == {
        t.params["library"] for t in studies()[0].trials if t.params["layout"] == "decoded" and t.value
    }
    assert "frozen" in str(best)
    assert "convert=True" in str(best).splitlines()[-2]
    assert sum(len(labels) for _, labels in best.loader()) == 40
    with pytest.raises(speedtune.NotTunedError, match="convert"):
        speedtune.load_best(Numbers())
    assert "max_disk" in speedtune.tune(Numbers(), convert=True, max_disk=100, **search)._record.left_out["webdataset"]


def test_folds_of_one_dataset_and_version_do_not_share_a_copy():
    for fold in (list(range(100)), list(range(100, 200)), torch.arange(200, 300)):
        config = config_for("torch", 100, 0, layout="decoded")
        data = torch.utils.data.Subset(Numbers(count=300), fold)
        ((rows, _),) = make_loader(data, config, convert=True, data_version=1, shuffle=False)
        assert rows[:, 0].tolist() == list(fold)


@pytest.mark.slow
def test_a_deep_lake_copy_whose_writes_fail_is_not_published(tmp_path):
    config = config_for("deeplake", num_workers=0, layout="decoded")
    data, limits = "random:count=400,size=32", resource.getrlimit(resource.RLIMIT_FSIZE)
    speedtune.make_loader(data, config_for("torch", num_workers=0)).close()
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        with pytest.raises(SpeedtuneError, match="Cannot write a copy"):
            speedtune.make_loader(data, config)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not [entry for entry in Cache().entries() if "deeplake" in entry.name]
