"""Imitate the call cache of a job's later epochs, with one that only part of an epoch has filled."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from speedtune.batches.plan import Task


@dataclass(frozen=True)
class WarmCache:
    """A partly filled call cache that trials read in place of the job's own."""

    folder: Path
    limit: int
    batches: list[np.ndarray] = field(default_factory=list)
    """These batches are cached, and stand in for the others. The list is empty if no substitution is needed."""
    share: float = 1.0  # The job's cache will have room for this share of the samples.

    def onto(self, tasks: Sequence[Task], *, as_they_are: bool) -> list[Task]:
        """Redirect `share` of the tasks to cached samples. With `as_they_are`, the cached batches are used whole."""
        if not self.batches:
            return list(tasks)
        order, starts, moved = np.concatenate(self.batches * 2), np.cumsum([0, *map(len, self.batches)]), []
        for number, task in enumerate(tasks):
            place, size = task.seed % len(self.batches), len(task.indices)
            indices = self.batches[place] if as_they_are else np.resize(order[starts[place] :][:size], size)
            is_cached = int((number + 1) * self.share) > int(number * self.share)
            moved.append(task._replace(indices=indices) if is_cached else task)
        return moved
