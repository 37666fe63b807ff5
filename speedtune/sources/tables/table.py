"""The interface of a table format, which lets all formats be indexed and read in the same way."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

from speedtune.errors import SpeedtuneError, one_line
from speedtune.sources.data_files import DataFile
from speedtune.sources.tables.columns import Column, find_column
from speedtune.system.s3 import Missing
from speedtune.system.signals import is_from_a_handler

Row = list[Any] | str
"""A row is a list with a cell for each requested column, or a string that says what is wrong with it."""


class TableChunk(NamedTuple):
    """Rows that can only be read from the first: a shard, row group or array slab. `length` is -1 if unknown."""

    file: int
    number: int
    length: int


class Member(NamedTuple):
    """A stand-in for an image that indexing need not read. `place` counts the images WebDataset picks in its shard."""

    size: int
    offset: int
    place: int


class Table(ABC):
    """Files of rows, read in chunks. `kind` is part of a result's key, and `format` is as in `Source`."""

    kind: ClassVar[str]
    format: str | None = None
    has_offsets: bool = False
    """With offsets, an image can be read by its `Member`, without the rest of its chunk."""

    def __init__(self, origin: object, files: Sequence[DataFile]) -> None:
        self.origin, self.files = str(origin), files

    @abstractmethod
    def columns(self) -> list[Column]: ...

    def column(self, available: Sequence[Column], name: str) -> Column:
        return find_column(available, name, self.origin)

    def chunks(self, file: int, columns: Sequence[Column]) -> list[TableChunk]:
        return [TableChunk(file, 0, -1)]

    @abstractmethod
    def rows(self, chunk: TableChunk, columns: Sequence[Column], *, skim: bool = False) -> Generator[Row, None, None]:
        """Yield a chunk's rows. With `skim`, the first image may be a `Member`. An error spoils the whole chunk."""

    def where(self, file: int, row: int) -> str:
        return f"{self.files[file]}, row {row}"

    def forget(self) -> None:  # noqa: B027
        """Drop whatever reading the table has left in this process."""


def parsed(columns: Sequence[Column], cells: Iterable[Any], parse: Callable[[Column, Any], Any]) -> Row:
    """Return a row's parsed cells, or what is wrong with the row. `parse` returns None for a null cell."""
    row = []
    for column, cell in zip(columns, cells, strict=True):
        try:
            row.append(None if cell is None else parse(column, cell))
        except Exception as error:
            return f"its {column.name} cannot be read ({damage(error)})"
        if row[-1] is None:
            return f"its {column.name} is missing"
    return row


def damage(error: Exception) -> str:
    """Describe a library's parse error, which may be of any class. Re-raise errors that do not come from bad bytes."""
    is_ours = isinstance(error, SpeedtuneError) and not isinstance(error, Missing)
    if is_ours or isinstance(error, MemoryError) or is_from_a_handler(error):
        raise error
    return one_line(error).removeprefix("ValueError: ")
