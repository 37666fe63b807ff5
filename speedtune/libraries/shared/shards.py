"""Write shards in a fixed order, and gather batches from sequential reads of them, for the streaming libraries."""

from abc import abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from speedtune.batches.batchers import batcher_for
from speedtune.batches.checksums import errors_as_damage
from speedtune.batches.contents import Chunk, Contents
from speedtune.batches.plan import PendingBatch, Plan, Task
from speedtune.errors import DamagedCopy
from speedtune.libraries.protocol import Folder, Format, Reader, Streams
from speedtune.libraries.shared.workers import Pool

ORDER = "order.bin"  # This file lists the samples of the finished shards, in order.
_SHARD_SIZE = "shard-size"
SHARD_BYTES = 32 << 20
_BUFFER_BYTES = 64 << 20
_MOST_SAMPLES = 1000


class ShardSample(NamedTuple):
    sample: int
    label: int
    item: Any


ReadShard = Callable[[int], Generator[ShardSample, None, None]]


def _samples_in(budget: int, contents: Contents) -> int:
    return int(np.clip(budget // max(1, contents.lengths.mean()), 1, _MOST_SAMPLES))


def buffer_samples(contents: Contents) -> int:
    return _samples_in(_BUFFER_BYTES, contents)


def shard_samples(contents: Contents) -> int:
    return _samples_in(SHARD_BYTES, contents)


class ShardFormat(Format):
    """The base of formats that store equal-sized shards. A killed conversion resumes after the last whole shard."""

    sequential = True

    def resume(self, folder: Path, contents: Contents) -> int:
        size = shard_samples(contents)
        with (folder / ORDER).open("ab") as order:
            done = order.tell() // 8 // size * size
            order.truncate(8 * done)
        return done

    def write(self, folder: Path, contents: Contents, chunks: Iterator[Chunk]) -> None:
        size = shard_samples(contents)
        records = (
            ShardSample(*parts)
            for chunk in chunks
            for parts in zip(chunk.indices.tolist(), chunk.labels.tolist(), chunk.items, strict=True)
        )
        with (folder / ORDER).open("ab", buffering=0) as order:
            while shard := list(islice(records, size)):
                self.write_shard(folder, order.tell() // 8 // size, shard)
                order.write(np.array([record.sample for record in shard], "<i8").tobytes())
        (folder / _SHARD_SIZE).write_text(str(size))

    @abstractmethod
    def write_shard(self, folder: Path, number: int, records: list[ShardSample]) -> None: ...

    @abstractmethod
    def shard_reader(self, folder: Any, contents: Contents) -> ReadShard: ...

    def read(self, folder: Folder, contents: Contents) -> Iterator[Chunk]:
        read = self.shard_reader(folder, contents)
        for number, expected in enumerate(written_shards(folder)):
            samples, labels, items = zip(*read(number), strict=True)
            if list(samples) != expected.tolist():
                raise DamagedCopy(f"shard {number} holds other samples than its index says")
            yield Chunk(expected, items, np.array(labels, np.int64))

    def payload(self, file: Path) -> range:
        return range(0 if file.name in (ORDER, _SHARD_SIZE) else file.stat().st_size)


class Lanes(IterableDataset[PendingBatch]):
    """An iterable dataset in which each of n workers makes every n-th batch, from its own run of shards."""

    def __init__(self, plan: Plan, shards: list[np.ndarray], read: ReadShard) -> None:
        self._shard_of = np.zeros(len(plan.source), np.int64)
        self._shard_of[np.concatenate(shards)] = np.repeat(np.arange(len(shards)), list(map(len, shards)))
        self._read, self._batcher, self._checksums = read, batcher_for(plan), plan.checksums
        self.tasks: Sequence[Task] = ()

    def __iter__(self) -> Iterator[PendingBatch]:
        worker = get_worker_info()
        tasks = self.tasks[worker.id :: worker.num_workers] if worker else self.tasks
        for lap in _laps(tasks):
            with closing(gather(lap, self._shard_of, self._read)) as gathered:
                for task in lap:
                    with errors_as_damage(applies=self._checksums is not None):
                        _, stored, items = zip(*next(gathered), strict=True)
                        labels = np.array(stored, np.int64)
                        if self._checksums:
                            self._checksums.check(task.indices, items, labels)
                    yield self._batcher(task, items, labels)


def _laps(tasks: Sequence[Task]) -> Iterator[list[Task]]:
    """Group the tasks by lap, since a trial loops over its sample and must read it again each time."""
    return (list(lap) for _, lap in groupby(tasks, lambda task: task.lap))


def gather(tasks: Sequence[Task], shard_of: np.ndarray, read: ReadShard) -> Generator[list[ShardSample], None, None]:
    """Yield each task's records. Records that are read early wait in memory, which acts as the shuffle buffer."""
    if not tasks:
        return
    uses = np.bincount(np.concatenate([task.indices for task in tasks]), minlength=len(shard_of))
    unread = np.bincount(shard_of[uses > 0]).tolist()
    wanted = uses.data  # A memoryview gives plain ints, and is much faster to index than the array.
    held: dict[int, ShardSample] = {}
    reading: dict[int, Generator[ShardSample, None, None]] = {}
    try:
        for task in tasks:
            records = []
            for index, shard in zip(task.indices.tolist(), shard_of[task.indices].tolist(), strict=True):
                while index not in held:
                    if shard not in reading:
                        reading[shard] = read(shard)
                    record = next(reading[shard], None)
                    if record is None:
                        raise DamagedCopy(f"shard {shard} lacks sample {index}")
                    if wanted[record.sample]:
                        held[record.sample] = record
                        unread[shard] -= 1
                        if not unread[shard]:
                            reading.pop(shard).close()
                wanted[index] -= 1
                records.append(held[index] if wanted[index] else held.pop(index))
            yield records
    finally:
        for stream in reading.values():
            stream.close()


def written_shards(copy: Folder) -> list[np.ndarray]:
    """Return the sample indices in each shard of a copy, in their stored order."""
    order, size = np.frombuffer((copy / ORDER).read_bytes(), "<i8"), int((copy / _SHARD_SIZE).read_bytes())
    return np.split(order, range(size, len(order), size))


class ShardReader(Reader):
    """A reader of shards that starts new workers for each epoch, since they get their tasks when they start."""

    def __init__(self, plan: Plan, shards: list[np.ndarray], read: ReadShard) -> None:
        self._plan, self._lanes = plan, Lanes(plan, shards, read)
        self.streams = Streams(shards, max(1, plan.config.num_workers), buffer_samples(plan.contents))

    def epoch(self, tasks: Sequence[Task]) -> Generator[Any, None, None]:
        self._lanes.tasks = tasks
        with closing(Pool(self._lanes, self._plan)) as pool:
            yield from pool.batches(tasks[0].seed if tasks else 0)
