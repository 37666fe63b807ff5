"""A table of file names and labels beside a folder of images, or as the metadata file of such a folder."""

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import Any

from speedtune.cache.store import Cache
from speedtune.errors import InputError
from speedtune.sources.base import Source
from speedtune.sources.bucket import ObjectSource
from speedtune.sources.data_files import Place, contents, has_ending
from speedtune.sources.files import FileSource, NamedSource
from speedtune.sources.folder import is_any_image
from speedtune.sources.format import DataFormat, Wanted
from speedtune.sources.image_names import ImageFinder, folded
from speedtune.sources.inspection import LISTED
from speedtune.sources.splits import chosen_split, split_of
from speedtune.sources.tables.cells import whole
from speedtune.sources.tables.columns import CAPTIONS, LABELS, Choice, Column, Kind, choose, find_column, text_kind
from speedtune.sources.tables.fields import TableFields, record_of
from speedtune.sources.tables.label_file import ENDINGS, HEADER_FIRST, read_cells, states_types
from speedtune.sources.tables.problems import note_on_bad_rows
from speedtune.sources.tables.table import parsed
from speedtune.system.s3 import S3Path
from speedtune.system.units import counted

_METADATA = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
_LOOKED_AT = 20
_LIKE_A_NUMBER = re.compile(r"[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]{1,3})?")
_IN_THOUSANDS = re.compile(r"[-+]?[0-9]{1,3}([,. \u00a0\u202f'][0-9]{3})+([.,][0-9]+)?")
_TRUTHS = {"true": True, "false": False}


def _is_plain(cell: str) -> bool:
    return "," not in cell and bool(_LIKE_A_NUMBER.fullmatch(cell))


def _are_truths(cells: Sequence[str]) -> bool:
    return all(cell.lower() in _TRUTHS for cell in cells)


def _stated_kind(cells: Sequence[Any]) -> Kind:
    if (types := set(map(type, cells))) == {str}:
        return text_kind(cells)
    return "integer" if types == {int} else "number" if types <= {int, float} or types == {bool} else "json"


def _guessed_kind(name: str, cells: Sequence[str]) -> Kind:
    numbers = [cell for cell in cells if _LIKE_A_NUMBER.fullmatch(cell) or _IN_THOUSANDS.fullmatch(cell)]
    if name.lower() not in LABELS and _are_truths(cells):
        return "number"
    if name.lower() in CAPTIONS or 2 * len(numbers) <= len(cells):
        return text_kind(cells)
    return (
        "integer"
        if all(_is_plain(each) and Decimal(each) == Decimal(each).to_integral() for each in numbers)
        else "number"
    )


