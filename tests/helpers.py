"""Datasets that misbehave on purpose, and ways to run and inspect speedtune."""

import ctypes
import itertools
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import optuna
import psutil
import pytest
import torch

from speedtune import Config
from speedtune.store.database import Store
from speedtune.testing.contract import require
from speedtune.testing.pictures import COUNT, label_of, numbers_in

BIN = Path(sys.executable).parent
RELEASED = Path(__file__).parent / "released"
EXAMPLES = Path(__file__).parent.parent / "examples"
FULL_MATRIX = bool(os.environ.get("FULL_MATRIX"))
"""Every case of every check, on every variant of every library: `make matrix`."""
SECOND_CASES = "ranks_get.*False|abandoned.*encoded|(plain_pixels|one_channel).*python"
"""Those of the conformance suite that differ from a first mostly in code that all libraries share."""
SMALL = {"libraries": "torch", "batch_size": 8, "num_workers": [0, 1], "prefetch": 2, "cutoff": 0.05, "trials": 3}
"""A search that takes a few seconds."""


class Numbers(torch.utils.data.Dataset):
    """Goes wrong when it is read by one of `workers` workers."""

    def __init__(self, fault=None, workers=None, count=40):
        self.fault, self.workers, self.count = fault, workers, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        info = torch.utils.data.get_worker_info()
        if self.fault and self.workers in (None, info.num_workers if info else 0):
            if self.fault == "hang":
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
                time.sleep(3600)
            if self.fault == "segfault":
                ctypes.string_at(0)
            if self.fault == "die":
                os.kill(os.getpid(), signal.SIGKILL)
            raise ValueError(f"sample {index} is unreadable")
        return torch.full((4,), float(index)), index % 3


def libraries(*names, in_the_matrix=()):
    """As a test's cases. By default all."""
    return [
        pytest.param(
            name, marks=[pytest.mark.slow] * (name != "torch") + [pytest.mark.matrix] * (name in in_the_matrix)
        )
        for name in names or _NAMES
    ]


_NAMES = ("torch", "torchdata", "webdataset", "deeplake", "squirrel", "ffcv", "dali", "litdata", "spdl", "tensorstore")
LIBRARIES = libraries(in_the_matrix=_NAMES[3:])
"""The first three come with the base install."""


def torch_and(*names):
    """For a check of code that all libraries share. `make matrix` runs it on the others too."""
    return libraries(in_the_matrix=set(_NAMES) - {"torch", *names})


def further(*values):
    """A case that only `make matrix` runs."""
    return pytest.param(*values, marks=pytest.mark.matrix)


def paired(these, those):
    """Cases for two arguments: each value at least once, and in `make matrix` every pair."""
    chosen = {(turn % len(these), turn % len(those)) for turn in range(max(len(these), len(those)))}
    cases = []
    for pair in itertools.product(range(len(these)), range(len(those))):
        parts = [each if hasattr(each, "marks") else pytest.param(each) for each in (these[pair[0]], those[pair[1]])]
        marks = [*parts[0].marks, *parts[1].marks, *[pytest.mark.matrix] * (pair not in chosen)]
        cases.append(pytest.param(*parts[0].values, *parts[1].values, marks=marks))
    return cases


def config_for(library, batch_size=8, num_workers=2, **more):
    require(library)
    return Config(library=library, batch_size=batch_size, num_workers=num_workers, **more)


def numbers_of(batches):
    return [number for images, _ in batches for number in numbers_in(images)]


def assert_one_epoch(loader, classes=range(5)):
    batches = list(loader)
    assert len(batches) == len(loader)
    assert {len(labels) for _, labels in batches[:-1]} == {8}
    assert sorted(numbers_of(batches)) == [number for number in range(COUNT) if label_of(number) in classes]
    assert all(labels.tolist() == list(map(label_of, numbers_in(images))) for images, labels in batches)
    return numbers_of(batches)


def versions_of(*names):
    """Today's examples, and each release's where these files have changed since. Equal files need only one run."""
    folders = {}
    for folder in (EXAMPLES, *sorted(RELEASED.glob("*/examples"))):
        folders.setdefault(tuple((folder / name).read_bytes() for name in names), folder)
    ids = ["today" if folder == EXAMPLES else folder.parent.name for folder in folders.values()]
    return pytest.mark.parametrize("examples", folders.values(), ids=ids)


def needs(present, what):
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what}: see scripts/setup.sh")


def command(*arguments, **options):
    return subprocess.run([BIN / "speedtune", *map(str, arguments)], capture_output=True, text=True, **options)


def studies(storage=None):
    url = Store(storage).url
    return [optuna.load_study(study_name=name, storage=url) for name in optuna.get_all_study_names(url)]


def children():
    """Those that are alive, but for the tracker and the fork server that multiprocessing keeps for itself."""
    found = set()
    for child in psutil.Process().children(recursive=True):
        try:
            is_a_server = child.ppid() == os.getpid() and "forkserver" in str(child.cmdline())
            if child.status() != psutil.STATUS_ZOMBIE and not (
                is_a_server or "resource_tracker" in str(child.cmdline())
            ):
                found.add(child.pid)
        except psutil.Error:
            continue
    return found


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}
