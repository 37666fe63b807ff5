"""Measure the sustained samples per second of a loader, with or without a training step.

Workers deliver in bursts and fill a queue while nobody reads, so per-batch rates and short windows come out many times
too high. The meter empties the queue first, and divides total samples by total time over whole cycles of the workers.
"""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from speedtune.errors import InputError

_STRETCH_CUTOFFS = 5
_STRETCH_STEPS = 3
_LEAST_CYCLES = 3
_HIGHER_FLOOR = 1.6
"""Halfway to the cutoff the rate is better known, so the pruning floor is multiplied by this."""


@dataclass(frozen=True)
class Bound:
    """The length of a measurement, which is `batches` if that is set, and otherwise `seconds`."""

    seconds: float
    batches: int | None = None

    def reached(self, seconds: float, batches: int, share: float = 1.0) -> bool:
        return batches >= self.batches * share if self.batches else seconds >= self.seconds * share


@dataclass(frozen=True)
class Reading:
    rate: float  # These are samples per second over whole epochs, including the pause between them.
    startup: float  # These are the seconds until the first batch.
    waiting: float  # This share of the time was spent waiting for data.
    pause: float | None = None
    """These are the seconds lost between epochs, or None if not timed apart, as with whole epochs or a pruned trial."""
    pruned: bool = False
    flag: str | None = None
    seconds: float = 0.0  # The loader ran this long, inside and outside the timed window.


@dataclass
class _Timing:
    batches: int = 0
    samples: int = 0
    seconds: float = 0.0
    waited: float = 0.0
    cut_short: bool = False
    pruned: bool = False


class _EpochEnded(Exception):
    pass


