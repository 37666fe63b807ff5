"""The loader of an `IterableDataset`."""

from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from speedtune.libraries.protocol import Reader, Task
from speedtune.libraries.shared.batches import PendingBatch
from speedtune.loading.device import deliver
from speedtune.loading.loader import Loader
from speedtune.loading.plan import Plan
from speedtune.loading.state import Position


class StreamLoader(Loader):
    """For an `IterableDataset`, which has its own order, and splits itself among ranks or does not."""

    def __len__(self) -> int:
        """Raises `TypeError` for a dataset with no length, as `DataLoader` does."""
        plan = self._with(self._changes.of_the_loader() or self._job.loader_options, self._base_plan)
        return replace(plan, count=len(self.dataset)).batches

    def _batches(self, reader: Reader, plan: Plan, position: Position) -> Generator[tuple[Any, int], None, None]:
        """A state from an epoch's last batch cannot say that it is the last. That shows once the rest is skipped."""
        skipped = position.batch
        yield from self._from_the_stream(reader, plan, position)
        if skipped and position.batch == skipped:
            vars(position).update(vars(self._begin_an_epoch()))
            yield from self._from_the_stream(reader, plan, position)

    def _from_the_stream(self, reader: Reader, plan: Plan, position: Position) -> Iterator[tuple[Any, int]]:
        seed = int(np.random.default_rng([plan.seed, position.epoch, plan.rank]).integers(2**62))
        with closing(reader.epoch([Task(np.zeros(0, np.int64), seed)])) as stream:
            kept = (
                each
                for each in self._tally.timed("load", stream)
                if not plan.drop_last or each.samples == plan.batch_size
            )
            counts: deque[int] = deque()

            def pending() -> Iterator[Any]:
                for batch, samples in islice(kept, position.batch, None):
                    counts.append(samples)
                    yield batch if isinstance(batch, PendingBatch) else PendingBatch(batch)

            for batch in deliver(pending(), self._job.device, self._job.engine, pin=self._job.pins_for_the_user):
                yield batch, counts.popleft()
