"""Tune one loader: measure windows of the job's steps, and switch the setting that its workers read."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace

from speedtune.fetching.link import HANDOVERS, new_switches, spare_threads
from speedtune.run.hooks import Shape
from speedtune.run.messages import say
from speedtune.run.search import JobSearch, Measurement, Measuring, Setting
from speedtune.run.settings import Settings
from speedtune.run.windows import Step, StepTotals, Window, WindowCollector
from speedtune.run.worker_limits import most_workers

_FILLING = 0.1
"""The call cache is still filling while more than this share of its lookups miss."""
_RISE, _FIRST_PATIENCE = 1.5, 5.0
"""The search restarts once the wait is this many times the winner's for this many seconds, which then double."""


class Tuner:
    """The tuner of one loader. It outlives the loader, so one rebuilt for each epoch or fold resumes its search."""

    def __init__(self, name: str, shape: Shape, settings: Settings, on_result: Callable[["Tuner"], None]) -> None:
        self.name, self.shape, self._settings, self._on_result = name, shape, settings, on_result
        self.tally, self.counts = StepTotals(), Counter[str]()
        self.epoch_samples, self.batch_bytes, self.pids = 0, 0, list[int]()
        self.may_change_workers = False
        self.after: Window | None = None
        """This window sums all those since the last search ended."""
        self.search: JobSearch | None = None
        self.switches = new_switches()
        self._own = Setting(False, shape.workers, shape.prefetch)
        self.setting = self._own if settings.watch else self._first_setting()
        self._apply()
        self._meter, self._carried, self._seen = WindowCollector(), Step(0, 0.0, 0.0), Counter[str]()
        self._measuring: Measuring | None = None
        self._has_stopped = False
        self._patience, self._slow_seconds = _FIRST_PATIENCE, 0.0
        if not (settings.watch or settings.check):
            self._begin_search()

    @property
    def is_searching(self) -> bool:
        return self._measuring is not None

    def stop(self) -> None:
        """Turn the fast path off for good, including in iterators that are still running."""
        self._has_stopped, self.switches.is_fast = True, False

    def carry(self, step: Step) -> None:
        """Add time in which no batch arrived to the next step."""
        self._carried = Step(0, self._carried.waited + step.waited, self._carried.away + step.away)

    def delivered(self, shape: Shape, step: Step) -> None:
        carried, self._carried = self._carried, Step(0, 0.0, 0.0)
        if self._has_stopped or (shape.workers, shape.prefetch) != (self.setting.workers, self.setting.prefetch):
            return  # Other workers start with the next epoch.
        step = Step(step.samples, step.waited + carried.waited, step.away + carried.away)
        if (window := self._meter.add(step, shape.workers, shape.depth)) is None:
            return
        hits, misses = (self.counts[name] - self._seen[name] for name in ("hits", "misses"))
        self._meter, self._seen = WindowCollector(), self.counts.copy()
        was_warm = hits > 0 and not (self.counts["misses"] or self._settings.tune_workers)
        trial = Measurement(self.setting, window, misses > _FILLING * (hits + misses), was_warm)
        if self._measuring is None:
            self._monitor(trial)
            return
        try:
            self._switch(self._measuring.send(trial))
        except StopIteration as end:
            self._measuring = None
            self._switch(end.value.setting)
            self._on_result(self)

    def _first_setting(self) -> Setting:
        workers, pins = self.shape.workers, self.shape.pins
        handover = "torch" if self._settings.check or not workers else "uint8" if pins else "floats"
        return replace(self._own, is_fast=True, threads=spare_threads(workers), handover=handover)

    def _variants(self, first: Setting) -> Iterator[Setting]:
        """Yield the settings that could make a difference, given what the fast path has done so far."""
        if self.counts["to_tensor"]:
            yield replace(first, threads=1 if first.threads > 1 else 2)
        if self.counts["stack"] and first.workers and self.shape.pins:
            yield replace(first, handover="floats" if first.handover == "uint8" else "uint8")

    def _begin_search(self) -> None:
        def most() -> int:
            workers = self.setting.workers
            return most_workers(workers, self.pids, self.batch_bytes) if self.may_change_workers else workers

        first = self.setting if self.setting.is_fast else self._first_setting()
        self.search = JobSearch(first, self._own, self._variants, most if self._settings.tune_workers else None)
        self._measuring, self.after = self.search.run(), None
        self._switch(next(self._measuring))

    def _switch(self, setting: Setting) -> None:
        if setting != self.setting:
            self._meter = WindowCollector(self.setting.workers * self.setting.prefetch + 1)
        self.setting = setting
        self._apply()

    def _apply(self) -> None:
        switches, setting = self.switches, self.setting
        switches.threads, switches.handover = setting.threads, HANDOVERS.index(setting.handover)
        switches.is_fast = setting.is_fast

    def _monitor(self, trial: Measurement) -> None:
        self.after = trial.window + self.after
        if self.search is None or (best := self.search.best) is None:
            return
        has_risen = trial.window.waits and trial.window.waited_a_sample > _RISE * best.window.waited_a_sample
        self._slow_seconds = self._slow_seconds + trial.window.seconds if has_risen else 0.0
        if self._slow_seconds >= self._patience:
            say(f"{self.name} now waits {trial.window.waiting:.0%} of the time, so its settings are searched again.")
            self._patience, self._slow_seconds = 2 * self._patience, 0.0
            self._begin_search()
