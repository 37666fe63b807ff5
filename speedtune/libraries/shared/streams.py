"""Read the user's `IterableDataset` through a `DataLoader`'s workers."""

import pickle
from collections.abc import Generator, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from speedtune.batches.batchers import batcher_for
from speedtune.batches.plan import PendingBatch, Plan, Task
from speedtune.libraries.protocol import Reader
from speedtune.libraries.shared.workers import Pool, in_a_worker
from speedtune.system import pickling


class Counted(NamedTuple):
    pending: PendingBatch
    samples: int


class _StreamBatches(IterableDataset[Any]):
    """An iterable dataset that yields a worker's full batches, and then its leftover samples as a list."""

    def __init__(self, plan: Plan) -> None:
        self._batcher, self._size, self.seed = batcher_for(plan), plan.config.batch_size, 0

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        # A persistent worker never sees a new `self.seed`, so it advances its own copy in each epoch.
        seed = int(np.random.default_rng([self.seed, worker.id if worker else 0]).integers(2**62))
        self.seed += 1
        stream: Iterator[Any] | None = None
        count, states = self._size, list[Any]()  # It is seeded once an epoch, so that its own seeding holds.

        def make(size: int) -> Any:
            nonlocal stream, count
            stream = iter(self._batcher.plan.source.own_dataset) if stream is None else stream
            count = len(samples := list(islice(stream, size)))
            return samples if count < size else self._batcher.collated(samples)

        while count == self._size:
            made = self._batcher.run(seed, make, self._size, carried=states)
            yield Counted(made, count)


class StreamReader(Reader):
    """A reader of an `IterableDataset`. Its epoch is a single task, which carries only the seed.

    A plain `DataLoader` ends with a short batch from each worker, and `drop_last` drops them all. Here they are pooled,
    so that the worker count does not change which samples arrive.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan, self._batches = plan, _StreamBatches(plan)
        self._pool = Pool(self._batches, plan)

    def epoch(self, tasks: Sequence[Task]) -> Generator[Counted, None, None]:
        plan, size, rest = self._plan, self._plan.config.batch_size, list[Any]()
        self._batches.seed = seed = tasks[0].seed
        for made in self._pool.batches(seed):
            if made.samples == size:
                yield made
            else:
                rest += made.pending.batch
        collate = partial(self._pooled, rest, seed)
        is_own = plan.in_workers and (plan.transform or plan.options.collate) and plan.start_method == "fork"
        yield from pickle.loads(in_a_worker(plan, lambda: pickling.dumps(collate()))) if rest and is_own else collate()

    def _pooled(self, rest: list[Any], seed: int) -> list[Counted]:
        batcher, size, batches = batcher_for(self._plan), self._plan.config.batch_size, []
        for begin in range(0, len(rest), size):
            with self._plan.seeder.seeded(seed + begin):
                samples = rest[begin : begin + size]
                batches.append(Counted(PendingBatch(batcher.collated(samples)), len(samples)))
        return batches

    def close(self) -> None:
        self._pool.close()
