"""Plan which samples make up each batch of an epoch. All libraries share this code."""

from dataclasses import dataclass, replace

import numpy as np
from xxhash import xxh3_64_intdigest

from speedtune.batches.plan import Task
from speedtune.libraries.protocol import Streams


@dataclass(frozen=True)
class Schedule:
    """The order of a loader's samples, and this rank's share of them."""

    count: int
    batch_size: int
    shuffle: bool
    drop_last: bool
    seed: int
    rank: int = 0
    ranks: int = 1
    pad: bool = True
    sample: int | None = None
    """In a trial on a large dataset, only this many samples are available, and the epoch loops over them."""

    @property
    def share(self) -> int:
        """Return this rank's number of samples."""
        return -(-self.count // self.ranks) if self.pad else len(range(self.rank, self.count, self.ranks))

    @property
    def batches(self) -> int:
        return self.share // self.batch_size if self.drop_last else -(-self.share // self.batch_size)

    def tasks(self, epoch: int, streams: Streams | None = None) -> list[Task]:
        if self.sample is not None:
            return self._laps(self.sample, epoch, streams)
        common = np.random.default_rng([self.seed, epoch, 0])
        own = np.random.default_rng([self.seed, epoch, 1, self.rank])
        if self.shuffle and streams:
            batches = self._streamed(streams, common, own)
        else:
            order = common.permutation(self.count) if self.shuffle else np.arange(self.count)
            batches = self._cut(self._padded(order)[self.rank :: self.ranks].copy())
        return self.seeded(batches[: self.batches], epoch)

    def seeded(self, batches: list[np.ndarray], epoch: int, first: int = 0) -> list[Task]:
        """Return tasks seeded by their position and indices, not their rank, so that equal batches get equal draws."""
        start = int(np.random.default_rng([self.seed, epoch, 2]).integers(2**62)) + first
        contents = (repr(each.tolist()).encode() if each.dtype.hasobject else each.tobytes() for each in batches)
        seeds = (xxh3_64_intdigest(b"%d " % (start + number) + content) >> 2 for number, content in enumerate(contents))
        return list(map(Task, batches, seeds))

    def _laps(self, sample: int, epoch: int, streams: Streams | None) -> list[Task]:
        """Loop over the sample for as many batches as a full epoch, so workers stay busy and epochs end as rarely."""
        lap = replace(self, count=sample, sample=None, drop_last=True)
        lap = lap if lap.batches else replace(lap, rank=0, ranks=1, drop_last=False)
        lanes = min(lap.batches, streams.lanes) if streams else 1
        length = lap.batches // lanes * lanes  # Each batch then stays in the same lane in every lap.
        tasks: list[Task] = []
        for number in range(-(-self.batches // length)):
            planned = lap.tasks(epoch << 32 | number, streams and streams._replace(lanes=lanes))
            tasks += [Task(task.indices, task.seed, number) for task in planned[:length]]
        return tasks[: self.batches]

    def _padded(self, order: np.ndarray) -> np.ndarray:
        """Repeat the first samples until every rank has as many, as `DistributedSampler` does."""
        return np.resize(order, self.share * self.ranks) if self.pad else order

    def _cut(self, order: np.ndarray) -> list[np.ndarray]:
        return [order[start : start + self.batch_size] for start in range(0, len(order), self.batch_size)]

    def _streamed(self, streams: Streams, common: np.random.Generator, own: np.random.Generator) -> list[np.ndarray]:
        """Shuffle the shards, give each rank and lane a consecutive run, and mix each run as a shuffle buffer would."""
        stream = np.concatenate([streams.shards[number] for number in common.permutation(len(streams.shards))])
        # A random start makes the cuts between lanes, and the samples padded or dropped, differ by epoch.
        stream = self._padded(np.roll(stream, common.integers(len(stream))))
        stream = np.array_split(stream, self.ranks)[self.rank]
        batches = self._cut(stream)
        start = 0
        for lane in range(streams.lanes):
            length = sum(map(len, batches[lane :: streams.lanes]))
            run = stream[start : start + length]
            batches[lane :: streams.lanes] = self._cut(
                run[np.argsort(np.arange(length) + streams.buffer * own.random(length))]
            )
            start += length
        return batches
