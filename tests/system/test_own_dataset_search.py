"""`tune` on the user's own `Dataset`, as they would call it."""

import contextlib
import pickle
import random
import sqlite3
import threading
import time
import zipfile

import h5py
import lmdb
import numpy as np
import pytest
import torch
from helpers import SMALL, studies
from PIL import Image
from reusing import COUNT, Own, write_pictures
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms as T

import speedtune
from speedtune.measure.process.setup import mapped_buffers, pack

SEARCH = {**SMALL, "trials": 4}


class Features(Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        time.sleep(0.005)
        values = np.full(100, float(index))
        return values + random.random()


@pytest.mark.slow
def test_the_winner_keeps_the_fixed_part_and_the_summary_says_where(tmp_path):
    mine = DataLoader(Features(), 8, num_workers=1)
    best = speedtune.tune(mine, **SEARCH)
    assert best.config.options["reuse"] == "fixed"
    text = " ".join(str(best).split())
    assert "what Features does before" in text and "test_own_dataset_search.py, line" in text
    assert "for what is kept" in text and "First epoch" in text
    best.save(tmp_path / "loader.json")
    for loader in (speedtune.load_best(mine).loader(), speedtune.make_loader(mine, tmp_path / "loader.json")):
        first, second = (torch.cat(list(loader))[:, 0] for _ in range(2))
        assert loader.config == best.config and first.floor().tolist() == second.floor().tolist() == list(range(64))
        assert not torch.equal(first, second)
    assert "reuse" not in speedtune.load_best(mine, reuse=False).config.options
    assert "reuse" not in speedtune.make_loader(mine, best.config, reuse=False).config.options
    without = speedtune.tune(mine, reuse=False, **SEARCH)
    assert "reuse" not in without.config.options and "Your Dataset" not in str(without)


@pytest.mark.slow
def test_a_dataset_that_only_reads_images_is_tried_on_a_copy_of_them(tmp_path, home):
    class Photos(Own):
        paths, transform = write_pictures(tmp_path), T.Compose([T.RandomCrop(16), T.ToTensor()])

        def __getitem__(self, index):
            return self.transform(Image.open(self.paths[index]).convert("RGB")), index

    (tmp_path / "space.toml").write_text('layouts = ["decoded"]')
    best = speedtune.tune(DataLoader(Photos(), 8), space=tmp_path / "space.toml", **SEARCH)
    assert any(trial.params["layout"] == "decoded" and trial.value for trial in studies()[0].trials)
    assert "frozen" not in str(best)
    assert torch.cat([labels for _, labels in best.loader()]).tolist() == list(range(COUNT))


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


def test_an_open_file_that_is_edited_is_read_again(tmp_path):
    class Rows(Own):
        def __init__(self):
            self.file = h5py.File(tmp_path / "x.h5", "w")
            self.file["x"] = np.zeros(COUNT)
            self.file.flush()
            time.sleep(0.05)

        def __getitem__(self, index):
            time.sleep(0.001)
            return self.file["x"][index]

    config = speedtune.Config(library="torch", batch_size=COUNT, options={"reuse": "fixed"})
    with speedtune.make_loader(dataset := Rows(), config, shuffle=False) as loader:
        assert loader.readers.job.findings.cuts and not any(next(iter(loader)).any() for _ in range(2))
        dataset.file["x"][5] = 1
        dataset.file.flush()
        assert next(iter(loader)).nonzero().tolist() == [[5]]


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
