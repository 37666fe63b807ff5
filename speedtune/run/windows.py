"""Measure a setting on a stretch of the job's own steps."""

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
"""This many pauses in one window are part of the job, as with accumulated batches that are fetched together."""
_LEVEL = math.log(0.98)


class Step(NamedTuple):
    samples: int
    waited: float
    away: float
    """The job spent this many seconds between receiving the previous batch and asking for this one."""


@dataclass(frozen=True)
class Window:
    """The totals of a stretch of steps, without pauses such as checkpoints, validation and compilation."""

    samples: int
    waited: float
    worked: float
    paused: float = 0.0
    """Regular pauses took this many seconds. They count towards whether the job waits, and never towards a rate."""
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
        return self.waited / (self.seconds + self.paused)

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


def window_of(steps: list[Step], depth: int) -> tuple[Window, int]:
    """Return the steps' window and how many count. A pause spoils `depth` more steps, as workers load ahead in it."""
    usual = statistics.median(step.away for step in steps)
    longest = max(_LEAST_PAUSE, _PAUSE * usual)
    pauses = [number for number, step in enumerate(steps) if step.away > longest]
    spoilt = {number + later for number in pauses for later in range(depth + 1)}
    is_regular = len(pauses) >= _REGULAR
    if is_regular and 2 * len(spoilt) > len(steps):
        spoilt.clear()
    kept = [step for number, step in enumerate(steps) if number not in spoilt]
    paused = len(pauses) * statistics.median(steps[number].away for number in pauses) if is_regular else 0.0
    worked = sum(usual if step.away > longest else step.away for step in kept)
    waits = sorted([0.0, 0.0, *(step.waited for step in kept)])
    stalled = waits[-1] - waits[-2] if waits[-1] > max(LEAST_SECONDS / 2, _PAUSE * waits[-2]) else 0.0
    return Window(sum(step.samples for step in kept), sum(waits), worked, paused, stalled), len(kept)


class WindowCollector:
    """Collect steps until they fill a window. The first `skipped` do not count, as another setting made them."""

    def __init__(self, skipped: int = 0) -> None:
        self._skipped, self._steps, self._seconds, self._due = skipped, list[Step](), 0.0, LEAST_SECONDS

    def add(self, step: Step, workers: int, depth: int) -> Window | None:
        if self._skipped:
            self._skipped -= 1
            return None
        self._steps.append(step)
        self._seconds += step.waited + step.away
        count, least = len(self._steps), max(_LEAST_BATCHES, _ROUNDS * workers)
        # Workers deliver in bursts, so a window holds whole rounds of them.
        if self._seconds < self._due or count < least or count % max(1, workers):
            return None
        window, kept = window_of(self._steps, depth)
        self._due = self._seconds + LEAST_SECONDS / 4
        return window if kept >= least and window.seconds >= LEAST_SECONDS * 0.9 else None


class StepTotals:
    """The totals of all steps, with the waiting by its stage."""

    def __init__(self) -> None:
        self.samples, self.away = 0, 0.0
        self.stages = dict.fromkeys(("plan", "start", "load", "tuning"), 0.0)

    def stats(self) -> Stats:
        waiting = sum(self.stages.values())
        return Stats(self.samples, waiting + self.away, waiting, dict(self.stages))
