"""Measure a setting on a stretch of the job's own steps."""

import functools
import math
import operator
import statistics
from dataclasses import astuple, dataclass
from typing import NamedTuple

from speedtune.loading.stats import Stats
from speedtune.search.winner import PLAIN_GAIN
from speedtune.system.units import show_rate

WAITS = 0.1
"""A job counts as waiting for data if it waits for at least this share of its time."""
LEAST_SECONDS = 1.0
_LEAST_BATCHES, _ROUNDS = 8, 3
_PAUSE, _LEAST_PAUSE = 4, 0.05
"""A step is a pause if it takes this many times as long as usual, and more than this many seconds."""
_REGULAR = 3
"""This many pauses in one window are part of the job."""
_LEVEL = math.log(0.98)


class Step(NamedTuple):
    samples: int
    waited: float
    away: float
    """The job spent this many seconds between receiving the previous batch and asking for this one."""
    starting: float = 0.0
    """This part of the wait went on starting or ending an epoch."""

    def plus(self, other: "Step") -> "Step":
        return Step(*map(operator.add, self, other))


NO_STEP = Step(0, 0.0, 0.0)


@dataclass(frozen=True)
class Window:
    """The totals of a stretch of steps. Its rate is samples over wall time."""

    samples: int
    waited: float
    worked: float
    starting: float = 0.0
    stalled: float = 0.0
    """One wait was longer than all the others by this many seconds, as when a stream sleeps at its end."""

    def __add__(self, other: "Window | None") -> "Window":
        return Window(*map(operator.add, astuple(self), astuple(other))) if other else self

    def __str__(self) -> str:
        return f"{show_rate(self.rate)} samples/s, waiting {self.waiting:.0%} of the time"

    @property
    def seconds(self) -> float:
        return self.waited + self.worked

    @property
    def rate(self) -> float:
        return self.samples / self.seconds

    @property
    def waiting(self) -> float:
        return self.waited / self.seconds

    @property
    def waits(self) -> bool:
        return self.waiting >= WAITS

    @property
    def waited_a_sample(self) -> float:
        return self.waited / self.samples

    @property
    def worked_a_sample(self) -> float:
        return self.worked / self.samples

    def gain_over(self, other: "Window") -> float:
        """Return the logarithm of the ratio of the rates.

        A rank that no longer waits is limited by one that still does, so halving the wait counts as a clear gain. A
        stall may fall in either window by chance, so a lead that rests on one counts as a tie.
        """
        gain, waits_less = math.log(self.rate / other.rate), self.waited_a_sample < other.waited_a_sample / 2
        if gain * (gain + math.log((1 - other.stalled / other.seconds) / (1 - self.stalled / self.seconds))) < 0:
            return 0.0
        return max(gain, PLAIN_GAIN) if other.waits and waits_less and gain > _LEVEL else gain


def longest_usual(usual: float) -> float:
    return max(_LEAST_PAUSE, _PAUSE * usual)


def window_of(steps: list[Step], depth: int) -> tuple[Window, int]:
    """Return the steps' window and how many count.

    A rare pause, such as a checkpoint, is left out. It spoils `depth` more steps, as workers load ahead in it.
    """
    longest = longest_usual(statistics.median(step.away for step in steps))
    pauses = [number for number, step in enumerate(steps) if step.away > longest]
    spoilt = {number + later for number in pauses for later in range(depth + 1)} if len(pauses) < _REGULAR else ()
    kept = [step for number, step in enumerate(steps) if number not in spoilt]
    waits = sorted([0.0, 0.0, *(step.waited for step in kept)])
    stalled = waits[-1] - waits[-2] if waits[-1] > max(LEAST_SECONDS / 2, _PAUSE * waits[-2]) else 0.0
    return Window(*functools.reduce(Step.plus, kept, NO_STEP), stalled), len(kept)


class WindowCollector:
    """Collect steps until they fill a window. The first `skipped` do not count, as another setting made them.

    Each run of `cycle` batches counts as one step.
    """

    def __init__(self, skipped: int = 0, cycle: int = 1) -> None:
        self._skipped, self._steps, self._seconds, self._due = skipped, list[Step](), 0.0, LEAST_SECONDS
        self._cycle, self._count, self._part = cycle, 0, NO_STEP

    def add(self, step: Step, workers: int, depth: int) -> Window | None:
        if self._skipped:
            self._skipped -= 1
            return None
        self._count, self._part, cycle = self._count + 1, self._part.plus(step), self._cycle
        self._seconds += step.waited + step.away
        if self._count % cycle:
            return None
        self._steps.append(self._part)
        self._part, least = NO_STEP, max(_LEAST_BATCHES, _ROUNDS * workers)
        # Workers deliver in bursts, so a window holds whole rounds of them.
        if self._seconds < self._due or self._count < least or (cycle == 1 and self._count % max(1, workers)):
            return None
        window, kept = window_of(self._steps, -(-depth // cycle))
        self._due = self._seconds + LEAST_SECONDS / 4
        return window if kept * cycle >= least and window.seconds >= LEAST_SECONDS * 0.9 else None


class StepTotals:
    """The totals of all steps, with the waiting by its stage."""

    def __init__(self) -> None:
        self.samples, self.away = 0, 0.0
        self.stages = dict.fromkeys(("plan", "start", "load", "tuning"), 0.0)

    def stats(self) -> Stats:
        waiting = sum(self.stages.values())
        return Stats(self.samples, waiting + self.away, waiting, dict(self.stages))
