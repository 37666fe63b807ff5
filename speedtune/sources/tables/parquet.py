"""Parquet and Arrow files, through pyarrow. A saved Hugging Face dataset is a folder of the latter."""

import io
import json
import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from speedtune.cache.store import Cache
from speedtune.errors import InputError, unknown
from speedtune.sources.base import Source
from speedtune.sources.format import DataFormat, Wanted
from speedtune.sources.tables.cells import numeric, whole
from speedtune.sources.tables.columns import Column, Kind
from speedtune.sources.tables.data_files import DataFile, Place, contents, files_at, has_ending, holds_only
from speedtune.sources.tables.table import Row, Table, TableChunk, damage, parsed
from speedtune.system.config_files import parse_json

_PARQUET, _ARROW = (".parquet", ".parq", ".pq"), (".arrow", ".feather")
_SAVED, _SAVED_SPLITS = "state.json", "dataset_dict.json"
_SPLIT = re.compile(r"(train|test|validation|valid|val|dev)(?=[-_.])", re.IGNORECASE)
_BATCH_BYTES, _LOOKED_AT = 4 << 20, 1024
_AUDIO = (b"RIFF", b"fLaC", b"OggS", b"ID3")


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
                            return _columns_of(next(batches))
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
                cells = [_cells(column, _plain(batch.column(column.name))) for column in columns]
                yield from (parsed(columns, row, _cell) for row in zip(*cells, strict=True))


def _plain(array: Any) -> Any:
    """Return the array without its dictionary encoding or extension type, unless that is a tensor type."""
    arrow = _pyarrow()
    if isinstance(array, arrow.DictionaryArray):
        return array.dictionary_decode()
    is_wrapped = isinstance(array, arrow.ExtensionArray) and not isinstance(array.type, arrow.FixedShapeTensorType)
    return array.storage if is_wrapped else array


def _is_a_list(kind: Any) -> bool:
    types = _pyarrow().types
    return types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)


def _files(array: Any) -> Any:
    """Return the bytes from Hugging Face's struct of bytes and a path, or any other array unchanged."""
    is_a_struct = _pyarrow().types.is_struct(array.type) and (place := array.type.get_field_index("bytes")) >= 0
    return array.flatten()[place] if is_a_struct else array


def _columns_of(batch: Any) -> list[Column]:
    features: dict[str, Any] = {}
    with suppress(TypeError, ValueError, LookupError):
        features = json.loads(batch.schema.metadata[b"huggingface"])["info"]["features"]
    columns = []
    for name, array in zip(batch.schema.names, batch.columns, strict=True):
        feature = features[name] if isinstance(features.get(name), dict) else {}
        kind = _kind(name, _files(_plain(array)), feature.get("_type"))
        columns.append(Column(name, kind, classes=tuple(map(str, feature.get("names") or ()))))
    return [column for column in columns if not column.name.startswith("__index_level_")]


def _kind(name: str, array: Any, feature: str | None) -> Kind:
    arrow, kind = _pyarrow(), array.type
    some = array.drop_null()[:8].to_pylist() if not arrow.types.is_nested(kind) else []
    if arrow.types.is_binary(kind) or arrow.types.is_large_binary(kind):
        if feature == "Image" or name.lower() in ("jpg", "png", "webp", "image") or any(map(_is_an_image, some)):
            return "image"
        return "audio" if feature == "Audio" or any(each.startswith(_AUDIO) for each in some) else "bytes"
    if arrow.types.is_string(kind) or arrow.types.is_large_string(kind):
        return "url" if some and all(each.startswith(("http://", "https://")) for each in some) else "text"
    if arrow.types.is_integer(kind):
        return "integer"
    while _is_a_list(kind) or isinstance(kind, arrow.FixedShapeTensorType):
        kind = kind.value_type
    if arrow.types.is_integer(kind) or arrow.types.is_floating(kind) or arrow.types.is_boolean(kind):
        return "number" if kind == array.type else "array"
    return "json"


def _is_an_image(content: bytes) -> bool:
    with suppress(Exception), Image.open(io.BytesIO(content)):
        return True
    return False


def _cells(column: Column, array: Any) -> Any:
    if column.kind == "array":
        return [scalar if scalar.is_valid else None for scalar in array]
    return _files(array).to_pylist() if column.kind != "json" else array.to_pylist()


_TYPES: dict[str, Any] = {"integer": int, "number": int | float} | dict.fromkeys(("text", "url", "class"), str)


def _cell(column: Column, cell: Any) -> Any:
    if column.kind == "array":
        return _array(cell)
    if column.kind == "json":
        return json.loads(json.dumps(cell, default=str))
    if not isinstance(cell, _TYPES.get(column.kind, bytes)):
        raise ValueError(f"it is {type(cell).__name__}, unlike that of the first rows")
    return whole(cell) if column.kind == "integer" else cell


def _array(scalar: Any) -> np.ndarray:
    if isinstance(scalar.type, _pyarrow().FixedShapeTensorType):
        return numeric(scalar.to_numpy())
    values = scalar.values
    shape = [len(values)]
    while _is_a_list(values.type) and not values.null_count:
        if len(lengths := set(values.value_lengths().to_pylist())) > 1:
            raise ValueError("its rows differ in length")
        shape.append(max(lengths, default=0))
        values = values.flatten()
    if values.null_count:
        raise ValueError("it holds a null")
    return numeric(values.to_numpy(zero_copy_only=False)).reshape(shape)


def _is_a_table(name: str) -> bool:
    return has_ending(name, _PARQUET + _ARROW)


def _of_the_split(files: list[DataFile], split: str | None, path: Place) -> list[DataFile]:
    """Return the files of one split, since a folder from the Hugging Face Hub has all its splits side by side."""
    names = [(found := _SPLIT.match(file.place.name)) and found[0].lower() for file in files]
    if split is None and (len(set(names)) == 1 or _is_a_table(path.name)):
        return files
    if (split := (split or "train").lower()) not in names:
        raise unknown(f"split of {path}:", split, sorted(filter(None, set(names))))
    return [file for file, name in zip(files, names, strict=True) if name == split]


class ArrowFiles(DataFormat):
    file, has_columns, has_splits = "Parquet or Arrow", True, True

    def takes_path(self, path: Place) -> bool:
        return holds_only(path, _is_a_table) or _SAVED_SPLITS in contents(path)[0]

    def open(self, path: Place, wanted: Wanted, cache: Cache) -> Source:
        from speedtune.sources.tables.source import open_table  # This imports torch.

        (names, folders), split = contents(path), wanted.split
        if _SAVED_SPLITS in names:
            if (split := split or "train") not in folders:
                raise unknown(f"split of {path}:", split, folders)
            path, split = path / split, None
            names = contents(path)[0]
        files = files_at(path, _is_a_table, "file")
        files = _saved(path, files) if _SAVED in names and split is None else _of_the_split(files, split, path)
        return open_table(ArrowTable(path, files), wanted, cache)


def _saved(path: Place, files: list[DataFile]) -> list[DataFile]:
    """Return the files that a saved dataset lists, since its folder also holds what `map` has cached."""
    state, by_name = parse_json((path / _SAVED).read_bytes(), path / _SAVED), {file.place.name: file for file in files}
    try:
        return [by_name[each["filename"]] for each in state["_data_files"]]
    except (KeyError, TypeError) as error:
        raise InputError(f"The saved dataset {path} lacks {error}.") from None
