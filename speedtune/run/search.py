"""Choose a loader's setting on the job's own steps. Every window trains, so few settings are tried."""

import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from speedtune.run.windows import Window
from speedtune.search import winner

_LONGEST_FILL = 30.0
"""The search waits this many seconds at most while the call cache fills, and this long if it began full."""
_FILLING_CREDIT = 0.2
"""While the cache fills, the fast path may trail by this log ratio, since the cache pays off later."""
_DEEP_PREFETCH = 4


@dataclass(frozen=True)
class Setting:
    """A setting for one loader. Only `workers` and `prefetch` can change its batches."""

    is_fast: bool
    workers: int
    prefetch: int
    threads: int = 1
    handover: str = "torch"

    def __str__(self) -> str:
        threads = f"{self.threads} threads" if self.threads > 1 else "1 thread"
        handover = f", {self.handover} in reused memory" if self.handover != "torch" else ""
        return f"the fast path ({threads}{handover})" if self.is_fast else "the library's own calls"


class Measurement(NamedTuple):
    """One window of the job's steps with one setting."""

    setting: Setting
    window: Window
    is_filling: bool
    """The call cache was still filling if it missed often during the window."""
    was_warm: bool = False
    """An earlier run has left nearly all that the job has looked up so far."""


Measuring = Generator[Setting, Measurement, Measurement]
"""A search yields each setting that it wants measured, and is sent the measurement of one window."""


class JobSearch:
    """A search that measures the fast path, then the loader's own setting, then variants while the job still waits."""

    def __init__(
        self,
        first: Setting,
        own: Setting,
        variants: Callable[[Setting], Iterator[Setting]],
        most_workers: Callable[[], int] | None,
    ) -> None:
        """Set up the search. Pass `most_workers` only if the number of workers may be searched."""
        self._first, self._own, self._variants, self._most_workers = first, own, variants, most_workers
        self.began = time.monotonic()
        self.trials: list[Measurement] = []
        self.own: Measurement | None = None
        self.best: Measurement | None = None

    def run(self) -> Measuring:
        best = yield self._first
        while (best.is_filling or best.was_warm) and time.monotonic() - self.began < _LONGEST_FILL:
            best = yield self._first
        self.trials.append(best)
        self.best = best
        self.own = own = yield from self._try(self._own)
        # A job that waits keeps the fast path unless it loses. Any other keeps its own setting unless that loses.
        best = yield from self._duel(best, own) if own.window.waits else self._duel(own, best)
        for setting in self._variants(self._first) if best.setting.is_fast else ():
            if best.window.waits:
                best = yield from self._challenge(best, setting)
        if self._most_workers:
            best = yield from self._climb(best, self._most_workers)
        return best

    def _try(self, setting: Setting) -> Measuring:
        measured = yield setting
        self.trials.append(measured)
        return measured

    def _challenge(self, best: Measurement, setting: Setting) -> Measuring:
        return (yield from self._duel(best, (yield from self._try(setting))))

    def _duel(self, incumbent: Measurement, challenger: Measurement) -> Measuring:
        """Measure both settings in rounds until the duel is decided, and return the winner's last measurement."""
        pair, gains = [incumbent, challenger], list[float]()
        while True:
            credit = _FILLING_CREDIT * (pair[0].is_filling - pair[1].is_filling)
            gains.append(pair[1].window.gain_over(pair[0].window) - credit)
            if winner.is_decided(gains):
                self.best = pair[winner.beats(gains)]
                return self.best
            for side in (1, 0) if len(gains) % 2 else (0, 1):
                pair[side] = yield from self._try(pair[side].setting)

    def _climb(self, best: Measurement, most_workers: Callable[[], int]) -> Measuring:
        """Double the workers while that helps. If it never does, halve them. Then try a deeper queue."""
        start = best.setting.workers
        for factor in (2, 0.5):
            while best.window.waits and (factor > 1 or best.setting.workers <= start):
                workers = min(most_workers(), max(2, int(best.setting.workers * factor)))
                if (workers - best.setting.workers) * (factor - 1) <= 0:
                    break
                setting = replace(best.setting, workers=workers, prefetch=best.setting.prefetch or 2)
                if not best.setting.workers and setting.is_fast:
                    setting = replace(setting, threads=1, handover="floats")
                if (best := (yield from self._challenge(best, setting))).setting != setting:
                    break
        has_room = 0 < best.setting.workers <= most_workers() * best.setting.prefetch / _DEEP_PREFETCH
        if best.window.waits and has_room and best.setting.prefetch < _DEEP_PREFETCH:
            best = yield from self._challenge(best, replace(best.setting, prefetch=_DEEP_PREFETCH))
        return best
