"""Load with WebDataset, streaming tar shards through `DataLoader` workers."""

from collections.abc import Generator
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, cast

import numpy as np

from speedtune.batches.contents import Contents
from speedtune.batches.plan import Plan
from speedtune.libraries.protocol import Folder, Knobs, Library, Reader
from speedtune.libraries.shared.pack import raw_bytes
from speedtune.libraries.shared.shards import ReadShard, ShardFormat, ShardReader, ShardSample, written_shards
from speedtune.libraries.shared.workers import PINNING
from speedtune.sources.tables.source import TableFiles
from speedtune.sources.tables.tar import image_picker


def _shard(folder: Any, number: int) -> Any:
    return folder / f"shard-{number:06}.tar"


class _Tars(ShardFormat):
    """Tar shards with each sample's index, label and shape in its key. A label member would double the headers."""

    name = "webdataset"
    overhead = 800

    def write_shard(self, folder: Path, number: int, records: list[ShardSample]) -> None:
        from webdataset import TarWriter

        with _shard(folder, number).open("wb") as file, TarWriter(file, encoder=False, mtime=0) as tar:
            for sample, label, item in records:
                key = "_".join(map(str, (sample, label, *getattr(item, "shape", ()))))
                tar.write({"__key__": key, "bin": raw_bytes(item)})

    def shard_reader(self, folder: Folder, contents: Contents) -> ReadShard:
        return partial(_read, folder)


def _read(folder: Folder, number: int) -> Generator[ShardSample, None, None]:
    from webdataset.tariterators import group_by_keys, tar_file_expander

    # The file is opened here, because WebDataset would read the path as a URL and expand braces in it.
    with _shard(folder, number).open("rb") as file:
        for sample in group_by_keys(tar_file_expander([{"url": str(folder), "stream": file}])):
            index, label, *shape = map(int, sample["__key__"].split("_"))
            yield ShardSample(index, label, np.ndarray(shape, np.uint8, sample["bin"]) if shape else sample["bin"])


def _read_in_place(source: TableFiles, shards: list[np.ndarray], number: int) -> Generator[ShardSample, None, None]:
    from webdataset.tariterators import tar_file_iterator

    # Samples that are filtered out are read past, and labels come from the index.
    wanted = dict(zip(source.places[shards[number]].tolist(), shards[number].tolist(), strict=True))
    with source.table.files[number].open() as file:
        for place, member in enumerate(tar_file_iterator(file, select_files=image_picker(source.choice.columns))):
            if place in wanted:
                yield ShardSample(wanted[place], int(source.labels[wanted[place]]), member["data"])


class WebDataset(Library):
    name = "webdataset"
    module = "webdataset"
    distributions = ("webdataset",)
    versions = ">=1,<2"
    install = "pip install 'webdataset>=1,<2'"
    layouts = ("encoded", "decoded")
    format = _Tars()
    native = ("webdataset",)
    runs_worker_init = honours_timeout = True
    reads_s3 = True
    knobs: ClassVar[Knobs] = PINNING

    def open(self, plan: Plan, copy: Folder | None) -> Reader:
        if copy is None:
            source = cast(TableFiles, plan.source)
            shards = source.by_chunk()
            read = partial(_read_in_place, source, shards)
        else:
            shards, read = written_shards(copy), partial(_read, copy)
        return ShardReader(plan, shards, read)
