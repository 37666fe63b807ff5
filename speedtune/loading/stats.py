"""Where a loader's time has gone."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Stats:
    """Totals over all of a loader's passes, in this process."""

    samples: int = 0
    seconds: float = 0.0
    """From each pass's start to its latest batch, the caller's own work included."""
    waiting_seconds: float = 0.0
    """The part of that for which the caller waited."""
    stages: Mapping[str, float] = field(default_factory=dict)
    """The waiting by its cause: 'plan' for the epoch's order, 'load' for the library, and 'deliver' for the rest."""


class Tally:
    def __init__(self) -> None:
        self._samples, self._waiting, self._away = 0, 0.0, 0.0
        self._stages = {"plan": 0.0, "load": 0.0}

    def counted(self, batches: Iterable[tuple[Any, int]]) -> Iterator[Any]:
        """One pass's batches, from each with its number of samples."""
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
        """For a pass's reader, which is opened before its first batch is asked for."""
        began = perf_counter()
        yield
        self._stages["load"] += (spent := perf_counter() - began)
        self._waiting += spent

    def stats(self) -> Stats:
        rest = max(0.0, self._waiting - sum(self._stages.values()))
        return Stats(self._samples, self._waiting + self._away, self._waiting, self._stages | {"deliver": rest})
