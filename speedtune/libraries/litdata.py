"""Load with LitData, whose own reader reads its chunks in `DataLoader` workers.

Copies must be local: its downloader has its own credentials, cache and threads, and waits minutes for a lost chunk.
"""

import json
import os
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from speedtune.batches.contents import Chunk, Contents
from speedtune.batches.plan import Plan
from speedtune.config import Config
from speedtune.errors import DamagedCopy
from speedtune.libraries.protocol import Format, Knobs, Library, Reader, Streams
from speedtune.libraries.shared.pack import raw_bytes
from speedtune.libraries.shared.shards import ReadShard, ShardFormat, ShardSample, buffer_samples, written_shards
from speedtune.libraries.shared.workers import KNOBS, PoolReader, from_a_copy, pool_knobs

_INDEX = "index.json"
_NEVER_FULL = 1 << 30  # Each writer then makes exactly one chunk, and all have the same settings.


def _writer(folder: Path, number: int) -> Any:
    from litdata.streaming.writer import BinaryWriter

    writer = BinaryWriter(str(folder), chunk_size=_NEVER_FULL)
    writer._rank = number  # This names its files, and would otherwise be the launcher's rank.
    return writer


class _LitDataFormat(ShardFormat):
    """LitData's chunks, each written as by a worker of `litdata.optimize`, so that `StreamingDataset` can read them."""

    name = "litdata"
    overhead = 16

    def write(self, folder: Path, contents: Contents, chunks: Iterator[Chunk]) -> None:
        super().write(folder, contents, chunks)
        if not (folder / _INDEX).exists():
            _writer(folder, 0)._merge_no_wait()

    def write_shard(self, folder: Path, number: int, records: list[ShardSample]) -> None:
        writer = _writer(folder, number)
        for place, record in enumerate(records):
            writer.add_item(place, raw_bytes(record.item))
        writer.done()

    def shard_reader(self, folder: Path, contents: Contents) -> ReadShard:
        items, labels = _Items(folder), contents.labels

        def read(number: int) -> Generator[ShardSample, None, None]:
            samples = items.shards[number]
            yield from map(ShardSample, samples.tolist(), labels[samples].tolist(), items.read(samples))

        return read

    def payload(self, file: Path) -> range:
        return range(file.stat().st_size if file.name.startswith("chunk-") else 0)


class _LitDataInOrder(_LitDataFormat):
    sequential = False


class _Items:
    def __init__(self, folder: Path) -> None:
        self._folder, self.shards = folder, written_shards(folder)
        self._places = np.argsort(np.concatenate(self.shards))
        self._chunks = json.loads((folder / _INDEX).read_bytes())["chunks"]
        self._readers: dict[int, Any] = {}

    def read(self, indices: np.ndarray) -> list[bytes]:
        from litdata.streaming.item_loader import PyTreeLoader
        from litdata.streaming.reader import BinaryReader
        from litdata.streaming.sampler import ChunkedIndex

        places, size = self._places[indices].tolist(), len(self.shards[0])
        for chunk in (self._chunks[number] for number in {place // size for place in places}):
            if (self._folder / chunk["filename"]).stat().st_size != chunk["chunk_bytes"]:
                raise DamagedCopy(f"{chunk['filename']} has another size")  # LitData would wait for the rest.
        if os.getpid() not in self._readers:
            self._readers[os.getpid()] = BinaryReader(str(self._folder), item_loader=PyTreeLoader(batch_decode=False))
        reader = self._readers[os.getpid()]
        try:
            found = {place: bytes(reader.read(ChunkedIndex(place, place // size))) for place in sorted(places)}
        finally:
            reader._item_loader.close(0)
        return [found[place] for place in places]


class LitData(Library):
    name = "litdata"
    module = "litdata.streaming.reader"
    distributions = ("litdata",)
    versions = ">=0.2.78,<0.3"
    install = "pip install 'litdata>=0.2.78,<0.3'"
    layouts = ("encoded", "decoded")
    format = _LitDataInOrder()
    runs_worker_init = honours_timeout = True
    knobs: ClassVar[Knobs] = {"reads": ("samples", "chunks"), **KNOBS}
    pixel_knobs = ("reads",)

    def format_for(self, config: Config) -> Format:
        return _LitDataFormat() if config.options.get("reads") == "chunks" else self.format

    def knobs_for(self, plan: Plan) -> Knobs:
        reads = {"reads": self.knobs["reads"]} if plan.options.order is None else {}
        return {**reads, **pool_knobs(plan)}

    def open(self, plan: Plan, copy: Path | None) -> Reader:
        assert copy is not None
        stored = _Items(copy)
        reader = PoolReader(from_a_copy(plan, stored.read), plan)
        if self.format_for(plan.config).sequential:
            reader.streams = Streams(stored.shards, max(1, plan.config.num_workers), buffer_samples(plan.contents))
        return reader
