"""A loading library from outside speedtune: samples as rows of an SQLite table, read in the caller's thread."""

import sqlite3
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from speedtune.libraries import Chunk, Contents, Format, Library, Plan, Reader, Task, batcher_for


class Table(Format):
    name = "sqlite"
    overhead = 1024

    def write(self, folder: Path, contents: Contents, chunks: Iterator[Chunk]) -> None:
        with closing(sqlite3.connect(folder / "samples.db")) as database, database:
            database.execute("CREATE TABLE samples (id INTEGER PRIMARY KEY, data BLOB, label INTEGER)")
            for chunk in chunks:
                blobs = (item if isinstance(item, bytes) else item.tobytes() for item in chunk.items)
                rows = zip(chunk.indices.tolist(), blobs, chunk.labels.tolist(), strict=True)
                database.executemany("INSERT INTO samples VALUES (?, ?, ?)", rows)

    def read(self, folder: Path, contents: Contents) -> Iterator[Chunk]:
        with closing(sqlite3.connect(folder / "samples.db")) as database:
            for index, data, label in database.execute("SELECT id, data, label FROM samples"):
                yield Chunk(np.array([index]), [data], np.array([label]))


class Rows(Reader):
    def __init__(self, plan: Plan, copy: Path) -> None:
        self._database = sqlite3.connect(copy / "samples.db")
        self._contents, self._batcher = plan.contents, batcher_for(plan)

    def epoch(self, tasks: Sequence[Task]) -> Generator[object, None, None]:
        query = "SELECT data, label FROM samples WHERE id = ?"
        for task in tasks:
            rows = [self._database.execute(query, (index,)).fetchone() for index in task.indices.tolist()]
            items = self._contents.shaped(task.indices, [data for data, _ in rows])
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

    def open(self, plan: Plan, copy: Path | None) -> Reader:
        assert copy is not None
        return Rows(plan, copy)
