"""For an iterator that must stay, as a stream's or torchdata's: its workers make their batches in our way.

They take the setting when they start, and keep it for their life.
"""

import os
from collections.abc import Callable
from itertools import count
from typing import Any

from torch.utils.data import get_worker_info

from speedtune.errors import one_line
from speedtune.integrate.passes import Pass
from speedtune.integrate.pools import Order
from speedtune.system.launch import rank_and_world
from speedtune.system.seeding import seed_from
from speedtune.system.signals import is_from_a_handler

_offered: "_Offer | None" = None
"""While an iterator starts. Its forked workers find it here."""


class _Offer:
    def __init__(self, current: Pass, seed: int) -> None:
        way = current.tuner.way_for(current.setting)
        assert way is not None
        self._way, self._changes, self._workers = way, current.changes, current.arguments.num_workers
        self.dataset, self._is_stream, self._owner = current.arguments.dataset, current.is_stream, os.getpid()
        self._fetch, self._setup = way.fetcher(self._workers), way.worker_setup()
        self._seed, self._numbers = seed_from(seed, rank_and_world()[0]), count()

    def in_place_of(self, own: Callable[[Any], Any]) -> Callable[[Any], Any]:
        if os.getpid() != self._owner:
            self._owner = os.getpid()
            self._setup()
        worker = get_worker_info()

        def fetch(index: Any) -> Any:
            if self._is_stream:
                return self._way.streamed(lambda: own(index))
            if self._way.alarm or (not self._workers and self._changes.has_just_changed()):
                return own(index)
            number = next(self._numbers)
            try:
                return self._fetch(Order(number, index, seed_from(self._seed, worker.id if worker else 0, number)))
            except Exception as error:
                if is_from_a_handler(error):
                    raise
                self._way.alarm.ring(f"a batch failed ({one_line(error)})")
            return own(index)

        return fetch


def offer(current: Pass, seed: int) -> None:
    global _offered
    current.setting = current.tuner.setting_for(current)
    try:
        _offered = _Offer(current, seed) if current.setting else None
    except Exception as error:
        if is_from_a_handler(error):
            raise
        current.setting = None
        current.tuner.give_up(f"another setting could not start ({one_line(error)})")


def withdraw() -> None:
    global _offered
    _offered = None


def create_fetcher(original: Callable[..., Any], kind: int, dataset: Any, *arguments: Any) -> Any:
    fetcher = original(kind, dataset, *arguments)
    if _offered and dataset is _offered.dataset:
        fetcher.fetch = _offered.in_place_of(fetcher.fetch)
        if get_worker_info() is None:
            withdraw()
    return fetcher
