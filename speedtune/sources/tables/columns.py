"""A table's columns, and which of them make up a sample."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from speedtune.errors import InputError, unknown

Kind = Literal["image", "pixels", "audio", "array", "text", "url", "bytes", "integer", "number", "class", "json"]
"""An 'image' is a file's bytes, and 'pixels' are a uint8 array. A 'class' is a name that speedtune numbers."""

LABELS = ("label", "labels", "cls", "cls2", "class", "target", "category")
CAPTIONS = ("caption", "captions", "text", "txt", "description", "prompt")
CHOOSE = "Choose with columns= (--columns)"


@dataclass(frozen=True)
class Column:
    name: str
    kind: Kind
    keys: tuple[str, ...] = ()
    """The table uses these keys for the column, where they differ from its name."""
    classes: tuple[str, ...] = ()
    """These class names correspond to the column's numbers."""
    flaw: str = ""
    """The flaw, if any, says why the column cannot be read."""
    is_typed: bool = False
    """This is true if the user has declared the column as text or as classes."""
    has_text: bool = False
    """The cells are text in the file, whatever they look like."""
    turns: bool = False
    """An image is turned as its orientation tag says."""

    @property
    def is_an_image(self) -> bool:
        return self.kind in ("image", "pixels")


@dataclass(frozen=True)
class Choice:
    columns: tuple[Column, ...]
    left_out: tuple[str, ...]

    @property
    def image(self) -> int | None:
        """This is the position of the column that a transform applies to, or None without an image."""
        return next((place for place, column in enumerate(self.columns) if column.is_an_image), None)

    @property
    def is_labelled(self) -> bool:
        """A labelled sample consists of an image and its class."""
        return len(self.columns) == 2 and self.image == 0 and self.columns[1].kind in ("integer", "class")

    @property
    def others(self) -> tuple[Column, ...]:
        return tuple(column for place, column in enumerate(self.columns) if place != self.image)

    @property
    def notes(self) -> list[str]:
        names = ", ".join(column.name for column in self.columns)
        notes = [f"A sample is ({names}). Left out: {', '.join(self.left_out)}. {CHOOSE}."] * bool(self.left_out)
        if masks := [column.name for column in self.others if column.is_an_image]:
            notes.append(
                f"The transform applies to the first image only. {masks[0]} is not cropped or flipped with it."
            )
        return notes


def text_kind(cells: Sequence[str]) -> Kind:
    return "url" if cells and all(cell.startswith(("http://", "https://")) for cell in cells) else "text"


def names_in(columns: Any) -> tuple[str, ...] | None:
    if columns is None:
        return None
    names = columns.split(",") if isinstance(columns, str) else columns
    if not isinstance(names, list | tuple) or not names or not all(isinstance(name, str) for name in names):
        raise InputError(f"columns must be a list of names, or names with commas between, not {columns!r}.")
    if not all(names := tuple(name.strip() for name in names)):
        raise InputError(f"columns has an empty name: {columns!r}.")
    return names


def find_column(available: Sequence[Column], name: str, origin: object) -> Column:
    for form in (str, lambda text: text.strip().casefold()):
        found = [column for column in available if form(column.name) == form(name)]
        if len(found) > 1:
            raise InputError(f"{origin} has {len(found)} columns named {name!r}. Rename all but one.")
        if found:
            return found[0]
    base, _, kind = name.rpartition(":")
    if base and kind in ("text", "class"):
        if (column := find_column(available, base, origin)).kind not in ("text", "url") and not column.has_text:
            raise InputError(f"In {origin}, {column.name} does not hold text, so it cannot be read as :{kind}.")
        return replace(column, kind="text" if kind == "text" else "class", is_typed=True)
    raise unknown(f"column of {origin}:", name, [column.name for column in available])


def choose(
    available: Sequence[Column], wanted: Sequence[Column] | None, origin: object, *, text_is_a_class: bool = False
) -> Choice:
    """Choose a sample's columns: by default the image with its label or else its caption, or with no image, all."""
    columns = list(wanted or _usual(available, origin))
    if len({column.name for column in columns}) < len(columns):
        raise InputError(f"A column is there twice: {', '.join(column.name for column in columns)}. {CHOOSE}.")
    has_image = any(column.is_an_image for column in columns)
    if not has_image and (urls := [each.name for each in columns if each.kind == "url"]):
        raise InputError(
            f"{origin} has URLs, in {urls[0]}, and no images. speedtune downloads nothing: fetch them with "
            f"img2dataset, and give its output. For the URLs themselves, ask for the column {urls[0]}:text."
        )
    for column in columns:
        if column.flaw:
            raise InputError(f"The column {column.name} of {origin} cannot be read: {column.flaw}. {CHOOSE}.")
    is_a_pair = len(columns) == 2 and columns[0].is_an_image
    if is_a_pair and (last := columns[1]).kind == "text" and not last.is_typed:
        is_a_class = last.name.lower() not in CAPTIONS if text_is_a_class else last.name.lower() in LABELS
        columns[1] = replace(last, kind="class") if is_a_class else last
    if not is_a_pair and any(column.kind == "class" for column in columns):
        raise InputError("A column can be read as :class only as the one field after the image.")
    used = {key for column in columns for key in column.keys or [column.name]}
    return Choice(tuple(columns), tuple(each.name for each in available if used.isdisjoint(each.keys or [each.name])))


def _usual(available: Sequence[Column], origin: object) -> list[Column]:
    def ambiguous(role: str, columns: Sequence[Column]) -> InputError:
        return InputError(f"In {origin}, {role} could be {' or '.join(each.name for each in columns)}. {CHOOSE}.")

    if not (images := [column for column in available if column.is_an_image]):
        return list(available)
    if len(images) > 1:
        raise ambiguous("the image", images)
    others = [column for column in available if column is not images[0]]
    labels = [column for column in others if column.classes or column.name.strip().lower() in LABELS]
    labels = [column for column in labels if column.kind == "integer"] or labels
    found = (
        labels or [column for column in others if column.name.strip().lower().removesuffix(".gz") in CAPTIONS] or others
    )
    if len(found) > 1:
        raise ambiguous("what goes with the image", found)
    return [*images, *found]
