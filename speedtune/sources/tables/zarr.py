"""Zarr 2, Zarr 3 and N5 through TensorStore. Each array is a column, with its samples along the first axis."""

import math
import re
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from speedtune.cache.store import Cache
from speedtune.errors import InputError
from speedtune.sources.base import Source
from speedtune.sources.data_files import DataFile, Place, all_files, contents
from speedtune.sources.files import stamp_of
from speedtune.sources.format import DataFormat, Wanted
from speedtune.sources.splits import chosen_split
from speedtune.sources.tables.cells import numeric, whole
from speedtune.sources.tables.chunks import HELD_BYTES
from speedtune.sources.tables.columns import CHOOSE, Column, Kind
from speedtune.sources.tables.table import Row, Table, TableChunk, damage, parsed
from speedtune.system.config_files import parse_json
from speedtune.system.tensorstore_client import Array, TensorStoreProcess

_DRIVERS = {".zarray": "zarr", "zarr.json": "zarr3", "attributes.json": "n5"}
_DEEPEST = 3
_NUMBERS = re.compile(r"[<>|][biufc]\d+|bool|(u?int|b?float|complex)\w+")


class _Found(NamedTuple):
    array: Array
    dtype: str
    shape: tuple[int, ...]
    chunk: tuple[int, ...]

    @property
    def row_bytes(self) -> int:
        return np.dtype(self.dtype).itemsize * math.prod(self.shape[1:])

    def transposed(self) -> "_Found":
        return _Found(replace(self.array, is_transposed=True), self.dtype, self.shape[::-1], self.chunk[::-1])


def _arrays(place: Place, name: str = "", depth: int = 0) -> Iterator[tuple[str, Array, Any]]:
    """Yield each array's name, the array, and the type that its metadata states."""
    files, folders = contents(place)
    for file, driver in _DRIVERS.items():
        about = parse_json((place / file).read_bytes(), place / file) if file in files else {}
        if isinstance(about, dict) and ("shape" in about or "dimensions" in about):
            yield name or "array", Array(place, driver), about.get("dtype") or about.get("data_type") or "uint8"
            return
    for folder in folders if depth < _DEEPEST else ():
        yield from _arrays(place / folder, f"{name}/{folder}".lstrip("/"), depth + 1)


def _has_samples_last(found: Sequence[_Found]) -> bool:
    """Return whether samples lie on the last axis. Python's N5 libraries reverse the axes, and TensorStore does not."""
    if not found or any(each.array.driver != "n5" for each in found):
        return False
    if len(found) == 1:
        shape = found[0].shape
        return len(shape) == 4 and shape[0] in (1, 3) and shape[-1] not in (1, 3)
    return len({each.shape[0] for each in found}) > 1 == len({each.shape[-1] for each in found})


class ArrayTable(Table):
    """A table whose columns are the arrays of a Zarr or N5 hierarchy."""

    kind = "zarr"

    def __init__(self, place: Place) -> None:
        files = all_files(place)
        version = stamp_of(*([str(file).removeprefix(str(place)), file.size, file.version] for file in files))
        super().__init__(place, [DataFile(place, sum(file.size for file in files), version)])
        self._process, self._found = TensorStoreProcess(), dict[str, _Found]()

    def forget(self) -> None:
        self._process.close()

    def columns(self) -> list[Column]:
        flaws = {}
        for name, array, stated in _arrays(self.files[0].place):
            try:
                if not _NUMBERS.fullmatch(str(stated)):
                    raise ValueError(f"it holds text, times or records ({stated}), and not numbers")
                found = _Found(array, *self._process.describe(array))
                numeric(np.zeros(0, found.dtype))
                if not found.shape:
                    raise ValueError("it is a single number")
                self._found[name] = found
            except Exception as error:
                flaws[name] = damage(error)
        if _has_samples_last(list(self._found.values())):
            self._found = {name: found.transposed() for name, found in self._found.items()}
        if not (self._found or flaws):
            raise InputError(f"There are no arrays in {self.origin}.")
        columns = [Column(name, _kind(found)) for name, found in self._found.items()]
        return columns + [Column(name, "array", flaw=flaw) for name, flaw in flaws.items()]

    def chunks(self, file: int, columns: Sequence[Column]) -> list[TableChunk]:
        """Return chunks that follow those of the largest array. A chunk's number is its first row."""
        lengths = {column.name: self._found[column.name].shape[0] for column in columns}
        if len(set(lengths.values())) > 1:
            listed = ", ".join(f"{name} has {length:,}" for name, length in lengths.items())
            raise InputError(f"The arrays in {self.origin} differ in their number of samples: {listed}. {CHOOSE}.")
        largest = max((self._found[column.name] for column in columns), key=lambda found: found.row_bytes)
        count, step = largest.shape[0], min(largest.chunk[0], max(1, HELD_BYTES // max(1, largest.row_bytes)))
        return [TableChunk(file, start, min(step, count - start)) for start in range(0, count, step)]

    def rows(self, chunk: TableChunk, columns: Sequence[Column], *, skim: bool = False) -> Generator[Row, None, None]:
        span = [(chunk.number, chunk.number + chunk.length)]
        slabs = [self._process.read(self._found[column.name].array, span) for column in columns]
        yield from (parsed(columns, row, _cell) for row in zip(*slabs, strict=True))


def _is_an_image(dtype: str, shape: Sequence[int]) -> bool:
    return dtype == "uint8" and (len(shape) == 2 or (len(shape) == 3 and not {1, 3}.isdisjoint(shape[::2])))


def _kind(found: _Found) -> Kind:
    if len(found.shape) == 1 and np.dtype(found.dtype).kind != "c":
        return "integer" if np.dtype(found.dtype).kind in "iu" else "number"
    return "pixels" if _is_an_image(found.dtype, found.shape[1:]) else "array"


def _cell(column: Column, cell: Any) -> Any:
    if column.kind in ("integer", "number"):
        return whole(cell.item()) if column.kind == "integer" else cell.item()
    return np.array(cell)  # A view would hold its whole slab in memory.


class Arrays(DataFormat):
    has_columns = has_splits = True

    def takes_path(self, path: Place) -> bool:
        files, folders = contents(path)
        if not {".zarray", ".zgroup", "zarr.json"}.isdisjoint(files):
            return True
        may_be_n5 = "attributes.json" in files or path.name.lower().endswith((".n5", ".zarr"))
        return may_be_n5 and bool(files or folders) and next(_arrays(path), None) is not None

    def open(self, path: Place, wanted: Wanted, cache: Cache) -> Source:
        from speedtune.sources.tables.source import open_table  # This imports torch.

        groups = {name.partition("/")[0] for name, *_ in _arrays(path) if "/" in name}
        is_named = any("/" in name for name in wanted.columns or ())
        if wanted.split or ("train" in groups and not is_named):
            path = path / chosen_split(path, wanted.split, sorted(groups))
        return open_table(ArrayTable(path), wanted, cache)
