"""A table of file names and labels beside a folder of images: CSV, TSV or JSON lines, read by pandas."""

import io
import json
import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import Any

from speedtune.cache.store import Cache
from speedtune.errors import InputError, one_line
from speedtune.sources.base import Source
from speedtune.sources.bucket import ObjectSource
from speedtune.sources.files import FileSource, NamedSource
from speedtune.sources.folder import is_image, is_junk
from speedtune.sources.format import DataFormat, Wanted
from speedtune.sources.inspection import LISTED
from speedtune.sources.tables.cells import whole
from speedtune.sources.tables.columns import LABELS, Choice, Column, Kind, choose, find_column
from speedtune.sources.tables.data_files import Place, contents, files_at, has_ending
from speedtune.sources.tables.fields import TableFields, record_of
from speedtune.sources.tables.problems import note_on_bad_rows
from speedtune.sources.tables.table import parsed
from speedtune.system.s3 import S3Path
from speedtune.system.units import counted, show_bytes

_JSON_LINES = (".jsonl", ".ndjson")
_ENDINGS = (".csv", ".tsv", *_JSON_LINES)
_MOST_BYTES = 2_000_000_000
_LOOKED_AT, _MOST_FOLDERS = 20, 50
_LIKE_A_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_HEADER_FIRST = "Its first line must be the columns' names, with no title above it"


def _read(path: Place) -> tuple[list[str], list[list[Any]]]:
    """Return the column names and the non-empty rows. An empty cell is None."""
    try:
        import pandas
    except ImportError:
        raise InputError("Reading a table of labels needs pandas. Run: pip install pandas") from None
    if len(files := files_at(path, lambda name: has_ending(name, _ENDINGS), "table")) > 1:
        raise InputError(f"{path} names {len(files)} tables. Give one.")
    if files[0].size > _MOST_BYTES:
        raise InputError(f"{path} has over {show_bytes(_MOST_BYTES)}, the limit. Write shards or Parquet instead.")
    is_json = has_ending(path.name, _JSON_LINES)
    try:
        with io.TextIOWrapper(files[0].open(), "utf-8-sig") as file:
            text = io.StringIO(file.read().lstrip("\n"))
            if is_json:
                frame = pandas.read_json(text, lines=True, dtype=False, convert_dates=False, precise_float=True)
            else:
                frame = pandas.read_csv(text, sep=None, engine="python", header=None, dtype=str, keep_default_na=False)
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from None
    except Exception as error:
        advice = "Each line must be one JSON object" if is_json else f"{_HEADER_FIRST}, and no row may have more cells"
        raise InputError(f"Cannot read {path} as a table ({one_line(error)}). {advice}.") from None
    cleaned = (list(map(_clean, row)) for row in frame.itertuples(index=False))
    rows = [row for row in cleaned if any(cell is not None for cell in row)]
    names = list(frame.columns) if is_json else rows.pop(0) if rows else []
    if not rows:
        raise InputError(f"There are no samples in {path}.")
    return ["" if name is None else str(name) for name in names], rows


def _clean(cell: Any) -> Any:
    if isinstance(cell, str):
        return cell.strip() or None
    if isinstance(cell, float):  # pandas turns a whole column into floats if it has a gap.
        return None if math.isnan(cell) else int(cell) if cell.is_integer() else cell
    return cell


class _Folder:
    """A folder that finds an image by its name in a table: with or without its extension, in any letter case."""

    def __init__(self, place: Place) -> None:
        self.place, self._listed = place, dict[str, dict[str, list[str]]]()

    def matches(self, cell: Any) -> list[str]:
        parent, slash, name = str(cell).replace("\\", "/").removeprefix("./").rpartition("/")
        if parent not in self._listed:
            listed = self._listed.setdefault(parent, {})
            for file in filter(is_image, contents(self.place / parent if parent else self.place)[0]):
                for form in {file, file.casefold(), file.rpartition(".")[0].casefold()}:
                    listed.setdefault(form, []).append(file)
        found = self._listed[parent].get(name) or self._listed[parent].get(name.casefold(), [])
        return [parent + slash + file for file in ([name] if name in found else found)]


