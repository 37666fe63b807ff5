"""One seeded fault at a time, to a loader's copy or to its call cache. Each sample is compared."""

import faulthandler
import gc
import multiprocessing
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from PIL import Image
from soak_leftovers import check_nothing_is_left, spare_the_present_children
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import PILToTensor

import speedtune
from speedtune.engines import kit
from speedtune.libraries.registry import load_library

COUNT, SIDE, BATCH = 160, 48, 8
DAMAGES = ("flipped bytes", "a cut file", "a removed file")
FAULTS = (*DAMAGES, "flipped bytes", "a cut file", "a kill", "a full disk", "failing writes")
MOMENTS = ("before a loader", "between epochs", "in an epoch")
_LONGEST_RUN = 30
_DISK_BYTES = 128 << 20
"""speedtune takes a quarter of a disk at most, and FFCV's smallest copy needs 18 MB."""
_forks = multiprocessing.get_context("fork")


class Own(Dataset[Any]):
    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Any:
        return np.array(Image.open(self.paths[index]).convert("RGB")).transpose(2, 0, 1).copy(), index


@dataclass(frozen=True)
class Target:
    name: str
    count: int
    build: Callable[[Path], Any]
    """A loader, given its cache."""


class LoaderSoak:
    def __init__(self, home: Path, libraries: list[str], seed: int) -> None:
        torch.set_num_threads(1)  # a pool of threads does not survive a fork
        self.home, self.libraries, self.seed = home, libraries, seed
        self.log, self.shared = home / "log", set(os.listdir("/dev/shm"))
        self.faults: Counter[str] = Counter()
        self.samples, self.named = _forks.Value("q", lock=False), 0
        self.paths = [home / "data" / f"{n:03}" / ("x.jpg" if n % 2 else "x.png") for n in range(COUNT)]
        for path, pixels in zip(
            self.paths, np.random.default_rng(0).integers(0, 256, (COUNT, SIDE, SIDE, 3)), strict=True
        ):
            path.parent.mkdir(parents=True)
            Image.fromarray(pixels.astype(np.uint8)).save(path)
            os.utime(path, (0, 0))  # A file that was just written would not be cached.
        self.expected = torch.stack([PILToTensor()(Image.open(path)) for path in self.paths])
        for name in libraries:
            load_library(name)
        kit.load()
        if "ffcv" in libraries:  # which compiles here, once
            self._compare(self._from_a_copy("ffcv", "decoded", 1, {}, home / "first"), COUNT)
        spare_the_present_children()
        gc.freeze()

    def _from_a_copy(self, library: str, layout: str, workers: int, options: dict[str, Any], cache: Path) -> Any:
        config = speedtune.Config(
            library=library, layout=layout, batch_size=BATCH, num_workers=workers, options=options
        )
        return speedtune.make_loader(self.home / "data", config, transform=PILToTensor(), cache_dir=cache)

    def _target(self, chance: random.Random) -> Target:
        workers, kind = chance.choice([0, 2]), chance.choice([*self.libraries, "cached", "cached", "frozen"])
        if kind in self.libraries:
            layout, options = chance.choice(["encoded", "decoded"]), chance.choice([{}, {"engine": "python"}])
            options |= {"method": chance.choice(["thread", "process"])} if kind == "torchdata" else {}
            return Target(f"{kind}-{layout}", COUNT, partial(self._from_a_copy, kind, layout, workers, options))
        means, own = "reads" if kind == "cached" else "", DataLoader(Own(self.paths), BATCH, shuffle=True)
        setting: Any = {"options": {"reuse": means}} if means else {"layout": "decoded"}
        config = speedtune.Config(library="torch", batch_size=BATCH, num_workers=workers, **setting)
        keywords: Any = {"data_version": 1, "convert": not means}
        build = lambda cache: speedtune.make_loader(own, config, cache_dir=cache, **keywords)  # noqa: E731
        return Target(kind, len(own.dataset), build)

    def _compare(self, loader: Any, count: int, after_a_batch: Callable[[int], None] = lambda number: None) -> None:
        seen = []
        for number, (images, labels) in enumerate(loader):
            assert torch.equal(images, self.expected[labels]), f"Wrong samples among {labels.tolist()}"
            seen += labels.tolist()
            after_a_batch(number)
        assert sorted(seen) == list(range(count)), "Samples are lost or repeated"
        self.samples.value += count

    def _train(self, target: Target, cache: Path, epochs: int = 2) -> None:
        with target.build(cache) as loader:
            for _ in range(epochs):
                self._compare(loader, target.count)

    def fault(self, number: int) -> None:
        chance = random.Random(f"{self.seed} {number}")
        target, fault = self._target(chance), chance.choice(FAULTS)
        cache = self.home / "caches" / target.name
        self.log.write_text(f"Fault {number}: {fault}, to {target.name}\n")
        if fault in DAMAGES:
            self._run(partial(self._damaged, target, cache, fault, chance))
        else:
            shutil.rmtree(cache, ignore_errors=True)
            if fault == "a kill":
                self._run(partial(self._train, target, cache, 10**6), kill_at=partial(_has_begun, cache, chance))
                self._run(partial(self._train, target, cache))
            elif fault == "a full disk":
                with small_disk(cache, _DISK_BYTES):
                    self._run(partial(self._hindered, target, cache, partial(_filled, cache, chance)))
            else:
                self._run(partial(self._hindered, target, cache, partial(_limited, chance)))
        left = [*cache.glob("*.speedtune-partial"), *cache.glob("*.speedtune-scratch")]
        assert not left, f"Left behind: {left}\n{self.log.read_text()}"
        self.faults[fault] += 1
        self.named += "is damaged" in self.log.read_text()

    def _run(self, work: Callable[[], None], kill_at: Callable[[], None] | None = None) -> None:
        def logged() -> None:
            for stream in (1, 2):
                os.dup2(os.open(self.log, os.O_WRONLY | os.O_APPEND), stream)
            faulthandler.enable()
            faulthandler.register(signal.SIGUSR1)
            work()

        (run := _forks.Process(target=logged)).start()
        if kill_at:
            kill_at()
            run.kill()
        run.join(_LONGEST_RUN)
        if run.is_alive():
            psutil.Process(run.pid).send_signal(signal.SIGUSR1)  # to show where
            run.join(1)
        assert run.exitcode == (-9 if kill_at else 0), f"It failed or hung ({run.exitcode}):\n{self.log.read_text()}"
        check_nothing_is_left(self.shared, self.log)

    def _damaged(self, target: Target, cache: Path, damage: str, chance: random.Random) -> None:
        moment, at_batch = chance.choice(MOMENTS), chance.randrange(target.count // BATCH - 1)
        print(moment, flush=True)
        if moment == "before a loader":
            self._train(target, cache, 1)
            _damage(cache, damage, chance)
            return self._train(target, cache)
        # Another process does it, so that it can fall in the middle of a read.
        is_due = _forks.Event()
        (other := _forks.Process(target=lambda: is_due.wait(60) and _damage(cache, damage, chance))).start()
        with target.build(cache) as loader:
            self._compare(loader, target.count)
            if moment == "between epochs":
                is_due.set()
                other.join()
            self._compare(loader, target.count, lambda number: is_due.set() if number == at_batch else None)
            other.join()
            self._compare(loader, target.count)

    def _hindered(self, target: Target, cache: Path, hindrance: Callable[[], Any]) -> None:
        """It may refuse to make a copy. Whatever it delivers must be right, then and afterwards."""
        with hindrance():
            try:
                loader = target.build(cache)
            except speedtune.SpeedtuneError as error:
                print(error, file=sys.stderr)
            else:
                with loader:
                    self._compare(loader, target.count)
                    self._compare(loader, target.count)
        self._train(target, cache)


def _damage(cache: Path, damage: str, chance: random.Random) -> None:
    """Half the time by size, and otherwise any file as likely as another."""
    files = sorted(path for path in cache.glob("[!.]*/**/*") if path.is_file() and path.stat().st_size)
    files += sorted(cache.glob("*.speedtune-note"))
    sizes = [path.stat().st_size for path in files]
    (path,) = chance.choices(files, sizes if chance.random() < 0.5 else None)
    size = path.stat().st_size
    print(f"{path.relative_to(cache)}, of {size} bytes", flush=True)
    if damage == "a removed file":
        path.unlink()
    elif damage == "a cut file":
        os.truncate(path, int(size * chance.random() ** 3))
    else:
        used = np.flatnonzero(np.fromfile(path, np.uint8)).tolist() or [0]  # much of some files is padding
        with path.open("r+b", buffering=0) as file:
            for at in chance.choices(used, k=chance.choice([1, 1, 3, 50])):
                os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, at)[0] ^ chance.randrange(1, 256)]), at)


def _has_begun(cache: Path, chance: random.Random) -> None:
    until = time.monotonic() + 30
    while not (any(cache.glob("*.speedtune-*/data")) or time.monotonic() > until):
        time.sleep(0.001)
    time.sleep(0.3 * chance.random() ** 2)


@contextmanager
def _limited(chance: random.Random) -> Iterator[None]:
    """Below 100 kB, the limit would also stop the workers' shared memory."""
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (chance.randrange(130_000, 1_100_000), usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


@contextmanager
def small_disk(folder: Path, size: int) -> Iterator[None]:
    folder.mkdir(parents=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


@contextmanager
def _filled(folder: Path, chance: random.Random) -> Iterator[None]:
    """It still seems to have room, as when another program fills it a moment later."""
    usage, roomy = shutil.disk_usage, shutil.disk_usage(folder)
    shutil.disk_usage = lambda path: roomy
    with (filler := folder / "filler").open("wb") as file:
        os.posix_fallocate(file.fileno(), 0, _DISK_BYTES - int(1_200_000 * chance.random() ** 2))
    try:
        yield
    finally:
        filler.unlink()
        shutil.disk_usage = usage
