from functools import partial

import numpy as np
import pytest
import torch
from helpers import FULL_MATRIX, SECOND_CASES
from samples import write_coco, write_lake, write_shards
from source_contract import SourceContract
from tabular import write_captioned_shards, write_label_table, write_parquet, write_zarr
from torch.utils.data import TensorDataset

from speedtune.cache.store import Cache
from speedtune.libraries.registry import library_names
from speedtune.planning.preparing import make_job, with_a_snapshot
from speedtune.sources.resolve import open_source
from speedtune.testing import LibraryContract
from speedtune.testing.awkward_samples import Captioned, Uniform

ALL_BUT_ONE = "^(?!test_awkward_images.*resized-crop)"
"""An optional library is read end to end once, and has the rest of its conformance run in `make matrix`."""
EVERY_LAYOUT = ("source", "decoded", "encoded")


class Strictly(LibraryContract):
    every_variant, refuses = FULL_MATRIX, {}


class TestTorch(Strictly):
    library = "torch"


@pytest.mark.slow
class TestTorchData(Strictly):
    library, further = "torchdata", SECOND_CASES


@pytest.mark.slow
class TestWebDataset(Strictly):
    library, further = "webdataset", SECOND_CASES


@pytest.mark.slow
class TestDeepLake(Strictly):
    library, further = "deeplake", ALL_BUT_ONE


@pytest.mark.slow
class TestFFCV(Strictly):
    library, further = "ffcv", ALL_BUT_ONE


@pytest.mark.slow
class TestDALI(Strictly):
    further = ALL_BUT_ONE
    library, refuses = (
        "dali",
        {
            **dict.fromkeys(["unknown steps", "other samples"], EVERY_LAYOUT),
            **dict.fromkeys(["awkward files", "pixels in memory"], ("source",)),
        },
    )


@pytest.mark.slow
class TestSquirrel(Strictly):
    library, further = "squirrel", ALL_BUT_ONE


@pytest.mark.slow
class TestLitData(Strictly):
    library, further = "litdata", ALL_BUT_ONE


@pytest.mark.slow
class TestSPDL(Strictly):
    library, further = "spdl", ALL_BUT_ONE


class TestTensorStore(Strictly):
    library, further = "tensorstore", ALL_BUT_ONE


def test_every_library_is_held_to_its_contract():
    assert {each.library for each in Strictly.__subclasses__()} == set(library_names())


PIXELS = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (9, 1, 8, 6), np.uint8))
DATA = {
    "folder": lambda root, numbered: numbered,
    "generated": lambda root, numbered: "random:count=9,size=16",
    "tensors": lambda root, numbered: TensorDataset(PIXELS, torch.arange(9)),
    "coco": lambda root, numbered: write_coco(root),
    "tar": write_shards,
    "captioned shards": write_captioned_shards,
    "parquet": write_parquet,
    "parquet with no image": partial(write_parquet, names=("label", "caption")),
    "table of labels": write_label_table,
    "zarr": write_zarr,
    "deeplake": write_lake,
    "deeplake arrays": partial(write_lake, kind="array"),
    "captions": lambda root, numbered: Captioned(),
    "frozen images": lambda root, numbered: list(zip(PIXELS, range(9), strict=True)),
    "frozen samples": lambda root, numbered: Uniform(),
}


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=[pytest.mark.slow] * ("lake" in name or name == "zarr")) for name in DATA],
)
def data(request, tmp_path_factory, numbered):
    return DATA[request.param](tmp_path_factory.mktemp("source") / "data", numbered)


class TestSources(SourceContract):
    further = "(a_copy_of_it|a_part_has|order_asked|keys_repeat).*zarr"  # each opening starts TensorStore anew

    @pytest.fixture
    def opened(self, data):
        def opened():
            job = make_job(open_source(data, Cache(), convert=True, data_version=1), None, None, Cache())
            return with_a_snapshot(job).at("decoded").source

        return opened