@dataclass
class Meter:
    """A single-use timer of a loader's steady-state throughput. A cycle is one batch from each worker."""

    loader: Any
    delivered: Callable[[], int]  # It returns the number of samples that the loader has yielded so far.
    workers: int
    queue: int  # At most this many batches can be prefetched.
    bound: Bound
    step: Callable[[Any], object] | None = None
    reserve: int = 0  # This many batches of data are downloaded ahead of the queue.
    floor: float = 0.0  # A trial that runs below this rate is pruned.
    seekable: bool = True  # If true, the loader's length is exact and it can jump to its last batch.
    scale: float = 1.0  # The real epoch is this many times longer than the loader's.
    most_batches: int | None = None
    """Beyond this many batches, the data would come from a cache that the real job would not have."""
    between_epochs: Callable[[], object] = lambda: None  # It empties that cache, and is not timed.
    synchronize: Callable[[], object] = lambda: None
    """It waits for the accelerator, and is called at the ends of a timed window, never inside."""
    beat: Callable[[], object] = lambda: None
    clock: Callable[[], float] = time.perf_counter

    def read(self) -> Reading:
        began = self.clock()
        return replace(self._read(), seconds=self.clock() - began)

    def _read(self) -> Reading:
        self._cycle, self._position = max(1, self.workers), 0
        self._length = len(self.loader) if self.seekable else None
        began = self._now()
        self._iterator: Iterator[Any] = iter(self.loader)
        try:
            startup = (first := self._take(self.step, _Timing())).waited
        except _EpochEnded:
            raise InputError("an epoch has no batch: the data is empty, or drop_last drops all of it") from None
        warm_up = self._now() - began
        step_seconds = warm_up - startup
        self._startup, self._limit = startup, math.inf
        if not self.bound.batches:
            self._limit = max(_STRETCH_CUTOFFS * self.bound.seconds, _STRETCH_STEPS * step_seconds)
        try:
            if self.most_batches and 2 * (self.queue + self.reserve + self._cycle) > self.most_batches:
                return self._from_the_start(first, began)
            return self._within_epoch(startup, warm_up)
        except _EpochEnded:
            return self._whole_epochs(startup, spent=self._now() - began - warm_up)

    def _now(self) -> float:
        self.synchronize()
        return self.clock()

    def _take(self, step: Callable[[Any], object] | None, window: _Timing) -> _Timing:
        if self._position == self._length:
            raise _EpochEnded
        asked, before = self.clock(), self.delivered()
        try:
            batch = next(self._iterator)
        except StopIteration:
            raise _EpochEnded from None
        finally:
            window.waited += self.clock() - asked
        window.batches += 1
        window.samples += self.delivered() - before
        self._position += 1
        if step:
            step(batch)
        self.beat()
        return window

    def _within_epoch(self, startup: float, idle: float) -> Reading:
        self._empty_queue(idle)
        if self.step and self.queue:
            # A loader that outruns the step refills its queue. That one-off work stays out of the window.
            began, settling = self.clock(), _Timing()
            while settling.batches < self.queue and not self.bound.reached(settling.seconds, settling.batches, 0.25):
                self._take(self.step, settling).seconds = self.clock() - began
        window = self._time(self.step)
        rate = window.samples / window.seconds
        reading = Reading(rate, startup, window.waited / window.seconds, pruned=window.pruned)
        if window.pruned:
            return reading
        if window.cut_short:
            self._empty_queue(window.seconds)
            alone = self._time(None, may_cut=False)
            rate = min(rate, alone.samples / alone.seconds)
            reading = replace(reading, rate=rate, flag="the window was shorter than a cycle of the workers")
        try:
            samples = self.scale * len(self.loader) * window.samples / window.batches
        except (TypeError, NotImplementedError):  # The epoch's length is unknown, and it may be endless.
            return reading
        gap = self._gap_between_epochs() if self.seekable else startup
        pause = max(0.0, gap - self._cycle * window.waited / window.batches)
        return replace(reading, rate=samples / (samples / rate + pause), pause=pause)

    def _from_the_start(self, window: _Timing, began: float) -> Reading:
        """Time the loader from its start, which underestimates, as draining the queue would use all uncached data."""
        startup = window.waited
        while self._position < (self.most_batches or 0) and self.clock() - began < self._limit:
            self._take(self.step, window)
        seconds = self._now() - began
        flag = "the sample is small for this queue, so the start is included"
        return Reading(window.samples / seconds, startup, window.waited / seconds, flag=flag)

    def _empty_queue(self, idle: float) -> None:
        """Drain the queue with no step. Batches that piled up in `idle` seconds are gone in at most twice as long."""
        began, taken, most = self.clock(), _Timing(), self.queue + self.reserve
        while self._position % self._cycle or (taken.batches < most and self.clock() - began < 2 * idle):
            self._take(None, taken)

    def _time(self, step: Callable[[Any], object] | None, *, may_cut: bool = True) -> _Timing:
        began, window = self._now(), _Timing()
        while True:
            self._take(step, window)
            if self._position == self._length:  # The last batch may be short.
                raise _EpochEnded
            seconds = self.clock() - began
            if window.batches % self._cycle == 0:
                if self._is_enough(seconds, window) or self._position + self._cycle > (self.most_batches or math.inf):
                    break
                if may_cut and self._is_losing(seconds, window):
                    window.pruned = True
                    break
            elif may_cut and step and seconds >= self._limit:
                window.cut_short = True
                break
        window.seconds = self._now() - began
        return window

    def _is_enough(self, seconds: float, window: _Timing) -> bool:
        """Return whether the window may end. It needs several cycles, as workers sharing cores drift by up to one."""
        is_short = self.workers > 1 and window.batches < _LEAST_CYCLES * self._cycle and not self.bound.batches
        may_stretch = is_short and window.waited > seconds / 2 and seconds < self._limit / 2
        # Downloads arrive in bursts, spaced about as far apart as the startup time.
        spans_a_burst = window.batches >= self.reserve or seconds >= 2 * self._startup
        # Half a window is enough if the rest would reach the epoch's end and force the timing to start again.
        is_last = not (self.bound.batches or is_short) and self._position + self._cycle >= (self._length or math.inf)
        return self.bound.reached(seconds, window.batches, 0.5 if is_last else 1) and spans_a_burst and not may_stretch

    def _is_losing(self, seconds: float, window: _Timing, earlier: float = 0.0) -> bool:
        """Return whether to prune the trial. `earlier` seconds, from before the window, count towards the cutoff."""
        floor = self.floor * (_HIGHER_FLOOR if self.bound.reached(seconds + earlier, window.batches, 0.5) else 1)
        return self.bound.reached(seconds + earlier, window.batches, 0.25) and window.samples < floor * seconds

    def _gap_between_epochs(self) -> float:
        """Jump to the epoch's last batch, and return the seconds from there to the next epoch's first."""
        state = self.loader.state_dict()
        self._iterator.close()  # type: ignore[attr-defined]
        self.loader.load_state_dict({**state, "batch": len(self.loader) - 1})
        self._iterator = iter(self.loader)
        next(self._iterator, None)
        self.beat()
        began = self._now()
        self._next_epoch()
        next(self._iterator)
        return self._now() - began

    def _next_epoch(self) -> None:
        next(self._iterator, None)
        self._iterator, self._position = iter(self.loader), 0

    def _whole_epochs(self, startup: float, spent: float) -> Reading:
        """Time whole epochs, if one is shorter than the window. Each starts with an empty queue, so none runs ahead."""
        began, window = self._now(), _Timing()
        while not (window.cut_short or window.pruned):
            asked = self.clock()
            next(self._iterator, None)
            paused = self.clock()
            self.between_epochs()
            idle = self.clock() - paused
            began, asked = began + idle, asked + idle
            self._next_epoch()
            window.waited += self.clock() - asked
            with suppress(_EpochEnded):
                while not window.cut_short:
                    self._take(self.step, window)
                    window.cut_short = self._position != self._length and self.clock() - began >= self._limit
            if not self._position:
                raise InputError("a second epoch gave no batch: the dataset or sampler can be read only once")
            seconds = self.clock() - began
            earlier = min(spent, seconds)  # Time in the first epoch counts for up to half of the cutoff.
            if self.bound.reached(seconds + earlier, window.batches):
                break
            window.pruned = self._is_losing(seconds, window, earlier)
        seconds = self._now() - began
        flag = "the window ended in mid-epoch" if window.cut_short else None
        return Reading(window.samples / seconds, startup, window.waited / seconds, pruned=window.pruned, flag=flag)
