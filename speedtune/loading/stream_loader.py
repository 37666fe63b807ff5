"""The loader of an `IterableDataset`."""

from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import torch

from speedtune.batches.plan import Task
from speedtune.libraries.protocol import Reader
from speedtune.loading.device import deliver
from speedtune.loading.loader import Loader
from speedtune.loading.schedule import Schedule
from speedtune.loading.state import Position


def _identity(schedule: Schedule) -> int:
    """Return a number that two ranks share only if the script seeded them alike, so that they shuffle alike."""
    seed = torch.initial_seed()
    return seed if schedule.ranks > 1 and seed < 2**32 else schedule.rank  # Unseeded, torch picks a larger one.


class StreamLoader(Loader):
    """A loader for an `IterableDataset`, which sets its own order and does any splitting among ranks itself."""

    def __len__(self) -> int:
        """Return the batch count, or raise `TypeError` for a dataset with no length, as `DataLoader` does."""
        schedule = self._with(self._changes.of_the_loader() or self._job.options, self._base_schedule)
        return replace(schedule, count=len(self.dataset)).batches

    def _batches(
        self, reader: Reader, schedule: Schedule, position: Position
    ) -> Generator[tuple[Any, int], None, None]:
        """Yield the rest of the epoch, or the next if none is left, as a state cannot tell that a batch was last."""
        skipped = position.batch
        yield from self._from_the_stream(reader, schedule, position)
        if skipped and position.batch == skipped:
            vars(position).update(vars(self._begin_an_epoch()))
            yield from self._from_the_stream(reader, schedule, position)

    def _from_the_stream(self, reader: Reader, schedule: Schedule, position: Position) -> Iterator[tuple[Any, int]]:
        seed = int(np.random.default_rng([schedule.seed, position.epoch, _identity(schedule)]).integers(2**62))
        with closing(reader.epoch([Task(np.zeros(0, np.int64), seed)])) as stream:
            kept = (
                each
                for each in self._tally.timed("load", stream)
                if not schedule.drop_last or each.samples == schedule.batch_size
            )
            counts: deque[int] = deque()

            def pending() -> Iterator[Any]:
                for batch, samples in islice(kept, position.batch, None):
                    counts.append(samples)
                    yield batch

            for batch in deliver(pending(), self.readers.plan):
                yield batch, counts.popleft()
