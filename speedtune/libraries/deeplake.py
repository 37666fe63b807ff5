"""Load with Deep Lake 4, reading columns a batch at a time in `DataLoader` workers.

Threads are never used: a fork while another thread reads, as when a second loader starts workers, crashes the process.
"""

import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from speedtune.batches.batchers import batcher_for
from speedtune.batches.contents import Chunk, Contents
from speedtune.batches.plan import Plan
from speedtune.errors import one_line
from speedtune.libraries.protocol import CHECKPOINT_SECONDS, Folder, Format, Knobs, Library, Reader
from speedtune.libraries.shared.pack import raw_bytes, runs_of
from speedtune.libraries.shared.workers import KNOBS, PoolReader, from_a_copy, pool_knobs
from speedtune.system.s3 import connection_settings, is_s3

_COMMITTED = "committed"
_FIRST_PAUSE, _LONGEST_PAUSE = 0.002, 0.1
_PROBE_BYTES = 1 << 16


class _DeepLakeFormat(Format):
    """A Deep Lake dataset with a column of bytes and one of labels, committed at intervals so that it can resume."""

    name = "deeplake"

    def resume(self, folder: Path, contents: Contents) -> int:
        import deeplake

        with suppress(Exception):  # Deep Lake's errors have no common base class.
            if (folder / _COMMITTED).exists():
                return len(deeplake.open_read_only(str(folder / "dataset")))
        shutil.rmtree(folder)
        folder.mkdir()
        return 0

    def write(self, folder: Path, contents: Contents, chunks: Iterator[Chunk]) -> None:
        import deeplake

        with _errors_as_failed_writes():
            if (folder / _COMMITTED).exists():
                dataset = deeplake.open(str(folder / "dataset"))
            else:
                dataset = deeplake.create(str(folder / "dataset"))
                # Pixels are stored as bytes too, which read as fast as arrays do, whatever the mix of sizes.
                dataset.add_column("data", deeplake.types.Bytes())
                dataset.add_column("label", deeplake.types.Int64())
        dataset.auto_commit_enabled = False
        saved = time.monotonic()
        for chunk in chunks:
            with _errors_as_failed_writes():
                dataset.append({"data": [raw_bytes(item) for item in chunk.items], "label": chunk.labels})
            if time.monotonic() - saved >= CHECKPOINT_SECONDS:
                _commit(dataset, folder)
                (folder / _COMMITTED).touch()
                saved = time.monotonic()
        _commit(dataset, folder)
        (folder / _COMMITTED).unlink(missing_ok=True)

    def read(self, folder: Folder, contents: Contents) -> Iterator[Chunk]:
        import deeplake

        path = str(folder / "dataset")
        dataset = deeplake.open_read_only(path, creds=connection_settings() if is_s3(path) else None)
        data, labels = dataset["data"], np.array(dataset["label"][:], np.int64)
        for indices in runs_of(contents.lengths):
            yield Chunk(indices, data[int(indices[0]) : int(indices[-1]) + 1], labels[indices])

    def payload(self, file: Path) -> range:
        return range(file.stat().st_size if file.parent.name == "chunks" else 0)


@contextmanager
def _errors_as_failed_writes() -> Iterator[None]:
    """Raise Deep Lake's errors as `OSError`. Most failed writes raise nothing, and show only at the read-back."""
    try:
        yield
    except Exception as error:
        raise OSError(f"Deep Lake could not store the samples ({one_line(error)})") from error


def _commit(dataset: Any, folder: Path) -> None:
    """Commit, and meanwhile write small probe files, since on a full disk Deep Lake would retry forever."""
    with _errors_as_failed_writes():
        commit, pause = dataset.commit_async(), _FIRST_PAUSE
        try:
            while not commit.is_completed():
                time.sleep(pause := min(_LONGEST_PAUSE, 1.5 * pause))
                with tempfile.TemporaryFile(dir=folder) as probe:
                    probe.write(bytes(_PROBE_BYTES))
        except BaseException:
            commit.cancel()
            raise
        commit.wait()


class _DataColumn:
    """A reader of a copy's data column. The labels are known without reading the copy."""

    def __init__(self, copy: Folder) -> None:
        self._path, self._opened = str(copy / "dataset"), dict[int, tuple[Any, ...]]()

    def read(self, indices: np.ndarray) -> Any:
        import deeplake

        # Each process opens the column once: it holds the cache, and a fresh one reads ten times slower.
        credentials = connection_settings() if is_s3(self._path) else None  # A role's keys rotate every few hours.
        if os.getpid() not in self._opened or self._opened[os.getpid()][1] != credentials:
            dataset = deeplake.open_read_only(self._path, creds=credentials)
            self._opened[os.getpid()] = dataset["data"], credentials, dataset
        return self._opened[os.getpid()][0][indices.tolist()]


class DeepLake(Library):
    name = "deeplake"
    module = "deeplake"
    distributions = ("deeplake",)
    versions = ">=4,<5"
    install = "pip install 'deeplake>=4,<5'"
    layouts = ("encoded", "decoded")
    format = _DeepLakeFormat()
    native = ("deeplake",)
    runs_worker_init = honours_timeout = True
    reads_s3 = True
    knobs: ClassVar[Knobs] = KNOBS

    def knobs_for(self, plan: Plan) -> Knobs:
        return pool_knobs(plan)

    def open(self, plan: Plan, copy: Folder | None) -> Reader:
        return PoolReader(from_a_copy(plan, _DataColumn(copy).read) if copy else batcher_for(plan).from_source, plan)
