"""A table as a source: of image files, of pixels, or of samples with no image."""

import copy
import hashlib
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from xxhash import xxh3_128

from speedtune.cache.kept import KeptDownloads
from speedtune.cache.store import Cache
from speedtune.errors import InputError
from speedtune.samples.records import pack
from speedtune.sources.arrays import as_form
from speedtune.sources.base import SORTED, Chunks, ImageSource, ReadableSource, Survey
from speedtune.sources.encoded import EncodedSource
from speedtune.sources.files import stamp_of
from speedtune.sources.format import Wanted
from speedtune.sources.record_source import RecordSource
from speedtune.sources.tables.cells import in_a_sample
from speedtune.sources.tables.chunks import HELD_BYTES, ChunkReader
from speedtune.sources.tables.columns import Choice, choose
from speedtune.sources.tables.fields import schema_for
from speedtune.sources.tables.index import BAD, VERSION, Index, index_of
from speedtune.sources.tables.problems import note_on_bad_rows
from speedtune.sources.tables.table import Table, TableChunk, damage
from speedtune.system import deadline
from speedtune.system.s3 import S3Path, concurrently

_ROW_OVERHEAD = 300
"""Python takes this many extra bytes for each buffered row."""
_MIXING_CHUNKS = 16
"""With fewer chunks than this in the shuffle buffer, data sorted by class gives batches of few classes."""
_READ_AT_ONCE = 64


