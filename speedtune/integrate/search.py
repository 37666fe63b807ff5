"""Look for a faster setting on the job's own steps. Every window trains, so it tries few, and the likely ones first."""

import time
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from speedtune.config import REUSE, Config
from speedtune.integrate.background import Waiting
from speedtune.integrate.windows import Window

if TYPE_CHECKING:
    from speedtune.integrate.preparation import Preparation
    from speedtune.integrate.tuner import Tuner

_USUAL_WORKERS, _DEEP_PREFETCH = 4, 4
_FILLED = 0.05
"""A table is full enough once no more than this share of the samples adds to it."""
_LONG_FILL = 20.0
"""Seconds. In a longer first epoch, workers are tuned although the table is still filling."""
_CLEAR_GAIN, _ROUNDS = 1.5, 3


class Trial(NamedTuple):
    setting: Config | None
    """None is the loader's own."""
    window: Window
    origin: str


class Search:
    def __init__(self, tuner: "Tuner", first: Trial) -> None:
        self._tuner, self.best, self.trials = tuner, first, [first]
        self.rounds: dict[Config | None, list[Window]] = {}
        """Of the winner and the loader's own setting, in turn."""
        self.is_confirmed = False
        self.began = time.monotonic()

    @property
    def _ready(self) -> "Preparation":
        assert self._tuner.preparation is not None
        return self._tuner.preparation

    def run(self, start: Config | None, *, is_final: bool) -> Waiting[None]:
        """`start` has won before. If it `is_final`, that was in this same job, and it needs no challenger."""
        is_in_place = self._tuner.current.is_in_place
        if is_in_place and not self.best.setting:  # a stream's first window may have waited for its shuffle buffer
            self.best = self.trials[0] = Trial(None, (yield from self._tuner.measure(None)), self.best.origin)
        if self.best.setting:  # the job has slowed down with a winner
            yield from self._climb(self.best.setting)
        elif not (start and (yield from self._resume(start)) and is_final):
            yield from self._explore()
        # There, each window of its own setting would take a whole epoch.
        if not is_in_place:
            yield from self._confirm()
        self.is_confirmed = True

    def _resume(self, start: Config) -> Waiting[bool]:
        ready = self._ready
        route = (yield from self._copy()) if start.layout != "source" else None
        in_place = [each for each in ready.routes if each.options.get(REUSE) == start.options.get(REUSE)]
        if (route := route or next(iter(in_place), None)) is None:
            return False
        counts = self._counts()
        workers = min(counts, key=lambda count: abs(count - start.num_workers))
        return (
            yield from self._try(replace(route, num_workers=workers, prefetch=start.prefetch or 2), "an earlier winner")
        )

    def _explore(self) -> Waiting[None]:
        *faster, plain = [route for route in self._ready.routes if route.layout == "source"]
        # Of a folder of images, a decoded copy holds all that a table would.
        is_copied = self._ready.may_copy and not self._ready.job.source.is_opaque
        later = [route for route in faster if is_copied and REUSE in route.options]
        for route in faster:
            if route not in later:
                yield from self._try_way(route)
        if self.best.setting is None and not self._tuner.current.is_in_place:
            yield from self._try_way(plain)
        yield from self._climb(plain)
        copy = (yield from self._copy()) if self.best.window.waits else None
        for route in [copy] if copy else later:
            if (yield from self._try_way(route)):
                yield from self._climb(plain)

    def _copy(self) -> Waiting[Config | None]:
        if self._ready.may_copy:
            self._tuner.setting = self.best.setting
            self._ready.start_copy()
        while self._ready.is_busy:
            yield
        return self._ready.copied.config if self._ready.copied else None

    def _counts(self) -> list[int]:
        return self._tuner.worker_counts(self._workers)

    @property
    def _workers(self) -> int:
        return self.best.setting.num_workers if self.best.setting else self._tuner.current.arguments.num_workers

    def _try_way(self, route: Config) -> Waiting[bool]:
        if not self.best.window.waits or route not in self._ready.routes:
            return False
        usual = min(_USUAL_WORKERS, self._tuner.session.budget.cores)
        workers = self._workers if self.best.setting or self._workers else max(n for n in self._counts() if n <= usual)
        prefetch = self._tuner.current.arguments.prefetch_factor or 2
        return (yield from self._try(replace(route, num_workers=workers, prefetch=prefetch), "a way"))

    def _climb(self, plain: Config) -> Waiting[None]:
        """More workers for as long as that helps, or else fewer, and then a deeper queue."""
        for direction in (1, -1):
            before = self.best
            while self.best.window.waits:
                further = [count for count in self._counts()[::direction] if (count - self._workers) * direction > 0]
                if not further:
                    break
                setting = self.best.setting or plain
                setting = replace(setting, num_workers=further[0], prefetch=setting.prefetch or 2)
                if not (yield from self._try(setting, "workers")):
                    break
            if self.best is not before:
                break
        best, current = self.best.setting, self._tuner.current
        if best and best.num_workers and self.best.window.waits and current.settled_length and not current.is_in_place:
            yield from self._try(replace(best, prefetch=max(best.prefetch, _DEEP_PREFETCH)), "prefetch")

    def _try(self, setting: Config, origin: str) -> Waiting[bool]:
        if any(trial.setting == setting for trial in self.trials):
            return False
        if origin in ("workers", "prefetch") or REUSE not in setting.options:
            trial = Trial(setting, (yield from self._tuner.measure(setting)), origin)
        else:
            trial = yield from self._filled(setting, origin)
        self.trials.append(trial)
        self.best = trial if trial.window.beats(self.best.window) else self.best
        return self.best is trial

    def _filled(self, setting: Config, origin: str) -> Waiting[Trial]:
        """The first window in which its table no longer grows."""
        tuner, has_climbed = self._tuner, False
        while True:
            kept, samples = self._ready.kept_bytes(setting), tuner.tally.samples
            window = yield from tuner.measure(setting)
            whole = self._ready.report.kept_bytes_a_sample * (tuner.tally.samples - samples)
            if self._ready.kept_bytes(setting) - kept <= _FILLED * whole:
                return Trial(setting, window, origin)
            if not has_climbed and len(self._ready.job.source) / window.rate > _LONG_FILL:
                filling, has_climbed = Search(tuner, Trial(setting, window, origin)), True
                yield from filling._climb(setting)
                setting = filling.best.setting or setting

    def _confirm(self) -> Waiting[None]:
        """The machine may have drifted, and the first window may have found the disk cold."""
        if (winner := self.best.setting) is not None:
            for _ in range(_ROUNDS):
                for setting in (None, winner):
                    window = yield from self._tuner.measure(setting)
                    self.trials.append(Trial(setting, window, "confirmation"))
                    self.rounds.setdefault(setting, []).append(window)
                own, ours = (sum(self.rounds[each][1:], self.rounds[each][0]) for each in (None, winner))
                if ours.rate > _CLEAR_GAIN * own.rate:
                    break
            self.best = Trial(winner, ours, "confirmation") if ours.beats(own) else Trial(None, own, "confirmation")

    @property
    def own(self) -> list[Window]:
        """The latest that is known of the loader's own setting."""
        return self.rounds.get(None) or [trial.window for trial in self.trials if trial.setting is None][-1:]