def _folders(path: Place, given: Place | None) -> list[_Folder]:
    root = given or path.parent
    below = [name for name in contents(root)[1] if not is_junk(name)][:_MOST_FOLDERS]
    return [_Folder(place) for place in (root, *(root / name for name in below))]


def _folder_for(cells: Sequence[Any], folders: Sequence[_Folder], path: Place, is_given: bool) -> _Folder | None:
    """Return the folder that has most of these images, or None if the cells do not name images."""
    counts = {folder: sum(bool(folder.matches(cell)) for cell in cells) for folder in folders}
    most = max(counts.values())
    found = [
        folder
        for folder, count in counts.items()
        if count == most and (2 * most > len(cells) or (most and any(is_image(str(cell)) for cell in cells)))
    ]
    if len(found) > 1:
        word = re.split(r"[\W_]", path.name.lower())[0]
        named = [folder for folder in found if folder.place.name.lower().startswith(word)]
        found = [folders[0]] if is_given and folders[0] in found else named or found
    if len(found) > 1:
        listed = " and ".join(str(folder.place) for folder in found)
        raise InputError(f"Images of these names are in {listed}. Choose one folder with --images (data_dir=).")
    return found[0] if found else None


def _kind(cells: Sequence[Any]) -> Kind:
    if any(isinstance(cell, list | dict) for cell in cells):
        return "json"
    numbers = [str(cell) for cell in cells if _LIKE_A_NUMBER.fullmatch(str(cell))]
    if 2 * len(numbers) > len(cells):
        return (
            "integer"
            if all("," not in each and Decimal(each) == Decimal(each).to_integral() for each in numbers)
            else "number"
        )
    return "url" if cells and all(str(cell).startswith(("http://", "https://")) for cell in cells) else "text"


