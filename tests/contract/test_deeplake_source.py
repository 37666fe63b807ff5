"""Deep Lake datasets as sources, and tuning on a library's own format."""

import pytest
from helpers import SMALL, assert_one_epoch, config_for, further, numbers_of, snapshot, studies
from samples import labelled_files, write_lake, write_shards

import speedtune
from speedtune import make_loader
from speedtune.cache.store import Cache


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["image", "bytes", "array"])
def test_deep_lake_reads_its_dataset_in_place(numbered, tmp_path, kind):
    lake = write_lake(tmp_path / "lake", numbered, kind)
    before = snapshot(lake)
    for workers in (0, 2):
        with make_loader(lake, config_for("deeplake", num_workers=workers), classes="class0,class3") as loader:
            assert loader.config.layout == "source"
            assert_one_epoch(loader, [0, 3])
    assert Cache().entries() == []
    assert_one_epoch(make_loader(lake, config_for("webdataset")))
    assert snapshot(lake) == before


@pytest.mark.slow
def test_a_changed_deep_lake_dataset_is_not_served_from_an_old_copy(numbered, tmp_path):
    lake, config = write_lake(tmp_path / "lake", numbered), config_for("torch", layout="decoded")
    make_loader(lake, config).close()
    import deeplake

    dataset = deeplake.open(str(lake))
    dataset[0]["pictures"] = labelled_files(numbered, mixed=False)[9][0]
    dataset.commit()
    assert numbers_of(make_loader(lake, config, shuffle=False))[:2] == [9, 1]


@pytest.mark.slow
@pytest.mark.parametrize("library", [further("webdataset"), "deeplake"])
def test_tuning_tries_a_librarys_own_format_in_place(numbered, tmp_path, library):
    data = (write_shards if library == "webdataset" else write_lake)(tmp_path / "data", numbered)
    best = speedtune.tune(data, **{**SMALL, "libraries": library, "num_workers": 1, "trials": 4})
    assert (library, "source") in {(t.params["library"], t.params["layout"]) for t in studies()[0].trials if t.value}
    assert_one_epoch(speedtune.load_best(data).loader())
    assert best._record.left_out == {}
