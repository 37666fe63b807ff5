"""Jobs under `enable()` whose setting changes every few batches, whatever the clock says."""

import itertools
import random
import time
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch

import speedtune
from speedtune.integrate import tuner as tuners
from speedtune.integrate.monitor import may_search


class Rows(torch.utils.data.Dataset):
    def __init__(self, count=50):
        self.values = torch.arange(3.0 * count).reshape(count, 3)

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return self.values[index].sqrt(), int(index)


def seed_all(seed=0):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def settle(preparation):
    while preparation.is_busy:
        preparation.advance()
        time.sleep(0.01)


@contextmanager
def switching(choose=None, every=5, copy=False, **keywords):
    """Gives the list of the settings that made the batches. `choose` picks those to go through, of all that may be."""
    used = []

    def monitor(tuner):
        while not (tuner.current.batches and may_search(tuner)):
            yield
        preparing = tuner.prepared()
        while not tuner.preparation:
            next(preparing)
            if not tuner.preparation:
                yield
        settle(tuner.preparation)
        if copy and tuner.preparation.may_copy:
            tuner.preparation.start_copy()
            settle(tuner.preparation)
        counts = [count for count in tuner.worker_counts(0) if count <= 4][::-1]
        every_one = [replace(route, num_workers=count) for count in counts for route in tuner.preparation.routes]
        for tuner.setting in itertools.cycle(choose(every_one) if choose else [*every_one, None]):
            for _ in range(every):
                yield
                if tuner.preparation:
                    settle(tuner.preparation)

    def delivered(tuner, current, step, original=tuners.Tuner.delivered):
        used.append(current.setting)
        original(tuner, current, step)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tuners, "monitor", monitor)
        patch.setattr(tuners, "_IDLE_LOOKS", 1e9)
        patch.setattr(tuners.Tuner, "delivered", delivered)
        with speedtune.enable(**keywords):
            yield used


def first(settings):
    return settings[:1]


def plainly(value):
    """Comparable with ==, types included."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return type(value), value.dtype, value.tolist()
    if isinstance(value, dict):
        return type(value), {key: plainly(each) for key, each in value.items()}
    return (type(value), list(map(plainly, value))) if isinstance(value, list | tuple) else value
