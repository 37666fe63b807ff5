"""Tune one loader: measure windows of the job's steps, and switch the setting that its workers read."""

import math
import uuid
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import replace

from speedtune.fetching.link import HANDOVERS, new_switches, spare_threads
from speedtune.run.costs import Costs
from speedtune.run.cycles import Cycles
from speedtune.run.hooks import Shape
from speedtune.run.messages import say
from speedtune.run.search import JobSearch, Measurement, Measuring, Setting
from speedtune.run.settings import Settings
from speedtune.run.stragglers import RankWaits
from speedtune.run.timeline import Timeline
from speedtune.run.windows import LEAST_SECONDS, NO_STEP, Step, StepTotals, Window, WindowCollector
from speedtune.run.worker_limits import most_workers
from speedtune.system.launch import rank_and_world

_FILLING = 0.1
"""The call cache is still filling while more than this share of its lookups miss."""
_PROFILED, _MOST_LONG_WAITS = 8, 10_000
_FIRST_RETIMING = 60.0
"""The library's own calls are timed again after 1, 4, 9 and so on times this many seconds."""
_RISE, _FIRST_PATIENCE = 1.5, 5.0
"""The search restarts once the wait is this many times the winner's for this many seconds, which then double."""


class Tuner:
    """The tuner of one loader. It outlives the loader, so one rebuilt for each epoch or fold resumes its search."""

    def __init__(
        self, name: str, shape: Shape, settings: Settings, on_result: Callable[["Tuner"], None], rank_waits: RankWaits
    ) -> None:
        self.name, self.shape, self._settings, self._on_result = name, shape, settings, on_result
        self.tally, self.counts = StepTotals(), Counter[str]()
        self.epoch_samples, self.batch_bytes, self.pids = 0, 0, list[int]()
        self.may_change_workers = False
        self.after: Window | None = None
        """This window has every step since the last search ended."""
        self.search: JobSearch | None = None
        self._earlier: JobSearch | None = None
        self.switches = new_switches()
        self.costs = Costs(self.switches, kept=_PROFILED) if settings.profile else Costs(self.switches)
        self.timeline, self.rank_waits, self.starting, self.study = Timeline(), rank_waits, 0.0, uuid.uuid4().hex
        self.long_waits = deque[float](maxlen=_MOST_LONG_WAITS)
        self._cycles, self._fast_start = Cycles(), math.inf
        self._own = Setting(False, shape.workers, shape.prefetch)
        self.setting = self._own if settings.watch else self._first_setting()
        self._apply()
        self._meter, self._carried, self._seen = WindowCollector(), NO_STEP, Counter[str]()
        self._measuring: Measuring | None = None
        self._has_stopped, self._since, self._batches = False, NO_STEP, 0
        self._patience, self._slow_seconds = _FIRST_PATIENCE, 0.0
        if not (settings.watch or settings.check or settings.profile):
            self._begin_search()

    @property
    def is_searching(self) -> bool:
        return self._measuring is not None

    @property
    def compared(self) -> JobSearch | None:
        """This is the latest search that has timed both the fast path and the library's own calls."""
        return self.search if self.search and self.search.own else self._earlier

    def stop(self) -> None:
        """Turn the fast path off for good, including in iterators that are still running."""
        self._has_stopped, self.switches.is_fast = True, False

    def carry(self, step: Step) -> None:
        """Add time in which no batch arrived to the next step."""
        self._carried, self.starting = self._carried.plus(step), self.starting + step.starting

    def end_epoch(self, samples: int) -> None:
        self.epoch_samples = samples
        self._cycles.end_epoch()

    def delivered(self, shape: Shape, step: Step) -> None:
        if step.starting and self.setting.is_fast:
            self._fast_start = step.starting
        # An epoch's start holds its first batch. What the library's own calls add to that is loading like any other.
        step = step._replace(starting=min(step.starting, self._fast_start))
        self.starting += step.starting
        if step.waited > LEAST_SECONDS and not step.starting:
            self.long_waits.append(step.waited)
        self.rank_waits.add(step.waited)
        cycles = self._cycles
        if cycles.add(step):
            self._meter = WindowCollector(0, cycles.length)
        step, self._carried = step.plus(self._carried), NO_STEP
        self.timeline.add(step, cycles.length, is_fast=self.setting.is_fast)
        if self._has_stopped or (shape.workers, shape.prefetch) != (self.setting.workers, self.setting.prefetch):
            return  # Other workers start with the next epoch.
        if self.search and not self.is_searching:
            self._since = self._since.plus(step)
            self._batches += 1
            if self._batches % cycles.length == 0 and self._since.waited + self._since.away >= LEAST_SECONDS:
                self.after = Window(*self._since)
        if cycles.is_open or (window := self._meter.add(step, shape.workers, shape.depth)) is None:
            return
        hits, misses = (self.counts[name] - self._seen[name] for name in ("hits", "misses"))
        self._meter, self._seen = WindowCollector(0, cycles.length), self.counts.copy()
        first_epoch = min(self.counts["hits"], self.epoch_samples or self.counts["hits"])
        was_warm = self.counts["misses"] < _FILLING * first_epoch and not self._settings.tune_workers
        trial = Measurement(self.setting, window, misses > _FILLING * (hits + misses), was_warm)
        if self._measuring is None:
            if not self._times_its_own_again(trial):
                self._monitor(trial)
            return
        try:
            self._switch(self._measuring.send(trial))
        except StopIteration as end:
            self._measuring = None
            self._switch(end.value.setting)
            self.costs.switched(self.setting.is_fast, is_final=True)
            self._on_result(self)

    def _first_setting(self) -> Setting:
        workers, pins = self.shape.workers, self.shape.pins
        handover = (
            "torch" if self._settings.check or self._settings.profile or not workers else "uint8" if pins else "floats"
        )
        return replace(
            self._own, is_fast=True, threads=1 if self._settings.profile else spare_threads(workers), handover=handover
        )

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
        self._earlier = self.search
        self.search = JobSearch(first, self._own, self._variants, most if self._settings.tune_workers else None)
        self._measuring, self.after, self._since, self._batches = self.search.run(), None, NO_STEP, 0
        self._retimings = 0
        self._switch(next(self._measuring))

    def _switch(self, setting: Setting) -> None:
        before, self.setting = self.setting, setting
        self._apply()
        if setting != before:
            self._meter = WindowCollector(before.workers * before.prefetch + 1, self._cycles.length)
            self.costs.switched(setting.is_fast, is_final=False)

    def _apply(self) -> None:
        switches, setting = self.switches, self.setting
        switches.threads, switches.handover = setting.threads, HANDOVERS.index(setting.handover)
        switches.is_fast = setting.is_fast

    def _times_its_own_again(self, trial: Measurement) -> bool:
        """Give the library's own calls a window now and then, since the search's few seconds make a poor baseline."""
        if not (self.search and (own := self.search.own) and (best := self.search.best) and self.after):
            return False
        if trial.setting != best.setting:
            self.search.trials.append(trial)
            self._switch(best.setting)
            self.costs.switched(True, is_final=True)
            return True
        is_due = self.after.seconds >= _FIRST_RETIMING * (self._retimings + 1) ** 2 and not rank_and_world()[0]
        if is_due and best.setting.is_fast and not self._settings.tune_workers:
            self._retimings += 1
            self._switch(own.setting)
        return self.setting != best.setting

    def _monitor(self, trial: Measurement) -> None:
        if self.search is None or (best := self.search.best) is None:
            return
        has_risen = trial.window.waits and trial.window.waited_a_sample > _RISE * best.window.waited_a_sample
        self._slow_seconds = self._slow_seconds + trial.window.seconds - trial.window.stalled if has_risen else 0.0
        if self._slow_seconds >= self._patience:
            say(f"{self.name} now waits {trial.window.waiting:.0%} of the time, so its settings are searched again.")
            self._patience, self._slow_seconds = 2 * self._patience, 0.0
            self._begin_search()
