"""Load with Squirrel, streaming MessagePack shards through `DataLoader` workers."""

import gzip
from collections.abc import Generator
from pathlib import Path
from typing import ClassVar

import numpy as np

from speedtune.batches.contents import Contents
from speedtune.batches.plan import Plan
from speedtune.libraries.protocol import Knobs, Library, Reader
from speedtune.libraries.shared.pack import raw_bytes
from speedtune.libraries.shared.shards import ReadShard, ShardFormat, ShardReader, ShardSample, written_shards
from speedtune.libraries.shared.workers import PINNING


class _SquirrelFormat(ShardFormat):
    name = "squirrel"
    overhead = 64

    def write_shard(self, folder: Path, number: int, records: list[ShardSample]) -> None:
        from squirrel.serialization import MessagepackSerializer

        # The store's own `set` always compresses, and inflating pixels is slower than reading them. Level 0 is the
        # same format without that cost.
        with gzip.open(folder / f"{number:06}.gz", "wb", compresslevel=0) as file:
            for sample, label, item in records:
                fields = {"index": sample, "label": label, "shape": getattr(item, "shape", ()), "data": raw_bytes(item)}
                file.write(MessagepackSerializer.serialize(fields))

    def shard_reader(self, folder: Path, contents: Contents) -> ReadShard:
        from squirrel.driver import MessagepackDriver

        driver = MessagepackDriver(str(folder))

        def read(number: int) -> Generator[ShardSample, None, None]:
            # The default object hook searches every record for arrays, and these have none.
            for sample in driver.get(f"{number:06}", unpacker_kwargs={"object_hook": None, "max_buffer_size": 0}):
                shape, data = sample["shape"], sample["data"]
                yield ShardSample(
                    sample["index"], sample["label"], np.ndarray(shape, np.uint8, data) if shape else data
                )

        return read


class Squirrel(Library):
    name = "squirrel"
    module = "squirrel.driver"
    distributions = ("squirrel-core",)
    versions = ">=0.20,<0.21"
    install = "pip install 'squirrel-core>=0.20,<0.21'"
    layouts = ("encoded", "decoded")
    format = _SquirrelFormat()
    runs_worker_init = honours_timeout = True
    knobs: ClassVar[Knobs] = PINNING

    def open(self, plan: Plan, copy: Path | None) -> Reader:
        assert copy is not None
        read = _SquirrelFormat().shard_reader(copy, plan.contents)
        return ShardReader(plan, written_shards(copy), read)
