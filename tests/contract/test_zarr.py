"""Zarr and N5 as sources."""

import subprocess
import sys

import numpy as np
import pytest
from helpers import assert_one_epoch, children, config_for
from tabular import arrays_of, in_order, write_zarr

from speedtune import InputError, make_loader
from speedtune.cache.store import Cache
from speedtune.sources.resolve import open_source
from speedtune.sources.tables.zarr import ArrayTable
from speedtune.testing.pictures import COUNT

pytestmark = pytest.mark.slow

# In a process of its own, since one that has used TensorStore cannot fork.
WRITE_N5 = """
import sys, numpy, tensorstore
for name, values in numpy.load(sys.argv[1]).items():
    spec = {"driver": "n5", "kvstore": f"file://{sys.argv[2]}/{name}/"}
    tensorstore.open(spec, create=True, dtype=values.dtype, shape=values.shape).result().write(values).result()
"""


@pytest.mark.parametrize(("version", "library", "workers"), [(2, "torch", 2), (3, "torch", 0), (3, "torchdata", 2)])
def test_zarr_is_read_in_place_and_leaves_no_process(numbered, tmp_path, version, library, workers):
    path, before = write_zarr(tmp_path / "data", numbered, version), children()
    with make_loader(path, config_for(library, num_workers=workers)) as loader:
        assert assert_one_epoch(loader) != assert_one_epoch(loader)
    assert children() == before


@pytest.mark.parametrize("axes", ["as they are", "reversed, as Python's N5 libraries store them"])
def test_n5(numbered, tmp_path, axes):
    arrays = {name: values if axes == "as they are" else values.T for name, values in arrays_of(numbered).items()}
    np.savez(tmp_path / "arrays.npz", **arrays)
    subprocess.run([sys.executable, "-c", WRITE_N5, tmp_path / "arrays.npz", tmp_path / "data.n5"], check=True)
    assert_one_epoch(make_loader(tmp_path / "data.n5", config_for("torch", layout="decoded")))


def test_an_epoch_reads_each_chunk_once(numbered, tmp_path, monkeypatch):
    loader, read, rows = (
        make_loader(write_zarr(tmp_path / "data", numbered), config_for("torch", 8, 0)),
        [],
        ArrayTable.rows,
    )
    monkeypatch.setattr(ArrayTable, "rows", lambda self, chunk, *more: read.append(chunk) or rows(self, chunk, *more))
    assert_one_epoch(loader)
    assert sorted(chunk.number for chunk in read) == list(range(0, COUNT, 10))


def test_volumes_keep_their_values_and_arrays_must_agree_in_length(tmp_path):
    arrays = {
        "volume": np.random.default_rng(0).random((12, 3, 4, 5), np.float32),
        "age": np.arange(12.0),
        "grid": np.arange(5),
    }
    path = write_zarr(tmp_path / "data", None, arrays=arrays)
    with pytest.raises(InputError, match=r"differ in their number of samples.*grid has 5"):
        open_source(path, Cache())
    volumes, ages = map(np.concatenate, zip(*in_order(path, columns="volume,age"), strict=True))
    assert (volumes.dtype, volumes.tolist(), ages.tolist()) == (np.float32, arrays["volume"].tolist(), list(range(12)))
    assert len(open_source(path / "volume", Cache())) == 12


def test_a_bad_chunk_is_named_or_skipped(numbered, tmp_path):
    path = write_zarr(tmp_path / "data", numbered)
    (path / "images/c/2/0/0/0").write_bytes(b"not a chunk")
    with pytest.raises(InputError, match=r"data, row 20: the 10 rows from here on cannot be read.*images/c/2"):
        open_source(path, Cache())
    assert sum(len(labels) for _, labels in in_order(path, skip_bad=True)) == COUNT - 10


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("version", "dtype"), [(2, "U3"), (2, "S3"), (2, "T"), (3, "U3"), (3, "T"), (2, "M8[s]")])
def test_an_array_that_is_not_of_numbers_is_refused_by_name(version, dtype, tmp_path):
    names = np.array(["2020", "2021"], dtype)
    path = write_zarr(tmp_path / "data", None, version, {"x": np.arange(2), "names": names})
    with pytest.raises(InputError, match=r"column names of .*data cannot be read: it holds .* not numbers"):
        in_order(path)
    assert in_order(path, columns="x")[0][0].tolist() == [0, 1]
