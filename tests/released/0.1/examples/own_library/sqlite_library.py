"""A loading library from outside speedtune: samples as rows of an SQLite table, read in the caller's thread."""

import io
import sqlite3
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from speedtune import Config
from speedtune.libraries import Batcher, Chunk, Format, Images, Job, Library, Reader, Task


def _blob(pixels: np.ndarray) -> bytes:
    saved = io.BytesIO()
    np.save(saved, pixels)
    return saved.getvalue()


class Table(Format):
    name = "sqlite"
    overhead = 1024

    def write(self, folder: Path, job: Job, layout: str, chunks: Iterator[Chunk]) -> None:
        with closing(sqlite3.connect(folder / "samples.db")) as database, database:
            database.execute("CREATE TABLE samples (id INTEGER PRIMARY KEY, data BLOB, label INTEGER)")
            for chunk in chunks:
                blobs = map(_blob, chunk.items) if job.holds_pixels(layout) else chunk.items
                rows = zip(chunk.indices.tolist(), blobs, chunk.labels.tolist(), strict=True)
                database.executemany("INSERT INTO samples VALUES (?, ?, ?)", rows)


class Rows(Reader):
    def __init__(self, job: Job, config: Config, copy: Path) -> None:
        self._database = sqlite3.connect(copy / "samples.db")
        self._decoded = job.holds_pixels(config.layout)
        self._batcher = Batcher(job, config.layout, in_process=True)

    def epoch(self, tasks: Sequence[Task]) -> Generator[Images, None, None]:
        query = "SELECT data, label FROM samples WHERE id = ?"
        for task in tasks:
            rows = [self._database.execute(query, (index,)).fetchone() for index in task.indices.tolist()]
            items = [np.load(io.BytesIO(data)) if self._decoded else data for data, _ in rows]
            yield self._batcher(task, items, np.array([label for _, label in rows], np.int64))

    def close(self) -> None:
        self._database.close()


class SQLite(Library):
    name = "sqlite"
    module = "sqlite3"
    distributions = ("numpy",)  # sqlite3 comes with Python, so this names the only package that it needs
    install = "pip install numpy"
    layouts = ("encoded", "decoded")
    format = Table()

    def workers(self, wanted: int) -> int:
        return 0

    def open(self, job: Job, config: Config, copy: Path | None) -> Reader:
        assert copy is not None
        return Rows(job, config, copy)
