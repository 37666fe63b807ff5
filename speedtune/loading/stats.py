"""Track where a loader's time goes."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Stats:
    """The totals over all of a loader's epochs, in this process."""

    samples: int = 0
    seconds: float = 0.0
    """This is the time from each epoch's start to its latest batch, including the caller's own work."""
    waiting_seconds: float = 0.0  # The caller spent this much of that time waiting for batches.
    stages: Mapping[str, float] = field(default_factory=dict)
    """This splits the waiting into 'plan' for the epoch's order, 'load' for the library, and 'deliver' for the rest."""


class Tally:
    """The running counts and timers behind a loader's `Stats`."""

    def __init__(self) -> None:
        self._samples, self._waiting, self._away = 0, 0.0, 0.0
        self._stages = {"plan": 0.0, "load": 0.0}

    def counted(self, batches: Iterable[tuple[Any, int]]) -> Iterator[Any]:
        """Yield the batch of each `(batch, samples)` pair, counting the samples and the caller's waiting time."""
        asked = perf_counter()
        for batch, samples in batches:
            self._samples += samples
            self._waiting += (given := perf_counter()) - asked
            yield batch
            self._away += (asked := perf_counter()) - given
        self._waiting += perf_counter() - asked

    def timed(self, stage: str, items: Iterable[T]) -> Iterator[T]:
        asked = perf_counter()
        for item in items:
            self._stages[stage] += perf_counter() - asked
            yield item
            asked = perf_counter()
        self._stages[stage] += perf_counter() - asked

    @contextmanager
    def opening(self) -> Iterator[None]:
        """Count the block as 'load' time. It covers opening a reader, which comes before the first batch's timer."""
        began = perf_counter()
        yield
        self._stages["load"] += (spent := perf_counter() - began)
        self._waiting += spent

    def stats(self) -> Stats:
        rest = max(0.0, self._waiting - sum(self._stages.values()))
        return Stats(self._samples, self._waiting + self._away, self._waiting, self._stages | {"deliver": rest})