class _LabelRows:
    """The rows and typed columns of a label table, with the folder of each column that names images."""

    def __init__(self, path: Place, images: Place | None) -> None:
        self.path, (names, self._rows) = path, _read(path)
        folders, self.folders, self.columns = _folders(path, images), dict[str, _Folder](), list[Column]()
        for place, name in enumerate(names):
            cells = [row[place] for row in self._rows if row[place] is not None]
            if place and cells and not name:
                raise InputError(f"Column {place + 1} of {path} has no name. {_HEADER_FIRST}.")
            if name.lower() in LABELS and not cells:
                raise InputError(f"The column {name} of {path} is empty. For images with no labels, remove it.")
            if not (name and cells):  # One example is the index that pandas writes.
                continue
            kind, some = _kind(cells), cells[:: len(cells) // _LOOKED_AT + 1]
            may_be_files = kind in ("text", "integer") and 2 * len(set(cells)) > len(cells)
            if may_be_files and (folder := _folder_for(some, folders, path, images is not None)):
                if folder.matches(name):
                    raise InputError(f"{path} has no header: it begins with the image {name}. {_HEADER_FIRST}.")
                self.folders[str(place)], kind = folder, "image"
            self.columns.append(Column(name, kind, (str(place),)))
        if not self.folders and all(column.kind != "url" for column in self.columns):
            raise InputError(
                f"No column of {path} names images in {folders[0].place} or a folder in it. Its columns are "
                f"{', '.join(map(repr, names))}. {_HEADER_FIRST}. Name the images' folder with --images (data_dir=)."
            )

    def choice(self, names: Sequence[str] | None) -> Choice:
        # Numbers may well be both a label and some image's name.
        named = [
            each for each in self.columns if each.kind == "image" and not _LIKE_A_NUMBER.fullmatch(self._first(each))
        ]
        first = find_column(self.columns, names[0], self.path) if names else None
        keep = (
            [first]
            if first and first.kind == "image"
            else named or [each for each in self.columns if each.kind == "image"][:1]
        )
        columns = [replace(each, kind=self._own_kind(each)) if each not in keep else each for each in self.columns]
        wanted = [find_column(columns, name, self.path) for name in names or ()]
        if (choice := choose(columns, wanted, self.path, text_is_a_class=True)).image is None:
            raise InputError(f"columns must include the one of {self.path} that names the images.")
        if sum(column.is_an_image for column in choice.columns) > 1:
            raise InputError(f"Only one column of {self.path} can name images. Put that one first in columns.")
        return choice

    def _first(self, column: Column) -> str:
        return str(next(row[int(column.keys[0])] for row in self._rows if row[int(column.keys[0])] is not None))

    def _own_kind(self, column: Column) -> Kind:
        place = int(column.keys[0])
        return (
            _kind([row[place] for row in self._rows if row[place] is not None]) if column.is_an_image else column.kind
        )

    def rows(self, choice: Choice) -> Iterator[list[Any] | str]:
        places = [int(column.keys[0]) for column in choice.columns]
        return (parsed(choice.columns, (row[place] for place in places), self._cell) for row in self._rows)

    def _cell(self, column: Column, cell: Any) -> Any:
        if column.kind == "image":
            if len(found := (folder := self.folders[column.keys[0]]).matches(cell)) != 1:
                raise ValueError(f"it could be {' or '.join(found)}" if found else f"{cell} is not in {folder.place}")
            return found[0]
        if column.kind in ("integer", "number"):
            if not _LIKE_A_NUMBER.fullmatch(text := str(cell)) or "," in text:
                raise ValueError(f"{cell!r} is not a number{', or has a decimal comma' * (',' in text)}")
            return int(whole(Decimal(text))) if column.kind == "integer" else float(text)
        return json.loads(json.dumps(cell)) if column.kind == "json" else str(cell)


def _class_names(names: Sequence[str], column: Column, path: Place) -> list[str]:
    classes, seen = sorted(set(names)), dict[str, str]()
    for name in classes if not column.is_typed else ():
        if (twin := seen.setdefault(name.casefold(), name)) != name:
            raise InputError(
                f"In {path}, the classes {twin!r} and {name!r} differ only in letter case. Spell them alike, or if "
                f"they are two classes, ask for the column {column.name}:class."
            )
    return classes


def _source(folder: Place, samples: Sequence[tuple[str, int]]) -> NamedSource:
    if isinstance(folder, Path):
        return FileSource(folder, samples, scale_16_bit=True)
    source = ObjectSource.of(folder, samples)
    source.remote = str(folder)
    return source


class LabelTable(DataFormat):
    file, has_columns, has_images_apart = "a table of labels", True, True

    def takes_path(self, path: Place) -> bool:
        return has_ending(path.name, _ENDINGS) and (isinstance(path, S3Path) or not os.path.isdir(path))

    def open(self, path: Place, wanted: Wanted, cache: Cache) -> Source:
        table = _LabelRows(path, wanted.data_dir)
        choice = table.choice(wanted.columns)
        assert choice.image is not None
        everything = list(table.rows(choice))
        bad = [f"{path}, row {number}: {row}" for number, row in enumerate(everything, 1) if isinstance(row, str)]
        notes = choice.notes + note_on_bad_rows(path, bad[:LISTED], len(bad), len(everything), wanted.skip_bad)
        rows = [row for row in everything if not isinstance(row, str)]
        files, changes = [row.pop(choice.image) for row in rows], dict[str, Any]()
        if not choice.is_labelled:
            records, labels = bytearray(), []
            for row in rows:
                labels.append(len(records))
                records += record_of(choice.others, row)
            fields = TableFields(choice, [None] * len(choice.columns), bytes(records))
            changes = {"other_fields": fields, "schema": fields.schema}
        elif (column := choice.columns[1]).kind == "class":
            classes = _class_names([row[0] for row in rows], column, path)
            numbers = {name: label for label, name in enumerate(classes)}
            labels, changes = [numbers[row[0]] for row in rows], {"classes": classes, "classes_from_folders": True}
            notes.append(f"{column.name} names {counted(len(classes), 'class')}, numbered in sorted order.")
        else:
            labels = [row[0] for row in rows]
        folder = table.folders[choice.columns[choice.image].keys[0]].place
        return _source(folder, list(zip(files, labels, strict=True))).updated(notes=notes, **changes)
