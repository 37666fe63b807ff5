"""Seeded faults to one call cache on a small disk, while three jobs under `enable` share it. Each batch is compared."""

import multiprocessing
import os
import random
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
import xxhash
from PIL import Image
from soak_loaders import small_disk
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms as T

import speedtune
from speedtune.cache.store import Cache
from speedtune.run.session import Session
from speedtune.run.tuner import Tuner

FAULTS = ("flipped bytes", "a cut file", "a removed file", "a kill", "a full disk", "a cleared cache")
_JOBS, _DATASETS, _SEEDS, _COUNT = 3, 3, 3, 64
_TRANSFORM = T.Compose([T.RandomResizedCrop(32), T.RandomHorizontalFlip(), T.ToTensor()])
_forks = multiprocessing.get_context("fork")


class Files(Dataset[Any]):
    def __init__(self, folder: Path) -> None:
        self.paths = [str(folder / str(number)) for number in range(_COUNT)]

    def __len__(self) -> int:
        return _COUNT

    def __getitem__(self, index: int) -> Any:
        signal = np.load(self.paths[index] + ".npz")["signal"]
        spectrum = np.abs(np.fft.rfft(signal))
        return _TRANSFORM(Image.open(self.paths[index] + ".jpg").convert("RGB")), spectrum[random.randrange(9) :][:64]


def _write(folder: Path, seed: int) -> None:
    folder.mkdir(parents=True)
    rng = np.random.default_rng(seed)
    for number in range(_COUNT):
        Image.fromarray(rng.integers(0, 256, (170, 200, 3), np.uint8)).save(folder / f"{number}.jpg")
        np.savez_compressed(folder / f"{number}.npz", signal=rng.integers(0, 9, 2**13).astype(float))
    for path in folder.iterdir():
        os.utime(path, (1e9, 1e9))


def _epoch(folder: Path, seed: int) -> list[str]:
    torch.manual_seed(seed)
    random.seed(seed)
    loader = DataLoader(Files(folder), 8, shuffle=True, num_workers=seed % 2)
    return [xxhash.xxh3_64_hexdigest(b"".join(part.numpy().tobytes() for part in batch)) for batch in loader]


class JobSoak:
    """The datasets do not fit in the budget together, so the jobs also evict each other's data."""

    def __init__(self, home: Path, seed: int) -> None:
        self._home, self._chance, self.faults = home, random.Random(seed), Counter[str]()
        self.batches, self.wrong, self.hits = (_forks.RawArray("q", _JOBS) for _ in range(3))
        torch.set_num_threads(1)
        for number in range(_DATASETS):
            _write(home / str(number), number)
        self._wanted = {(n, seed): _epoch(home / str(n), seed) for n in range(_DATASETS) for seed in range(_SEEDS)}

    def _job(self, slot: int, seed: int) -> None:
        def count(session: Session, tuner: Tuner, counts: Counter[str], differences: list[str]) -> None:
            self.hits[slot] += counts["hits"]
            self.wrong[slot] += len(differences)

        # The fast path stays on, and no spot check can turn a feature off unseen.
        vars(sys)["stderr"], chance = None, random.Random(seed)
        Session._report, Tuner.delivered = count, lambda *arguments: None  # type: ignore[assignment, method-assign]
        while True:
            with speedtune.enable(cache_dir=self._home / "disk/cache"):
                number = chance.randrange(_DATASETS)
                for seed in chance.choices(range(_SEEDS), k=4):
                    got, wanted = _epoch(self._home / str(number), seed), self._wanted[number, seed]
                    self.wrong[slot] += sum(ours != theirs for ours, theirs in zip(got, wanted, strict=True))
                    self.batches[slot] += len(got)

    def _start(self, slot: int) -> Any:
        (job := _forks.Process(target=self._job, args=(slot, self._chance.random()))).start()
        return job

    def run(self, faults: int) -> None:
        with small_disk(disk := self._home / "disk", 64 << 20):
            jobs = [self._start(slot) for slot in range(_JOBS)]
            try:
                for _ in range(faults):
                    done, until = sum(self.batches), time.monotonic() + 30
                    while sum(self.batches) == done:
                        assert time.monotonic() < until, "The jobs hang."
                        time.sleep(0.01)
                    assert all(job.is_alive() for job in jobs), f"A job has died: {[job.exitcode for job in jobs]}"
                    (disk / "filler").unlink(missing_ok=True)
                    self.faults[fault := self._chance.choice(FAULTS)] += 1
                    if fault == "a kill":
                        _kill(jobs[slot := self._chance.randrange(_JOBS)])
                        jobs[slot] = self._start(slot)
                    else:
                        with suppress(OSError, IndexError, ValueError):  # A job may have removed the file first.
                            self._damage(fault, disk)
            finally:
                for job in jobs:
                    _kill(job)

    def _damage(self, fault: str, disk: Path) -> None:
        if fault == "a full disk":
            (disk / "filler").write_bytes(bytes(psutil.disk_usage(str(disk)).free))
        elif fault == "a cleared cache":
            for entry in (cache := Cache(disk / "cache")).entries():
                cache.remove(entry.name)
        elif fault == "a removed file":
            self._chance.choice(sorted(disk.glob("cache/*/data/*"))).unlink()
        else:
            path = self._chance.choice([*sorted(disk.rglob("*.values")), *3 * list(disk.rglob("index"))])
            with path.open("r+b", buffering=0) as file:
                if fault == "a cut file":
                    file.truncate(self._chance.randrange(path.stat().st_size))
                for _ in range(200 * (fault == "flipped bytes")):
                    os.pwrite(file.fileno(), self._chance.randbytes(2), self._chance.randrange(path.stat().st_size))


def _kill(job: Any) -> None:
    with suppress(psutil.Error):
        (process := psutil.Process(job.pid)).suspend()
        for child in process.children(recursive=True):
            with suppress(psutil.Error):
                child.kill()
    job.kill()
    job.join()
