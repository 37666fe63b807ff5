"""Store raw samples as shuffled shards in a bucket, and prefetch them in large blocks.

A request costs milliseconds of CPU on both sides, which is more than most samples take to transform.
"""

from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from speedtune.batches.checksums import errors_as_damage
from speedtune.batches.contents import Chunk, Contents
from speedtune.batches.plan import Plan, Task
from speedtune.config import Config
from speedtune.libraries.protocol import Streams
from speedtune.libraries.shared.pack import checked, raw_bytes
from speedtune.libraries.shared.shards import (
    ReadShard,
    ShardFormat,
    ShardSample,
    buffer_samples,
    shard_samples,
    written_shards,
)
from speedtune.system.s3 import CONCURRENT, S3Path

BLOCK_BYTES = 8 << 20
_LEAST_AHEAD = 4


def _shard(folder: Any, number: int) -> Any:
    return folder / f"shard-{number:06}.bin"


class BlockFormat(ShardFormat):
    """Shards of raw samples with no index, since their order is stored and the job knows their lengths."""

    name = "blocks"
    overhead = 8

    def write(self, folder: Path, contents: Contents, chunks: Iterator[Chunk]) -> None:
        super().write(folder, contents, checked(chunks, contents))

    def write_shard(self, folder: Path, number: int, records: list[ShardSample]) -> None:
        with _shard(folder, number).open("wb") as file:
            file.writelines(raw_bytes(record.item) for record in records)

    def shard_reader(self, folder: Any, contents: Contents) -> ReadShard:
        shards, lengths, labels = written_shards(folder), contents.lengths, contents.labels

        def read(number: int) -> Generator[ShardSample, None, None]:
            with _shard(folder, number).open("rb") as file:
                for sample in shards[number].tolist():
                    yield ShardSample(sample, labels[sample], file.read(lengths[sample]))

        return read


class Loaded(NamedTuple):
    """A task with its downloaded samples, which are the arguments of a `Batcher`."""

    task: Task
    items: list[np.ndarray]
    labels: np.ndarray


class _Span(NamedTuple):
    """The byte range of one download. It is always a whole block, so that each epoch requests the same ranges."""

    shard: int
    start: int
    stop: int
    last_task: int


def _blocks_ahead(config: Config) -> int:
    """Return how many blocks are downloaded ahead, beyond those in the shuffle buffer."""
    return int(np.clip(2 * config.num_workers, _LEAST_AHEAD, CONCURRENT))


def samples_ahead(plan: Plan) -> int:
    """Return how many samples are downloaded ahead, including the block in use."""
    contents = plan.contents
    block = min(shard_samples(contents), 1 + BLOCK_BYTES // max(1, contents.lengths.mean()))
    return int((_blocks_ahead(plan.config) + 1) * block)


class Blocks:
    """A downloader that prefetches a copy's blocks on threads, in the order in which an epoch needs them."""

    def __init__(self, plan: Plan, copy: S3Path) -> None:
        contents = plan.contents
        shards, lengths = written_shards(copy), contents.lengths.astype(np.int64)
        self.streams = Streams(shards, 1, buffer_samples(contents))
        self._ahead = _blocks_ahead(plan.config)
        self._copy, self._contents, self._checksums = copy, contents, plan.checksums
        self._shard_of, self._starts = np.zeros((2, len(lengths)), np.int64)
        for number, samples in enumerate(shards):
            self._shard_of[samples], self._starts[samples] = number, np.cumsum(lengths[samples]) - lengths[samples]
        self._stops = self._starts + lengths
        self._block_of = self._shard_of * (self._starts.max() // BLOCK_BYTES + 1) + self._starts // BLOCK_BYTES
        self._bounds = np.repeat([[self._stops.max()], [0]], self._block_of.max() + 1, axis=1)
        np.minimum.at(self._bounds[0], self._block_of, self._starts)
        np.maximum.at(self._bounds[1], self._block_of, self._stops)

    def load(self, tasks: Sequence[Task]) -> Generator[Loaded, None, None]:
        """Yield each task with its samples. Blocks stay in memory until their last use, as the shuffle buffer."""
        spans, places = self._plan(tasks)
        over = defaultdict(list)
        for number, span in enumerate(spans):
            over[span.last_task].append(number)
        waiting, asked = enumerate(spans), 0
        downloads: dict[int, Future[bytes]] = {}
        pool = ThreadPoolExecutor(2 * self._ahead, "speedtune-blocks")
        try:
            for turn, (task, numbers) in enumerate(zip(tasks, places, strict=True)):
                for number, span in islice(waiting, max(0, int(numbers.max()) + 1 + self._ahead - asked)):
                    read, asked = _shard(self._copy, span.shard).read_bytes, number + 1
                    downloads[number] = pool.submit(read, span.start, span.stop - span.start)
                yield self._loaded(task, numbers.tolist(), spans, downloads)
                for number in over.pop(turn, ()):
                    del downloads[number]
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _plan(self, tasks: Sequence[Task]) -> tuple[list[_Span], list[np.ndarray]]:
        """Return the downloads in order of first use, and for each task the download number of each sample."""
        counts = [len(task.indices) for task in tasks]
        samples = np.concatenate([task.indices for task in tasks])
        # A trial loops over its sample, and must download it again in each lap.
        laps = np.repeat([task.lap for task in tasks], counts)
        keys = laps * (self._block_of.max() + 1) + self._block_of[samples]
        _, firsts, places = np.unique(keys, return_index=True, return_inverse=True)
        places, firsts = np.argsort(np.argsort(firsts))[places], np.sort(firsts)
        starts, stops = self._bounds[:, self._block_of[samples[firsts]]]
        lasts = np.zeros(len(firsts), np.int64)
        np.maximum.at(lasts, places, np.repeat(np.arange(len(tasks)), counts))
        rows = np.column_stack([self._shard_of[samples[firsts]], starts, stops, lasts]).tolist()
        return [_Span(*row) for row in rows], np.split(places, np.cumsum(counts)[:-1])

    def _loaded(
        self, task: Task, numbers: list[int], spans: list[_Span], downloads: dict[int, Future[bytes]]
    ) -> Loaded:
        with errors_as_damage():
            blocks = {number: np.frombuffer(downloads[number].result(), np.uint8) for number in set(numbers)}
        rows = zip(numbers, self._starts[task.indices].tolist(), self._stops[task.indices].tolist(), strict=True)
        items = [blocks[at][start - spans[at].start : stop - spans[at].start] for at, start, stop in rows]
        labels = self._contents.labels[task.indices]
        if self._checksums:
            self._checksums.check(task.indices, items, labels)
        return Loaded(task, self._contents.shaped(task.indices, items), labels)
