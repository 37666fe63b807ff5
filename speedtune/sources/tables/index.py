"""Read a table once, so that an epoch has a known length, bad rows are known, and any library can convert it."""

import json
import unicodedata
import weakref
from array import array
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import astuple, dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from speedtune.cache.description import Writer
from speedtune.cache.store import Cache
from speedtune.errors import InputError
from speedtune.identity.keys import key_of
from speedtune.samples.records import FORMAT_VERSION, pack
from speedtune.sources.inspection import LISTED
from speedtune.sources.tables.cells import Form, form_of, in_a_sample
from speedtune.sources.tables.columns import Choice
from speedtune.sources.tables.fields import TableFields, record_of
from speedtune.sources.tables.table import Member, Table, TableChunk, damage, parsed
from speedtune.system import deadline
from speedtune.system.children import in_order
from speedtune.system.progress import progress

BAD = -1
"""This value replaces the size of a bad row."""

VERSION = 2
"""Raise this when a cell is read differently, so that no earlier index or copy is served."""
_INDEX, _FIELDS = "index.npz", "fields.bin"
_WORTH_PROCESSES = 50_000_000
_MOST_CLASSES = 1_000_000


@dataclass
class Index:
    chunks: np.ndarray
    """Each row holds a chunk's file, its number in that file, and its row count."""
    per_row: dict[str, np.ndarray]
    """The keys are 'sizes' and 'labels', and for members of shards also 'offsets' and 'places'."""
    problems: list[str]
    """The messages describe the first bad rows."""
    classes: list[str]
    forms: list[Form | None]
    """Each column has the form that all its arrays share, or None."""
    fields: TableFields | None = None


@dataclass
class _Scanned:
    """The scan of some rows, in flat arrays, since ten million Python objects would take gigabytes."""

    forms: list[set[Form | None]]
    sizes: "array[int]" = field(default_factory=partial(array, "i"))
    labels: "array[int]" = field(default_factory=partial(array, "q"))
    offsets: "array[int]" = field(default_factory=partial(array, "q"))
    places: "array[int]" = field(default_factory=partial(array, "i"))
    records: bytearray = field(default_factory=bytearray)
    problems: list[tuple[int, str]] = field(default_factory=list)
    classes: dict[str, int] = field(default_factory=dict)

    def add_bad(self, why: str, count: int = 1) -> None:
        self.problems += [(len(self.sizes), why)] * (len(self.problems) < LISTED)
        self.sizes.extend([BAD] * count)


def index_of(table: Table, choice: Choice, cache: Cache) -> Index:
    files = [[str(file), file.size, file.version] for file in table.files]
    key = key_of([VERSION, FORMAT_VERSION, files, [astuple(column) for column in choice.columns]])[:24]
    if choice.image is None or choice.is_labelled or not choice.others:
        with cache.alone(name := f"table-{key}.npz"):
            if (saved := cache.notes.recall(name)) is None:
                cache.notes.keep(name, **(saved := _scan(table, choice, None)))
        return _index(saved)

    def write(folder: Path, send: object) -> None:
        with (folder / _FIELDS).open("wb") as file:
            np.savez(folder / _INDEX, **_scan(table, choice, file))

    def payload(file: Path) -> range:
        return range(file.stat().st_size if file.name == _FIELDS else 0)

    about = f"{table.origin}: {', '.join(column.name for column in choice.others)}"
    held = cache.hold(f"fields-{key}", Writer(write, about, 0, payload=payload))
    with np.load(held.path / _INDEX) as arrays:
        index = _index(dict(arrays))
    index.fields = TableFields(choice, index.forms, held.path / _FIELDS)
    weakref.finalize(index.fields, held.release)
    return index


def _index(saved: dict[str, Any]) -> Index:
    problems, classes, forms = json.loads(str(saved.pop("about")))
    forms = [form and (form[0], tuple(form[1])) for form in forms]
    return Index(saved.pop("chunks"), saved, problems, classes, forms)


def _chunks(table: Table, choice: Choice) -> Iterator[TableChunk]:
    for file in range(len(table.files)):
        deadline.check("indexing the data")
        try:
            yield from table.chunks(file, choice.columns)
        except Exception as error:
            damage(error)
            yield TableChunk(file, 0, -1)  # Reading it fails in the same way, and is reported then.


