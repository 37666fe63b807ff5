"""`tune` on the user's own `Dataset`, as they would call it."""

import contextlib
import pickle
import sqlite3
import threading
import zipfile
from dataclasses import replace

import h5py
import lmdb
import numpy as np
import pytest
import torch
from helpers import SMALL
from own_datasets import COUNT, Own
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms as T

import speedtune
from speedtune.measure.process.setup import mapped_buffers, pack
from speedtune.measure.runner import TrialRunner

SEARCH = {**SMALL, "trials": 4}


class Photos(Own):
    def __init__(self, photos):
        self.paths, self.transform = sorted(photos.rglob("*.jpg")), T.Compose([T.RandomResizedCrop(16), T.ToTensor()])

    def __getitem__(self, index):
        return self.transform(Image.open(self.paths[index]).convert("RGB")), index


@pytest.mark.slow
def test_a_winner_on_the_fast_path_is_stored_explained_and_built(photos, tmp_path, monkeypatch):
    measure = TrialRunner.measure

    def favour_the_cache(runner, config, *arguments, **keywords):
        reading, usage = measure(runner, config, *arguments, **keywords)
        return replace(reading, rate=1000.0 if "reuse" in config.options else 100.0), usage

    monkeypatch.setattr(TrialRunner, "measure", favour_the_cache)
    mine = DataLoader(Photos(photos), 8, num_workers=1)
    best = speedtune.tune(mine, **SEARCH)
    assert best.config.options["reuse"] == "reads"
    text = " ".join(str(best).split())
    assert "what they decode is cached" in text and "for the call cache" in text and "First epoch" in text

    best.save(tmp_path / "loader.json")
    for loader in (speedtune.load_best(mine).loader(), speedtune.make_loader(mine, tmp_path / "loader.json")):
        first, second = (torch.cat([images for images, _ in loader]) for _ in range(2))
        assert loader.config == best.config and len(first) == COUNT and not torch.equal(first, second)
        assert loader.readers.counts["hits"] >= COUNT
    assert "reuse" not in speedtune.load_best(mine, reuse=False).config.options
    assert "reuse" not in speedtune.make_loader(mine, best.config, reuse=False).config.options
    without = speedtune.tune(mine, reuse=False, **SEARCH)
    assert "reuse" not in without.config.options and "Your Dataset" not in str(without)


class Handles(Own):
    def __init__(self, folder):
        numbers = np.arange(COUNT)
        with h5py.File(folder / "x.h5", "w") as file:
            file["x"] = numbers
        with zipfile.ZipFile(folder / "x.zip", "w") as archive, lmdb.open(str(folder / "x.lmdb")) as environment:
            for number in numbers:
                archive.writestr(str(number), str(number))
                with environment.begin(write=True) as transaction:
                    transaction.put(b"%d" % number, b"%d" % number)
        with contextlib.closing(sqlite3.connect(folder / "x.db")) as connection, connection:
            connection.execute("CREATE TABLE x (n)")
            connection.executemany("INSERT INTO x VALUES (?)", numbers[:, None].tolist())
        np.save(folder / "x.npy", numbers)
        self.hdf5, self.archive = h5py.File(folder / "x.h5")["x"], zipfile.ZipFile(folder / "x.zip")
        self.lmdb, self.lock = lmdb.open(str(folder / "x.lmdb"), readonly=True, lock=False), threading.Lock()
        self.sqlite, self.mapped = sqlite3.connect(folder / "x.db"), np.load(folder / "x.npy", mmap_mode="r")

    def __getitem__(self, index):
        with self.lock, self.lmdb.begin() as transaction:
            (row,) = self.sqlite.execute("SELECT n FROM x WHERE n = ?", (index,)).fetchone()
            found = self.hdf5[index], self.archive.read(str(index)), transaction.get(b"%d" % index), row
        return torch.tensor([*map(int, found), self.mapped[index], isinstance(self.mapped, np.memmap) * index])


@pytest.mark.slow
def test_a_dataset_that_holds_open_files_and_a_lock_is_tuned(tmp_path):
    best = speedtune.tune(DataLoader(Handles(tmp_path), 8), **SEARCH)
    assert "gave no rate" not in str(best)
    with best.loader() as loader:
        for _ in range(2):
            assert torch.cat(list(loader)).tolist() == [[index] * 6 for index in range(COUNT)]


def test_trials_map_large_arrays_and_memmaps_and_cannot_change_them(tmp_path):
    np.save(tmp_path / "x.npy", array := np.arange(1 << 21).reshape(2048, -1))
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r+")
    given = [array.T, torch.from_numpy(array.copy()), mapped[5::2, 3:], array[:600]]
    packed = pack(given)
    assert len(packed.pickled) < 5000 < len(pickle.dumps(mapped[:1]))
    places = packed.write_buffers(tmp_path / "arrays")
    assert len(places) == 2
    for _ in range(2):
        copies = pickle.loads(packed.pickled, buffers=mapped_buffers(tmp_path / "arrays", places))
        assert all(map(np.array_equal, copies, given))
        for each in copies:
            each[0] = -1
    assert np.array_equal(mapped, array)
