"""Choose a loader's setting on the job's own steps. Every window trains, so few settings are tried."""

import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from typing import NamedTuple

from speedtune.run.link import Setting
from speedtune.run.windows import Window

_LONGEST_FILL = 30.0
"""Seconds. In a longer first epoch, the search goes ahead while the call cache is still filling."""
_SLOWER, _SLOWER_WHILE_FILLING = 1.05, 1.25
"""The fast path is given up if the loader's own setting is this many times as fast. Filling the cache pays later."""
_DEEP_PREFETCH = 4


class Trial(NamedTuple):
    setting: Setting
    window: Window
    is_filling: bool
    """Whether the call cache was still missing often."""


Measuring = Generator[Setting, Trial, Trial]
"""It yields each setting that it wants a window of, and is sent the trial."""


class Search:
    """One search: the fast path as it starts, the loader's own setting, and then variants while the job still waits."""

    def __init__(
        self,
        first: Setting,
        own: Setting,
        variants: Callable[[Setting], Iterator[Setting]],
        most_workers: Callable[[], int] | None,
    ) -> None:
        """`most_workers` is given only where workers may be searched."""
        self._first, self._own, self._variants, self._most_workers = first, own, variants, most_workers
        self.began = time.monotonic()
        self.trials: list[Trial] = []
        self.own: Trial | None = None
        self.best: Trial | None = None

    def run(self) -> Measuring:
        best = yield self._first
        while best.is_filling and time.monotonic() - self.began < _LONGEST_FILL:
            best = yield self._first
        self.trials.append(best)
        self.best = best
        self.own = own = yield from self._try(self._own)
        for setting in self._variants(self._first):
            if best.window.waits:
                self.best = best = yield from self._challenge(best, setting)
        is_needless = not own.window.waits and not best.window.beats(own.window)
        if is_needless or own.window.rate > best.window.rate * (_SLOWER_WHILE_FILLING if best.is_filling else _SLOWER):
            self.best = best = own
        if self._most_workers:
            best = yield from self._climb(best, self._most_workers)
        return best

    def _try(self, setting: Setting) -> Measuring:
        trial = yield setting
        self.trials.append(trial)
        return trial

    def _challenge(self, best: Trial, setting: Setting) -> Measuring:
        """Return the better of the two. One lucky window is not enough, so the challenger has to win twice in turn."""
        for is_rematch in (False, True):
            if is_rematch:
                best = yield from self._try(best.setting)
            if not (trial := (yield from self._try(setting))).window.beats(best.window):
                return best
        return trial

    def _climb(self, best: Trial, most_workers: Callable[[], int]) -> Measuring:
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
                if not (trial := (yield from self._try(setting))).window.beats(best.window):
                    break
                self.best = best = trial
        has_room = 0 < best.setting.workers <= most_workers() * best.setting.prefetch / _DEEP_PREFETCH
        if best.window.waits and has_room and best.setting.prefetch < _DEEP_PREFETCH:
            trial = yield from self._try(replace(best.setting, prefetch=_DEEP_PREFETCH))
            self.best = best = trial if trial.window.beats(best.window) else best
        return best