def _scan(table: Table, choice: Choice, fields: IO[bytes] | None) -> dict[str, Any]:
    chunks, whole = list(_chunks(table, choice)), _Scanned([set() for _ in choice.columns])
    counts, problems, in_file = list[int](), list[str](), dict[int, int]()
    is_much = sum(file.size for file in table.files) > _WORTH_PROCESSES
    with (
        progress("Indexing", len(chunks)) as advance,
        closing(in_order(partial(_scan_chunk, table, choice), chunks, worth_it=is_much)) as parts,
    ):
        for chunk, part in zip(chunks, parts, strict=True):
            first = in_file.get(chunk.file, 0)
            problems += [f"{table.where(chunk.file, first + row)}: {why}" for row, why in part.problems]
            del problems[LISTED:]
            _append(whole, part, fields)
            if len(whole.classes) > _MOST_CLASSES:
                raise InputError(f"{table.origin} has over {_MOST_CLASSES:,} classes, the limit.")
            counts.append(len(part.sizes))
            in_file[chunk.file] = first + counts[-1]
            advance(len(counts))
    table.forget()
    per_row = {name: np.asarray(getattr(whole, name)) for name in ("sizes", "labels", "offsets", "places")}
    if classes := sorted(whole.classes):
        if len({unicodedata.normalize("NFC", name) for name in classes}) < len(classes):
            name = choice.columns[1].name
            raise InputError(f"In {table.origin}, some classes in {name} differ only in their Unicode form.")
        per_row["labels"] = np.argsort([whole.classes[name] for name in classes])[per_row["labels"]]
    forms = [next(iter(each)) if len(each) == 1 else None for each in whole.forms]
    return {name: values for name, values in per_row.items() if len(values) or name in ("sizes", "labels")} | {
        "chunks": np.array([(*chunk[:2], count) for chunk, count in zip(chunks, counts, strict=True)]).reshape(-1, 3),
        "about": json.dumps([problems, classes, forms]),
    }


def _append(whole: _Scanned, part: _Scanned, fields: IO[bytes] | None) -> None:
    """Append a chunk's scan to the whole table's. Only `sizes` has entries for bad rows."""
    labels = np.asarray(part.labels)
    if fields:
        labels += fields.tell()
        fields.write(part.records)
    elif part.classes:
        labels = np.array([whole.classes.setdefault(name, len(whole.classes)) for name in part.classes])[labels]
    whole.labels.frombytes(labels.tobytes())
    for name in ("sizes", "offsets", "places"):
        getattr(whole, name).extend(getattr(part, name))
    for known, forms in zip(whole.forms, part.forms, strict=True):
        known |= forms if len(known) < 2 else set()


def _scan_chunk(table: Table, choice: Choice, chunk: TableChunk) -> _Scanned:
    scanned, scanner = _Scanned([set() for _ in choice.columns]), _RowScanner(choice)
    try:
        with closing(table.rows(chunk, choice.columns, skim=True)) as rows:
            for row in rows:
                if why := row if isinstance(row, str) else scanner.add(scanned, row):
                    scanned.add_bad(why)
    except Exception as error:
        count, scanned = max(1, chunk.length, len(scanned.sizes)), _Scanned([set() for _ in choice.columns])
        scanned.add_bad(
            f"{f'the {count:,} rows from here on' if count > 1 else 'it'} cannot be read ({damage(error)})", count
        )
    return scanned


class _RowScanner:
    """A scanner that records each row's size, label and array forms for the index."""

    def __init__(self, choice: Choice) -> None:
        self._image, self._is_labelled, self._others = choice.image, choice.is_labelled, choice.others
        self._shaped = [
            (place - (self._image is not None and place > self._image), place, column.kind)
            for place, column in enumerate(choice.columns)
            if column.kind in ("image", "pixels", "audio", "array") and place != self._image
        ]

    def add(self, scanned: _Scanned, row: list[Any]) -> str | None:
        """Add a row to `scanned`, or return what is wrong with it."""
        image = None if self._image is None else row.pop(self._image)
        values: Sequence[Any] = row
        if self._shaped:
            if isinstance(
                values := parsed(self._others, row, lambda column, cell: in_a_sample(column.kind, cell)), str
            ):
                return values
            for among_others, place, kind in self._shaped:
                if len(scanned.forms[place]) < 2:
                    scanned.forms[place].add(form_of(kind, values[among_others]))
        label = 0
        if self._is_labelled:
            label = scanned.classes.setdefault(row[0], len(scanned.classes)) if type(row[0]) is str else row[0]
        elif image is not None and row:
            label = len(scanned.records)
            scanned.records += record_of(self._others, row)
        scanned.labels.append(label)
        if type(image) is Member:
            scanned.offsets.append(image.offset)
            scanned.places.append(image.place)
            scanned.sizes.append(image.size)
        elif isinstance(image, np.ndarray):
            scanned.forms[self._image or 0].add(form_of("pixels", image))
            scanned.sizes.append(image.nbytes)
        else:
            scanned.sizes.append(len(pack(tuple(values)) if image is None else image))
        return None
