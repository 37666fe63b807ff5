"""Read the user's `IterableDataset` through a `DataLoader`'s workers."""

from collections.abc import Generator, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from speedtune.config import Config
from speedtune.engines.deferred.batches import collate_deferred
from speedtune.libraries.job import Job
from speedtune.libraries.protocol import Reader, Task
from speedtune.libraries.shared import slots
from speedtune.libraries.shared.batches import PendingBatch, as_pending, collate_samples
from speedtune.libraries.shared.workers import batches_of, data_loader, slots_for, start, stop
from speedtune.system.seeding import seeded


class Counted(NamedTuple):
    batch: Any
    samples: int


class _Batches(IterableDataset[Any]):
    """A worker's full batches, and then its remaining samples as a list."""

    def __init__(self, job: Job, size: int, lent: slots.Slots) -> None:
        self._job, self._size, self._slots = job, size, lent
        self.seed = 0

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        # A worker that stays has an old `self.seed`, so each pass also moves on from the last.
        seeds = np.random.default_rng([self.seed, worker.id if worker else 0])
        self.seed += 1
        stream: Iterator[Any] | None = None

        count, share = self._size, (worker.id, worker.num_workers) if worker else ()

        def make() -> Any:
            nonlocal stream, count
            stream = iter(self._job.source.own_dataset) if stream is None else stream
            count = len(samples := list(islice(stream, self._size)))
            return samples if count < self._size else self._collate(samples)

        work = partial(self._job.reuse.reuser.streamed, make) if self._job.reuse else make
        while count == self._size:
            with seeded(int(seeds.integers(2**62))):
                made = slots.made_in_a_slot(work, self._slots, self._slots.lend(*share))
            yield Counted(made, count)

    def _collate(self, samples: list[Any]) -> Any:
        job = self._job
        if not job.reuse or job.collate or job.transform or not job.loader_options.batched:
            return collate_samples(job, samples)
        finish = get_worker_info() is None and job.device == "cpu"
        return as_pending(collate_deferred(samples, finish=finish, stacker=slots.stack))


class StreamReader(Reader):
    """An epoch is one task, which holds only the seed.

    A plain `DataLoader` ends with a short batch from each worker, and `drop_last` drops them all. Here they are pooled,
    so that the worker count does not change which samples arrive.
    """

    def __init__(self, job: Job, config: Config) -> None:
        self._job, self._size = job, config.batch_size
        # Without reuse it may be the baseline, whose batches travel as the user's own do.
        self._slots = slots_for(job, config, config.num_workers) if job.reuse else slots.Slots(0)
        self._batches = _Batches(job, config.batch_size, self._slots)
        self._loader = data_loader(self._batches, job, config)
        self._iterator: Iterator[Any] | None = None

    def epoch(self, tasks: Sequence[Task]) -> Generator[Counted, None, None]:
        self._batches.seed = seed = tasks[0].seed
        self._loader.generator.manual_seed(seed)
        if reuse := self._job.reuse:
            reuse.reuser.begin_epoch()
        self._iterator = start(self._loader)
        rest: list[Any] = []
        for item in batches_of(self._iterator):
            if reuse:
                reuse.warn_if_ended()
            batch = slots.received(item.batch, self._slots)
            if item.samples == self._size:
                yield Counted(batch, item.samples)
            else:
                rest += batch.batch if isinstance(batch, PendingBatch) else batch
        for begin in range(0, len(rest), self._size):
            samples = rest[begin : begin + self._size]
            with seeded(seed + begin):
                batch = collate_samples(self._job, samples)
            yield Counted(batch, len(samples))

    def close(self) -> None:
        stop(self._iterator)
        self._iterator = None
