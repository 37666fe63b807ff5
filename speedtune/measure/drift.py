"""Compare timings from different days or machines, using a fixed reference workload that is timed beside them."""

import io
import statistics
import time
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from PIL import Image


class Round(NamedTuple):
    samples: int
    working: float  # These are the CPU seconds that the samples took.
    waiting: float  # These are the remaining seconds, less those lost to other programs.
    reference: float  # These are the CPU seconds of the reference workload.

    def seconds_like(self, other: "Round") -> float:
        """Return the seconds per sample at the CPU speed of the other round. Waiting time is not scaled."""
        return (self.working * other.reference / self.reference + self.waiting) / self.samples


@cache
def _jpeg() -> bytes:
    coarse = Image.fromarray(np.random.default_rng(0).integers(0, 256, (48, 48, 3), np.uint8))
    coarse.resize((384, 384), Image.Resampling.BICUBIC).save(content := io.BytesIO(), "JPEG")
    return content.getvalue()


def _fixed_work() -> None:
    """Run the reference workload, which like a loader mixes decoding, resizing, array arithmetic and Python."""
    for _ in range(2):
        pixels = np.asarray(Image.open(io.BytesIO(_jpeg())).resize((128, 128)), np.float32)
        ((pixels / 255 - 0.5) / 0.25).transpose(2, 0, 1).copy()
        sorted(str(number) for number in range(6000))


def _timed(work: Callable[[], object]) -> np.ndarray:
    before = np.array([time.perf_counter(), time.process_time()])
    work()
    return np.array([time.perf_counter(), time.process_time()]) - before


def timed_round(work: Callable[[], tuple[int, float]]) -> Round:
    """Time `work` between two reference runs. It returns its sample count and the seconds of overhead to subtract."""
    _jpeg()
    outcome: list[tuple[int, float]] = []
    before, own, after = map(_timed, (_fixed_work, lambda: outcome.append(work()), _fixed_work))
    (samples, overhead), (wall, cpu) = outcome[0], before + after
    working = min(own) - overhead
    return Round(samples, *map(float, (working, max(0.0, own[0] - overhead - working * wall / cpu), cpu)))


def slowdowns(now: Sequence[Round], then: Sequence[Round]) -> list[float]:
    """Return how many times slower each round is now. Rounds are paired by position, as those share their samples."""
    return [one.seconds_like(other) / other.seconds_like(other) for one, other in zip(now, then, strict=False)]


def speed_factor(now: Sequence[Round], then: Sequence[Round]) -> float:
    """Return the factor that converts seconds measured now to the CPU speed of the earlier rounds."""
    return statistics.median(
        one.seconds_like(other) / one.seconds_like(one) for one, other in zip(now, then, strict=False)
    )