class _LabelRows:
    """The rows and typed columns of a label table, and which of those name images."""

    def __init__(self, path: Place, images: Place | None) -> None:
        self.path, (names, self._rows), self._is_typed = path, read_cells(path), states_types(path)
        self.finder, self.columns = ImageFinder(images or path.parent, path, is_given=bool(images)), list[Column]()
        self._cells = [[row[place] for row in self._rows if row[place] is not None] for place in range(len(names))]
        for place, (name, cells) in enumerate(zip(names, self._cells, strict=True)):
            if place and cells and not name:
                raise InputError(f"Column {place + 1} of {path} has no name. {HEADER_FIRST}.")
            if name.lower() in LABELS and not cells:
                raise InputError(f"The column {name} of {path} is empty. For images with no labels, remove it.")
            if name and cells:  # The index that pandas writes has no name.
                kind = _stated_kind(cells) if self._is_typed else _guessed_kind(name, cells)
                is_digits = kind == "text" and name.lower() not in LABELS and _guessed_kind("", cells) != "text"
                self.columns.append(Column(name, kind, (str(place),), is_typed=is_digits, has_text=not self._is_typed))
        while not (found := self._naming_images()) and self.finder.look_deeper():
            pass
        if not found and all(column.kind != "url" for column in self.columns):
            raise InputError(
                f"No column of {path} names images in {self.finder.root} or a folder in it. Its columns are "
                f"{', '.join(map(repr, names))}. {HEADER_FIRST}. Name the images' folder with --images (data_dir=)."
            )
        if headless := [column.name for column in found if self.finder.matches(column.name)]:
            raise InputError(f"{path} has no header: it begins with the image {headless[0]}. {HEADER_FIRST}.")
        self._images = found

    def _texts(self, column: Column) -> list[str]:
        return list(map(str, self._cells[int(column.keys[0])]))

    def _naming_images(self) -> list[Column]:
        """Return the columns that name images. Cells that repeat may be classes that some image is named after."""
        sure, repeating = list[Column](), list[tuple[int, Column]]()
        for column in (each for each in self.columns if each.kind in ("text", "integer")):
            distinct = list(dict.fromkeys(cells := self._texts(column)))
            if self.finder.names_images(some := distinct[:: len(distinct) // _LOOKED_AT + 1]):
                if 2 * len(distinct) > len(cells) or any(map(is_any_image, map(os.path.basename, some))):
                    sure.append(column)
                elif column.name.lower() not in LABELS:
                    repeating.append((len(distinct), column))
        return sure or [column for _, column in sorted(repeating, key=lambda pair: -pair[0])[:1]]

    def choice(self, names: Sequence[str] | None, *, text_is_a_class: bool) -> Choice:
        # Numbers may well be both a label and some image's name.
        named = [each for each in self._images if not _LIKE_A_NUMBER.fullmatch(self._texts(each)[0])]
        named = [each for each in named if is_any_image(os.path.basename(self._texts(each)[0]))] or named
        first = find_column(self.columns, names[0], self.path) if names else None
        keep = [first] if first in self._images else named or self._images[:1]
        columns = [replace(each, kind="image") if each in keep else each for each in self.columns]
        wanted = [find_column(columns, name, self.path) for name in names or ()]
        if (choice := choose(columns, wanted, self.path, text_is_a_class=text_is_a_class)).image is None:
            raise InputError(f"columns must include the one of {self.path} that names the images.")
        if sum(column.is_an_image for column in choice.columns) > 1:
            raise InputError(f"Only one column of {self.path} can name images. Put that one first in columns.")
        return replace(choice, columns=tuple(map(self._as_truths, choice.columns)))

    def _as_truths(self, column: Column) -> Column:
        """A label of True and False that has not become a class is a boolean, like any other such column."""
        is_guessed = column.kind == "text" and column.has_text and not column.is_typed
        return replace(column, kind="number") if is_guessed and _are_truths(self._texts(column)) else column

    def rows(self, choice: Choice) -> Iterator[list[Any] | str]:
        image, places = choice.columns[choice.image or 0], [int(column.keys[0]) for column in choice.columns]
        others = (set(self._texts(each)) for each in self.columns if each.keys != image.keys and each.kind != "json")
        self._located = self.finder.locate(self._texts(image), {folded(cell) for cells in others for cell in cells})
        return (parsed(choice.columns, (row[place] for place in places), self._cell) for row in self._rows)

    def _cell(self, column: Column, cell: Any) -> Any:
        if column.kind == "image":
            if len(found := self._located.get(str(cell), [])) != 1:
                where = f"{self.finder.root}, with the other images"
                raise ValueError(f"it could be {' or '.join(found)}" if found else f"{cell} is not in {where}")
            return found[0]
        if column.kind == "class":
            return unicodedata.normalize("NFC", cell)
        if self._is_typed or column.kind not in ("integer", "number"):
            is_a_float = column.kind == "number" and type(cell) is int  # It lies among floats.
            return whole(cell) if column.kind == "integer" else float(cell) if is_a_float else cell
        if column.kind == "number" and cell.lower() in _TRUTHS:
            return _TRUTHS[cell.lower()]
        if not _is_plain(cell):
            hint = ", or has a decimal comma or a thousands separator" * (
                "," in cell or bool(_IN_THOUSANDS.match(cell))
            )
            raise ValueError(f"{cell!r} is not a number{hint}; for text, ask for the column {column.name}:text")
        return int(whole(Decimal(cell))) if column.kind == "integer" else float(cell)


def _class_names(names: Sequence[str], column: Column, path: Place) -> list[str]:
    classes, seen = sorted(set(names)), dict[str, str]()
    for name in classes if not column.is_typed else ():
        if (twin := seen.setdefault(unicodedata.normalize("NFKC", name).casefold().strip(" .\0"), name)) != name:
            raise InputError(
                f"In {path}, the classes {twin!r} and {name!r} differ only in letter case, width or padding. Spell "
                f"them alike, or if they are two classes, ask for the column {column.name}:class."
            )
    return classes


def _source(root: Place, files: Sequence[str], labels: Sequence[int]) -> NamedSource:
    """Return the source, with the first folder that all files share as its own."""
    if len(tops := {file.partition("/")[0] for file in files}) == 1 and "/" in files[0] and tops.isdisjoint(("", "..")):
        root, files = root / tops.pop(), [file.partition("/")[2] for file in files]
    if isinstance(root, Path):
        return FileSource(root, zip(files, labels, strict=True), scale_16_bit=True)
    source = ObjectSource.of(root, list(zip(files, labels, strict=True)))
    source.remote = str(root)
    return source


def _open(path: Place, wanted: Wanted, *, is_metadata: bool) -> NamedSource:
    table = _LabelRows(path, wanted.data_dir)
    choice = table.choice(wanted.columns, text_is_a_class=not is_metadata)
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
    tops = [file.partition("/")[0] if "/" in file else "" for file in files] if is_metadata else []
    if wanted.split or ("train" in tops and all(split_of(top + "-") for top in set(tops))):
        split = chosen_split(path.parent, wanted.split, sorted(set(tops) - {""}))
        files, labels = ([x for x, top in zip(each, tops, strict=True) if top == split] for each in (files, labels))
    return _source(table.finder.root, files, labels).updated(notes=notes, **changes)


class LabelTable(DataFormat):
    file, has_columns, has_images_apart = "a table of labels", True, True

    def takes_path(self, path: Place) -> bool:
        return has_ending(path.name, ENDINGS) and (isinstance(path, S3Path) or not os.path.isdir(path))

    def open(self, path: Place, wanted: Wanted, cache: Cache) -> Source:
        return _open(path, wanted, is_metadata=False)


def _metadata_in(folder: Place) -> Place | None:
    """Return a folder's metadata file. As in `datasets`, that has a column `file_name`."""
    for name in filter(contents(folder)[0].__contains__, _METADATA):
        with suppress(OSError), (folder / name).open("rb") as file:
            head = file.read(-1 if name.endswith(".parquet") else 2**16)  # Parquet has the names at its end.
            if b"file_name" in head.lower().replace(b"\0", b""):
                return folder / name
    return None


class FolderWithMetadata(DataFormat):
    """A Hugging Face image folder. The metadata file lies in it, or in the folder of each split."""

    has_columns = has_splits = True

    def takes_path(self, path: Place) -> bool:
        folders = [name for name in contents(path)[1] if split_of(name + "-") or name == "data"]
        return any(map(_metadata_in, [path, *(path / name for name in folders)]))

    def open(self, path: Place, wanted: Wanted, cache: Cache) -> Source:
        if (file := _metadata_in(path)) is None:
            found = {name: file for name in contents(path)[1] if (file := _metadata_in(path / name))}
            split = chosen_split(path, wanted.split or (None if len(found) > 1 else next(iter(found))), found)
            file, wanted = found[split], replace(wanted, split=None)
        return _open(file, wanted, is_metadata=True).upright(cache)
