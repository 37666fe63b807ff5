"""The fields that go with a table's images, such as captions. They lie in one file, where a label is an offset."""

import io
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from xxhash import xxh3_64_intdigest

from speedtune.errors import SpeedtuneError
from speedtune.samples.schema import Columns, Field, Schema
from speedtune.samples.tree import Tree
from speedtune.sources.tables.cells import Form, field_for, from_bytes, in_a_sample, to_bytes
from speedtune.sources.tables.columns import Choice, Column

_HEAD = struct.Struct("<IQ")
"""The header holds the length and checksum of what follows: each cell's length, and then the cells."""


def schema_for(choice: Choice, forms: Sequence[Form | None]) -> Schema:
    fields = tuple(
        Field((place,), "image") if place == choice.image else field_for(place, column, forms[place])
        for place, column in enumerate(choice.columns)
    )
    return Schema(Tree("tuple", tuple(range(len(fields))), (None,) * len(fields)), fields)


def record_of(columns: Sequence[Column], cells: Sequence[Any]) -> bytes:
    parts = [to_bytes(column.kind, cell) for column, cell in zip(columns, cells, strict=True)]
    content = b"".join([struct.pack(f"<{len(parts)}I", *map(len, parts)), *parts])
    return _HEAD.pack(len(content), xxh3_64_intdigest(content)) + content


class TableFields:
    def __init__(self, choice: Choice, forms: Sequence[Form | None], records: Path | bytes) -> None:
        self.schema, self._columns, self._records = schema_for(choice, forms), choice.others, records

    def columns(self, offsets: np.ndarray) -> Columns:
        with io.BytesIO(self._records) if isinstance(self._records, bytes) else self._records.open("rb") as file:
            rows = [self._row(file, offset) for offset in offsets.tolist()]
        others = [field for field in self.schema.fields if field is not self.schema.image]
        return dict(zip(others, map(list, zip(*rows, strict=True)), strict=True))

    def _row(self, file: IO[bytes], offset: int) -> list[Any]:
        file.seek(offset)
        length, checksum = _HEAD.unpack(file.read(_HEAD.size).ljust(_HEAD.size, b"\0"))
        if xxh3_64_intdigest(content := file.read(length)) != checksum:
            assert isinstance(self._records, Path)
            self._records.unlink(missing_ok=True)
            raise SpeedtuneError(f"{self._records} is damaged. Build the loader again, which writes it anew.")
        row, end = [], 4 * len(self._columns)
        for column, size in zip(self._columns, struct.unpack_from(f"<{len(self._columns)}I", content), strict=True):
            row.append(in_a_sample(column.kind, from_bytes(column.kind, content[end : (end := end + size)])))
        return row
