"""Forgetting results, and seeing and clearing what the cache holds."""

import json
import re
import shutil
import time
from importlib.util import find_spec

import numpy as np
import pytest
from helpers import SMALL, Numbers, config_for, needs, studies
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

import speedtune
from speedtune.cache.store import Cache
from speedtune.config import save_config
from speedtune.store.database import Store

pytestmark = pytest.mark.slow


@pytest.mark.usefixtures("no_trials")
def test_copies_are_listed_with_their_results_and_go_once_those_are_forgotten(numbered, run):
    best = speedtune.tune(numbered, **{**SMALL, "libraries": "webdataset", "num_workers": 0, "trials": 2}, name="mine")
    speedtune.tune(Numbers(), **{**SMALL, "trials": 1}, name="other")
    speedtune.make_loader(numbered, config_for("torch", layout="decoded")).close()
    assert re.search(r"webdataset-\S+ .*103 samples +\S+ s ago +\S+ s ago +mine #1", run("cache")[1])
    copies = json.loads(run("cache", "--json")[1])["copies"]
    assert [(each["results"], each["last_used"] >= each["made"] - 1) for each in copies] == [
        ([], True),
        (["mine #1"], True),
    ]
    assert json.loads(run("cache", "--json", "clear", "--unused")[1])["removed"] == [copies[0]["name"]]
    assert json.loads(run("best", "--study", "mine", "--json")[1])["library"] == best.library

    assert run("forget", "mine", "mien")[0] == 2
    assert len(studies()) == 2
    assert run("forget", "mine")[:2] == (0, "Forgot 'mine #1'.\n")
    assert [each.study for each in Store(None).results()] == [each.study_name for each in studies()] == ["other #1"]
    run("cache", "clear", "--unused")
    assert Cache().entries() == []


@pytest.mark.usefixtures("no_trials")
def test_a_replaced_copy_is_unused_and_what_it_shares_counts_once(numbered, tmp_path, run):
    folder = shutil.copytree(numbered, tmp_path / "data")
    (space := tmp_path / "space.toml").write_text('layouts = ["decoded"]')
    search = {**SMALL, "num_workers": 0, "trials": 2, "space": space}
    speedtune.tune(folder, **search)
    assert "used by a stored result" in run("cache", "clear", "--unused")[1]
    (old,) = Cache().entries()
    (folder / "class4/999.jpg").write_bytes((folder / "class0/005.jpg").read_bytes() + b"new")
    speedtune.tune(folder, **search, fresh=True)
    assert len(Cache().entries()) == 2 and old.size < Cache().used_bytes() < 1.2 * old.size
    assert "none: a newer copy replaces it" in run("cache")[1]
    cleared = json.loads(run("cache", "--json", "clear", "--unused")[1])
    assert (cleared["removed"], cleared["bytes"]) == ([old.name], 0)
    assert len(speedtune.load_best(folder).loader(prepare=False).dataset) == 104


@pytest.mark.usefixtures("no_trials")
def test_list_shows_comparisons(numbered, run):
    flags = ["--libraries=torch", "--batch-size=8", "--num-workers=0", "--repeats=1", "--cutoff=0.05", "--name=grid"]
    assert run("compare", "--dataset", numbered, *flags)[0] == 0
    assert re.search(r"grid #1 +a comparison", run("list")[1])
    assert [each["study"] for each in json.loads(run("list", "--json")[1])["comparisons"]] == ["grid #1"]
    status, _, said = run("best", "--study", "grid")
    assert (status, "is a comparison" in said) == (1, True)


def test_doctor_says_which_video_reader_lacks_ffmpeg(tmp_path, run, monkeypatch):
    needs(find_spec("torchcodec") and find_spec("av"), "torchcodec and PyAV are needed")
    (tmp_path / "torchcodec.py").write_text("raise RuntimeError('Could not load libtorchcodec')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr("speedtune.cli.doctor._libraries", dict)
    readers = json.loads(run("doctor", "--json")[1])["video_readers"]
    assert "apt install ffmpeg" in readers.pop("torchcodec")
    assert readers["av"].startswith("ok, with libavcodec")


def test_doctor_and_prepare_take_their_siblings_flags(numbered, tmp_path, run, monkeypatch):
    monkeypatch.setattr("speedtune.cli.doctor._libraries", dict)
    monkeypatch.setattr("speedtune.cli.doctor.video_readers", dict)
    facts = json.loads(run("doctor", "--cache-dir", tmp_path / "c", "--storage", tmp_path / "s.db", "--json")[1])[
        "machine"
    ]
    assert (facts["cache"], facts["store"]) == (str(tmp_path / "c"), str(tmp_path / "s.db"))
    save_config(tmp_path / "loader.json", config_for("torch", layout="decoded"), "cpu")
    prepare = ["prepare", "--dataset", numbered, "--config", tmp_path / "loader.json", "--max-disk"]
    status, _, said = run(*prepare, "100kB")
    assert (status, "max_disk is 100 kB" in said, Cache().entries()) == (1, True, [])
    assert run(*prepare, "1MB")[0] == 0


def test_a_damaged_store_says_how_to_go_on(tmp_path, run):
    (tmp_path / "s.db").write_bytes(b"SQLite format 3\0" + bytes(range(256)) * 20)
    status, _, said = run("list", "--storage", tmp_path / "s.db")
    assert (status, "move it aside" in said) == (2, True)


@pytest.mark.parametrize("batches", [{"batch_size": 8}, {"batch_size": None}, {"batch_sampler": [[0, 1], [2]]}])
@pytest.mark.usefixtures("no_trials")
def test_the_plain_loaders_arguments_are_valid_as_they_stand(batches):
    search = {"libraries": "torch", "num_workers": [1, 2], "cutoff": 0.05, "trials": 3, "reuse": False}
    best = speedtune.tune(mine := DataLoader(Numbers(), num_workers=1, **batches), **search)
    own = {name: value for name, value in batches.items() if name == "batch_sampler"}
    assert len(list(DataLoader(Numbers(), **own, **best.dataloader_kwargs))) == len(mine)
    assert f"num_workers={best.dataloader_kwargs['num_workers']}, prefetch_factor=" in str(best)
    if batches.get("batch_size"):
        assert [len(labels) for _, labels in best.loader(batch_size=30)] == [30, 10]
    else:
        with pytest.raises(speedtune.InputError, match="its own batches"):
            best.loader(batch_size=30)


def test_a_call_cache_is_unused_only_after_a_week(photos, run, monkeypatch):
    with speedtune.enable():
        list(DataLoader(ImageFolder(photos, np.array), collate_fn=list))
    (calls,) = Cache().entries()
    assert "any job" in run("cache")[1]
    assert json.loads(run("cache", "--json", "clear", "--unused")[1])["removed"] == []
    monkeypatch.setattr(Cache, "last_used", lambda *_: time.time() - 8 * 86400)
    assert json.loads(run("cache", "--json", "clear", "--unused")[1])["removed"] == [calls.name]
