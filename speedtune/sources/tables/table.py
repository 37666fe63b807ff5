"""What a format says of its data, so that the rest can be done in the same way for all."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

from speedtune.errors import SpeedtuneError, one_line
from speedtune.sources.tables.columns import Column, find_column
from speedtune.sources.tables.data_files import DataFile
from speedtune.system.s3 import Missing
from speedtune.system.signals import is_from_a_handler

Row = list[Any] | str
"""A cell for each column that was asked for, or what is wrong with the row."""


class TableChunk(NamedTuple):
    """Rows that can be read only from the first of them on: a shard, a row group or a slab of an array."""

    file: int
    number: int
    length: int
    """-1 where it takes reading them to tell."""


class Member(NamedTuple):
    """Stands in for an image that need not be read for the index."""

    size: int
    offset: int
    place: int
    """Among the images that WebDataset would pick out of its shard."""


class Table(ABC):
    kind: ClassVar[str]
    """For a result's key."""
    format: ClassVar[str | None] = None
    """As in `Source`."""
    has_offsets: bool = False
    """Whether an image can be read by its `Member`, without the rest of its chunk."""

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
        """With `skim`, the first image may come as a `Member`. An error spoils the whole chunk."""

    def where(self, file: int, row: int) -> str:
        return f"{self.files[file]}, row {row}"

    def forget(self) -> None:  # noqa: B027
        """Drop whatever reading it has left in this process."""


def parsed(columns: Sequence[Column], cells: Iterable[Any], parse: Callable[[Column, Any], Any]) -> Row:
    """`parse` gives None for a null cell."""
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
    """What a library raises on bytes that it cannot parse is of any class. Any other error is raised again."""
    is_ours = isinstance(error, SpeedtuneError) and not isinstance(error, Missing)
    if is_ours or isinstance(error, MemoryError) or is_from_a_handler(error):
        raise error
    return one_line(error).removeprefix("ValueError: ")
