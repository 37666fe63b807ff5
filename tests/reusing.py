"""Compare a loader that reuses a dataset's work with one that runs the dataset's code, for the same draws."""

import os
import tempfile
import time
import warnings

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

import speedtune

COUNT = 12
_TALLY = tempfile.TemporaryFile()  # noqa: SIM115
_WRITTEN = _TALLY.fileno()


def slow(value):
    """Stands for work that is worth keeping. Its calls in all processes are counted."""
    os.write(_WRITTEN, b".")
    time.sleep(0.0005)
    return value


def slow_calls():
    return os.fstat(_WRITTEN).st_size


class Own(Dataset):
    def __len__(self):
        return COUNT


def of(function):
    """A dataset whose `__getitem__` calls this."""

    class Calling(Own):
        def __getitem__(self, index):
            return function(index)

    return Calling()


def picture(number, height=40, width=48):
    coarse = np.random.default_rng(number).integers(0, 256, (5, 6, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def write_pictures(folder, suffix="png"):
    paths = [folder / f"{number}.{suffix}" for number in range(COUNT)]
    for number, path in enumerate(paths):
        picture(number, 40 + number, 60 - number).save(path)
    let_files_settle()
    return paths


def let_files_settle():
    """A file that was written within the clock's last tick is not kept."""
    time.sleep(0.05)


def loader_for(dataset, means="fixed", workers=0, engine=None, keywords=None, **options):
    given = DataLoader(dataset, **{"batch_size": 4, **options})
    chosen = {name: value for name, value in {"reuse": means, "engine": engine}.items() if value}
    config = speedtune.Config(library="torch", batch_size=given.batch_size or 1, num_workers=workers, options=chosen)
    return speedtune.make_loader(given, config, seed=0, **keywords or {})


def assert_equal(ours, theirs, atol=0.0):
    assert type(ours) is type(theirs)
    if isinstance(ours, torch.Tensor | np.ndarray):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=atol)
    elif hasattr(ours, "keys"):
        assert list(ours) == list(theirs)
        assert_equal(list(ours.values()), list(theirs.values()), atol)
    elif isinstance(ours, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_equal(*pair, atol)
    else:
        assert ours == theirs


class Pair:
    """Each loader has a dataset of its own, from `make`."""

    def __init__(self, make, means="fixed", workers=0, engine=None, atol=0.0, **options):
        self.ours, self.atol = loader_for(make(), means, workers, engine, **options), atol
        self.plain = loader_for(make(), None, workers, **options)
        self.findings = self.ours.readers.job.findings

    def each_dataset(self, change):
        change(self.ours.dataset)
        change(self.plain.dataset)

    def epoch(self):
        """Asserts that both give the same, with no warning. Gives our batches, and notes how much work we did."""
        before = slow_calls()
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Reuse has ended")
            batches = list(self.ours)
        self.work = slow_calls() - before
        assert_equal(batches, list(self.plain), self.atol)
        return batches

    def epochs(self, count=3):
        return [self.epoch() for _ in range(count)]

    def assert_keeps(self, most=3):
        """Spot checks do a little of the work again."""
        self.epochs()
        assert self.work <= most, self.findings.why_no_cut


def differ(one, other):
    try:
        assert_equal(one, other)
    except AssertionError:
        return True
    return False
