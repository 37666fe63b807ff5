"""Deep Lake 4: columns read a batch at a time, in `DataLoader` workers.

Never in threads: a fork while another thread reads, as when a second loader starts its workers, crashes the process.
"""

import os
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from speedtune.config import Config
from speedtune.engines.registry import SEARCHED
from speedtune.errors import one_line
from speedtune.libraries.job import Job
from speedtune.libraries.protocol import CHECKPOINT_SECONDS, Chunk, Folder, Format, Knobs, Library, Reader, Task
from speedtune.libraries.shared.batches import Batcher, Images, per_batch
from speedtune.libraries.shared.pack import raw_bytes
from speedtune.libraries.shared.workers import KNOBS, PoolReader, pool_knobs
from speedtune.system.s3 import deeplake_credentials, is_s3

_COMMITTED = "committed"


class _Columns(Format):
    name = "deeplake"

    def resume(self, folder: Path, job: Job, layout: str) -> int:
        import deeplake

        with suppress(Exception):  # Deep Lake's errors have no common base
            if (folder / _COMMITTED).exists():
                return len(deeplake.open_read_only(str(folder / "dataset")))
        shutil.rmtree(folder)
        folder.mkdir()
        return 0

    def write(self, folder: Path, job: Job, layout: str, chunks: Iterator[Chunk]) -> None:
        import deeplake

        if (folder / _COMMITTED).exists():
            dataset = deeplake.open(str(folder / "dataset"))
        else:
            dataset = deeplake.create(str(folder / "dataset"))
            # Bytes for pixels too: they read as fast as arrays do, whatever the mix of sizes.
            dataset.add_column("data", deeplake.types.Bytes())
            dataset.add_column("label", deeplake.types.Int64())
        dataset.auto_commit_enabled = False
        saved, unchecked = time.monotonic(), list[_Written]()
        for chunk in chunks:
            items, start = [raw_bytes(item) for item in chunk.items], len(dataset)
            dataset.append({"data": items, "label": chunk.labels})
            unchecked.append(_Written(slice(start, start + len(items)), _digest(items, chunk.labels)))
            if time.monotonic() - saved >= CHECKPOINT_SECONDS:
                _commit(dataset, folder, unchecked)
                (folder / _COMMITTED).touch()
                saved = time.monotonic()
        _commit(dataset, folder, unchecked)
        (folder / _COMMITTED).unlink(missing_ok=True)


class _Written(NamedTuple):
    rows: slice
    digest: object


def _digest(items: Iterable[bytes], labels: Any) -> object:
    return list(map(xxh3_64_intdigest, items)), np.asarray(labels).tolist()


def _commit(dataset: Any, folder: Path, unchecked: list[_Written]) -> None:
    """And read the new rows back, since Deep Lake does not report a write that fails."""
    import deeplake

    try:
        dataset.commit()
        stored = deeplake.open_read_only(str(folder / "dataset"))
        data, labels = stored["data"], stored["label"]
        is_whole = all(_digest(data[rows], labels[rows]) == digest for rows, digest in unchecked)
    except Exception as error:
        raise OSError(f"Deep Lake could not store the samples ({one_line(error)})") from error
    if not is_whole:
        raise OSError("Deep Lake read back other samples than it was given, as it does when the disk is full")
    unchecked.clear()


class _Fetch:
    def __init__(self, job: Job, config: Config, copy: Folder) -> None:
        self._path = str(copy / "dataset")
        self._batcher = Batcher(job, config.layout, in_process=not config.num_workers)
        self._sizes = job.decoded_sizes if job.holds_pixels(config.layout) else None
        self._columns: dict[int, tuple[Any, ...]] = {}

    def __call__(self, task: Task) -> Images:
        import deeplake

        # Each process opens its own, and keeps the columns: they hold the cache, and read ten times slower afresh.
        credentials = deeplake_credentials() if is_s3(self._path) else None  # a role's are replaced every few hours
        if os.getpid() not in self._columns or self._columns[os.getpid()][2] != credentials:
            dataset = deeplake.open_read_only(self._path, creds=credentials)
            self._columns[os.getpid()] = dataset["data"], np.array(dataset["label"][:], np.int64), credentials, dataset
        data, labels, *_ = self._columns[os.getpid()]
        items = data[task.indices.tolist()]
        if self._sizes is not None:
            sizes = self._sizes[task.indices].tolist()
            items = [np.frombuffer(item, np.uint8).reshape(*size, -1) for item, size in zip(items, sizes, strict=True)]
        return self._batcher(task, items, labels[task.indices])


class DeepLake(Library):
    name = "deeplake"
    module = "deeplake"
    distributions = ("deeplake",)
    versions = ">=4,<5"
    install = "pip install 'deeplake>=4,<5'"
    layouts = ("encoded", "decoded")
    format = _Columns()
    native = ("deeplake",)
    runs_worker_init = True
    reads_s3 = True
    engines = SEARCHED
    knobs: ClassVar[Knobs] = KNOBS

    def knobs_for(self, job: Job, layout: str, workers: int) -> Knobs:
        return pool_knobs(job, workers)

    def open(self, job: Job, config: Config, copy: Folder | None) -> Reader:
        if copy is None:
            return PoolReader(per_batch(job, "source", None, in_process=not config.num_workers), job, config)
        return PoolReader(_Fetch(job, config, copy), job, config)
