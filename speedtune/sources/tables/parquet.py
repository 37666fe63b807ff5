"""Parquet and Arrow files, through pyarrow. A saved Hugging Face dataset is a folder of the latter."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from speedtune.cache.store import Cache
from speedtune.errors import InputError
from speedtune.sources.base import Source
from speedtune.sources.data_files import DataFile, Place, contents, files_at, has_ending
from speedtune.sources.format import DataFormat, Wanted
from speedtune.sources.splits import chosen_split, files_of_split, has_split_files
from speedtune.sources.tables.arrow_types import cells_of, columns_of, value_of
from speedtune.sources.tables.columns import Column
from speedtune.sources.tables.table import Row, Table, TableChunk, damage, parsed
from speedtune.system.config_files import parse_json

_PARQUET, _ARROW = (".parquet", ".parq", ".pq"), (".arrow", ".feather")
_SAVED, _SAVED_SPLITS = "state.json", "dataset_dict.json"
_BATCH_BYTES, _LOOKED_AT = 4 << 20, 1024


def _pyarrow() -> Any:
    try:
        import pyarrow.parquet
    except ImportError:
        raise InputError("Reading Parquet and Arrow needs pyarrow. Run: pip install pyarrow") from None
    return pyarrow


class ArrowTable(Table):
    """A table whose chunks are Parquet row groups or Arrow record batches."""

    kind = "parquet"

    def __init__(self, origin: object, files: Sequence[DataFile]) -> None:
        super().__init__(origin, files)
        self._footer: tuple[int, Any] = -1, None
        _pyarrow()

    def forget(self) -> None:
        self._footer = -1, None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_footer": (-1, None)}

    @contextmanager
    def _parquet(self, file: int) -> Iterator[Any]:
        known, footer = self._footer
        with self.files[file].open(seekable=True) as stream:
            options = {"buffer_size": 2 * _BATCH_BYTES, "pre_buffer": False, "page_checksum_verification": True}
            opened = _pyarrow().parquet.ParquetFile(stream, metadata=footer if known == file else None, **options)
            self._footer = file, opened.metadata
            yield opened

    def _record_batches(self, file: int) -> Generator[Any, None, None]:
        """Yield an Arrow file's record batches. A local file is memory-mapped, so skipping a batch costs nothing."""
        arrow, data = _pyarrow(), self.files[file]
        with data.open(seekable=True) as opened:
            is_a_stream = opened.read(6) != b"ARROW1"
            if isinstance(data.place, Path):
                stream = arrow.memory_map(str(data))
            else:
                stream = data.open() if is_a_stream else opened
            with stream:
                options = arrow.ipc.IpcReadOptions(use_threads=False)
                if is_a_stream:
                    yield from arrow.ipc.open_stream(stream, options=options)
                else:
                    reader = arrow.ipc.open_file(stream, options=options)
                    yield from map(reader.get_batch, range(reader.num_record_batches))

    def chunks(self, file: int, columns: Sequence[Column]) -> list[TableChunk]:
        if has_ending(str(self.files[file]), _PARQUET):
            with self._parquet(file) as opened:
                lengths = [opened.metadata.row_group(each).num_rows for each in range(opened.num_row_groups)]
        elif isinstance(self.files[file].place, Path):
            lengths = [batch.num_rows for batch in self._record_batches(file)]
        else:
            lengths = [-1]
        return [TableChunk(file, number, length) for number, length in enumerate(lengths) if length]

    def _batches(self, chunk: TableChunk, names: list[str] | None) -> Generator[Any, None, None]:
        if has_ending(str(self.files[chunk.file]), _PARQUET):
            with self._parquet(chunk.file) as opened:
                group = opened.metadata.row_group(chunk.number)
                size = int(np.clip(_BATCH_BYTES * group.num_rows // max(1, group.total_byte_size), 1, _LOOKED_AT))
                yield from opened.iter_batches(size, [chunk.number], names, use_threads=False)
            return
        is_whole = not isinstance(self.files[chunk.file].place, Path)
        with closing(self._record_batches(chunk.file)) as batches:
            for batch in batches if is_whole else islice(batches, chunk.number, chunk.number + 1):
                batch.validate(full=True)
                yield from (batch.slice(start, _LOOKED_AT) for start in range(0, batch.num_rows, _LOOKED_AT))

    def columns(self) -> list[Column]:
        problem = ""
        for file in range(len(self.files)):
            try:
                for chunk in self.chunks(file, ())[:8]:
                    try:
                        with closing(self._batches(chunk, None)) as batches:
                            return columns_of(next(batches))
                    except Exception as error:
                        problem = problem or f"Cannot read {self.files[file]}: {damage(error)}"
            except Exception as error:
                problem = problem or f"Cannot read {self.files[file]}: {damage(error)}"
        raise InputError(problem or f"There are no samples in {self.origin}.")

    def rows(self, chunk: TableChunk, columns: Sequence[Column], *, skim: bool = False) -> Generator[Row, None, None]:
        with closing(self._batches(chunk, list(dict.fromkeys(column.name for column in columns)))) as batches:
            for batch in batches:
                if missing := [column.name for column in columns if column.name not in batch.schema.names]:
                    raise ValueError(f"this file has no column {missing[0]}")
                cells = [cells_of(column, batch.column(column.name)) for column in columns]
                yield from (parsed(columns, row, value_of) for row in zip(*cells, strict=True))


def _is_a_table(name: str) -> bool:
    return has_ending(name, _PARQUET + _ARROW)


class ArrowFiles(DataFormat):
    file, has_columns, has_splits = "Parquet or Arrow", True, True

    def takes_path(self, path: Place) -> bool:
        return has_split_files(path, _is_a_table) or _SAVED_SPLITS in contents(path)[0]

    def open(self, path: Place, wanted: Wanted, cache: Cache) -> Source:
        from speedtune.sources.tables.source import open_table  # This imports torch.

        (names, folders), split = contents(path), wanted.split
        if _SAVED_SPLITS in names:
            path, split = path / chosen_split(path, split, folders), None
            names = contents(path)[0]
        if _SAVED in names and split is None:
            files = _saved(path, files_at(path, _is_a_table, "file"))
        else:
            files = files_of_split(path, split, _is_a_table, "file")
        return open_table(ArrowTable(path, files), wanted, cache)


def _saved(path: Place, files: list[DataFile]) -> list[DataFile]:
    """Return the files that a saved dataset lists, since its folder also holds what `map` has cached."""
    state, by_name = parse_json((path / _SAVED).read_bytes(), path / _SAVED), {file.place.name: file for file in files}
    try:
        return [by_name[each["filename"]] for each in state["_data_files"]]
    except (KeyError, TypeError) as error:
        raise InputError(f"The saved dataset {path} lacks {error}.") from None