class TableSource(ReadableSource):
    """A source that reads the good rows of an indexed table in place."""

    def __init__(self, table: Table, choice: Choice, index: Index) -> None:
        self.table, self.choice, self._chunks = table, choice, index.chunks
        self._starts = np.concatenate([[0], np.cumsum(index.chunks[:, 2])])
        sizes = index.per_row["sizes"]
        self._per_row = index.per_row | {"rows": np.flatnonzero(sizes != BAD), "sizes": sizes[sizes != BAD]}
        self.labels = self._per_row.pop("labels")
        self.format = table.format if choice.image is not None else None
        self._reader: ChunkReader | None = None
        if choice.is_labelled:
            self.classes = index.classes or choice.columns[1].classes
            self.classes_from_folders = bool(index.classes)
        else:
            self.schema = schema_for(choice, index.forms)
        self._is_sorted = choice.is_labelled and _is_sorted(self.labels)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_reader": None}

    def forget(self) -> None:
        self._reader = None
        self.table.forget()

    def keeping(self, downloads: KeptDownloads) -> Self:
        table = copy.copy(self.table)
        table.files = [replace(file, place=downloads.path(file.place)) for file in table.files]
        return self.updated(table=table, _reader=None)

    @property
    def file_sizes(self) -> np.ndarray:
        return self._per_row["sizes"]

    def _places(self, indices: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return these samples' chunks, and their rows within those chunks."""
        chunks = np.searchsorted(self._starts, rows := self._per_row["rows"][indices], "right") - 1
        return chunks, rows - self._starts[chunks]

    def by_chunk(self) -> list[np.ndarray]:
        """Return the indices of each chunk's samples, in their stored order."""
        order = np.argsort(rows := self._per_row["rows"], kind="stable")
        return np.split(order, np.searchsorted(rows[order], self._starts[1:-1]))

    @property
    def _buffer(self) -> int:
        return max(1, int(HELD_BYTES / 2 / (self.file_sizes.mean() + _ROW_OVERHEAD)))

    @property
    def _is_read_at_random(self) -> bool:
        has_offsets = self.table.has_offsets and self.choice.image is not None
        return has_offsets or (self._is_sorted and len(self) <= 2 * self._buffer)

    def chunks(self) -> Chunks | None:
        return None if self._is_read_at_random else Chunks(self.by_chunk(), self._buffer)

    @property
    def mixes_poorly(self) -> bool:
        """The data mixes poorly if some library would read it in place with few classes in a batch."""
        is_narrow = self._buffer < _MIXING_CHUNKS * self._chunks[:, 2].mean() and not self._is_read_at_random
        return self._is_sorted and (self.format == "webdataset" or is_narrow)

    def path(self, index: int) -> str:
        file = self._chunks[self._places(index)[0], 0]
        first = self._starts[np.searchsorted(self._chunks[:, 0], file)]
        return self.table.where(int(file), int(self._per_row["rows"][index] - first))

    def local_files(self) -> list[str]:
        files = np.unique(self._chunks[self._places(slice(None))[0], 0]).tolist()
        places = [self.table.files[number].place for number in files]
        found = (each for place in places if isinstance(place, Path) for each in [place, *place.rglob("*")])
        return [str(path) for path in found if path.is_file()]

    def _items(self, indices: np.ndarray) -> list[Any]:
        if (reader := self._reader) is None or reader.is_inherited:
            read = partial(_read_chunk, self.table, self.choice, self._chunks)
            reader = self._reader = ChunkReader(read, self._chunks[:, 2].tolist())
        items = reader.rows(list(zip(*(each.tolist() for each in self._places(indices)), strict=True)))
        for index, item in zip(indices.tolist(), items, strict=True):
            if isinstance(item, str):
                raise InputError(f"{self.path(index)} has changed since it was indexed: {item}.")
        return items

    def some(self, count: int) -> np.ndarray:
        """Return indices from the starts of a few chunks, since any other subset has gaps to read past."""
        chunks, chosen, total = self.by_chunk(), [], 0
        for number in np.random.default_rng(0).permutation(len(chunks)).tolist():
            chosen.append(chunks[number][: -(-count // 4)])
            if (total := total + len(chosen[-1])) >= count:
                return np.sort(np.concatenate(chosen)[:count])
        return np.arange(count)

    def stamps(self) -> np.ndarray:
        folder = self.table.files[0].place.parent  # Files elsewhere may have the same names.
        names = (file.place.name if str(file.place.parent) == str(folder) else str(file) for file in self.table.files)
        each = np.array(
            [stamp_of(name, file.size, file.version) for name, file in zip(names, self.table.files, strict=True)]
        )
        files = self._chunks[self._places(slice(None))[0], 0]
        if "offsets" in self._per_row:
            return (each[files] + self._per_row["offsets"]).astype(np.uint64)
        read = self.choice.columns if self.choice.image is None else [self.choice.columns[self.choice.image]]
        firsts = self._starts[np.searchsorted(self._chunks[:, 0], np.arange(len(each)))]
        each = each + stamp_of(VERSION, *(column.name for column in read)) - firsts
        return (each[files] + self._per_row["rows"]).astype(np.uint64)

    def identity(self) -> dict[str, Any]:
        return {
            "kind": self.table.kind,
            "count": len(self),
            "classes": len(np.unique(self.labels)) if self.choice.is_labelled else 0,
            "bytes": int(self.file_sizes.sum()),
            "largest": int(self.file_sizes.max()),
            "shards": len(self.table.files),
        } | ({} if self.choice.is_labelled else {"fields": [column.name for column in self.choice.columns]})

    @property
    def is_large(self) -> bool:
        return len(self) > 75_000 or self.file_sizes.sum() > 2_000_000_000

    def digest(self) -> str:
        return hashlib.sha256(self.stamps().tobytes() + self.labels.tobytes()).hexdigest()

    def content_digest(self, cache: Cache) -> str:
        """Return a digest of the content. Local files are read once for it, and again if one may have changed."""
        if self.remote:
            return self.digest()
        if (known := cache.notes.recall(name := f"content-{self.digest()[:24]}.npz")) is None:
            content = xxh3_128(self.labels.tobytes())
            for indices in np.array_split(np.arange(len(self)), len(self) // _READ_AT_ONCE + 1):
                deadline.check("reading the data")
                content.update(b"".join(map(pack, self._items(indices))))
            self.forget()
            cache.notes.keep(name, **(known := {"digest": content.hexdigest()}))
        return str(known["digest"])

    def take(self, indices: np.ndarray) -> Self:
        per_row = {name: values[indices] for name, values in self._per_row.items()}
        return self.updated(_per_row=per_row, labels=self.labels[indices], _reader=None)


def _read_chunk(
    table: Table, choice: Choice, chunks: np.ndarray, number: int
) -> Generator[tuple[Any, int], None, None]:
    """Yield what a source needs of each row, which is its image or its record, with its size in bytes."""
    chunk, image, columns = TableChunk(*chunks[number].tolist()), choice.image, choice.columns
    # A shard's other keys say which of its images is meant.
    if image is not None and table.format is None:
        columns, image = (columns[image],), 0
    why = "it ends early"
    try:
        with closing(table.rows(chunk, columns)) as rows:
            for row in rows:
                item = row if isinstance(row, str) else _record(choice, row) if image is None else row[image]
                yield item, _ROW_OVERHEAD + (item.nbytes if isinstance(item, np.ndarray) else len(item))
    except Exception as error:
        why = damage(error)
    while True:
        yield why, _ROW_OVERHEAD


def _record(choice: Choice, row: Sequence[Any]) -> bytes | str:
    try:
        return pack(tuple(map(in_a_sample, (column.kind for column in choice.columns), row)))
    except Exception as error:
        return damage(error)


class TableFiles(TableSource, EncodedSource):
    @property
    def places(self) -> np.ndarray:
        """In shards, the array holds each sample's position among its shard's images."""
        return self._per_row["places"]

    def read(self, indices: np.ndarray) -> list[bytes]:
        if not self.table.has_offsets:
            return self._items(indices)

        def read(row: list[int]) -> bytes:
            return self.table.files[row[0]].read(row[1], row[2])

        files = self._chunks[self._places(indices)[0], 0]
        rows = np.column_stack([files, self._per_row["offsets"][indices], self.file_sizes[indices]]).tolist()
        return concurrently(read, rows) if self.remote else list(map(read, rows))


class TablePixels(TableSource, ImageSource):
    def __init__(self, table: Table, choice: Choice, index: Index) -> None:
        super().__init__(table, choice, index)
        form = index.forms[choice.image or 0]
        self._shape = _as_image(np.broadcast_to(0, form[1] if form else (1, 1))).shape
        self.channels = self._shape[2]

    def load(self, index: int) -> Any:
        return as_form(self.pixels(np.array([index]))[0], self.form)

    def pixels(self, indices: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(np.stack([_as_image(each) for each in self._items(indices)]))

    def survey(self, cache: Cache) -> Survey:
        return Survey(sizes=np.tile(self._shape[:2], (len(self), 1)), plain=np.zeros(len(self), bool))


class TableRecords(TableSource, RecordSource):
    why = "its samples have no image"

    def read(self, indices: np.ndarray) -> list[bytes]:
        return self._items(indices)


def _as_image(pixels: np.ndarray) -> np.ndarray:
    """Return the pixels as height x width x channels."""
    return np.atleast_3d(pixels) if pixels.ndim == 2 or pixels.shape[2] in (1, 3) else pixels.transpose(1, 2, 0)


def _is_sorted(labels: np.ndarray) -> bool:
    """Return whether neighbouring samples share a class far more often than they would by chance."""
    if len(labels) <= 10:
        return False
    shares = np.unique(labels, return_counts=True)[1] / len(labels)
    return bool(np.mean(labels[1:] != labels[:-1]) < (1 - (shares**2).sum()) / 2)


def open_table(table: Table, wanted: Wanted, cache: Cache) -> TableSource:
    try:
        available = table.columns()
        named = [table.column(available, name) for name in wanted.columns or ()]
        index = index_of(table, choice := choose(available, named, table.origin), cache)
    finally:
        table.forget()
    sizes = index.per_row["sizes"]
    skipped = note_on_bad_rows(table.origin, index.problems, int((sizes == BAD).sum()), len(sizes), wanted.skip_bad)
    source: TableSource
    if choice.image is None:
        source = TableRecords(table, choice, index)
    else:
        kind = TablePixels if choice.columns[choice.image].kind == "pixels" else TableFiles
        source = kind(table, choice, index).updated(other_fields=index.fields)
    source.notes = [*choice.notes, *skipped, *[SORTED] * source.mixes_poorly]
    if isinstance(first := table.files[0].place, S3Path):
        source.remote = table.origin
    else:
        source.location = first if first.is_dir() else first.parent
    return source
