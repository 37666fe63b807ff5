"""COCO's lists of images, annotations and categories, checked and turned into flat arrays."""

import math
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from speedtune.errors import InputError
from speedtune.system.units import counted

MOST_BYTES = 4_000_000_000
"""COCO's own largest file has 470 MB."""
MOST_CATEGORY_ID = 1_000_000
USED_KEYS = frozenset(
    {"images", "annotations", "categories", "id", "file_name", "width", "height", "name"}
    | {"image_id", "category_id", "bbox", "iscrowd"}
)

_WORDS = {"true": 1, "false": 0}

T = TypeVar("T")


class Annotations(NamedTuple):
    image_ids: np.ndarray
    """Ascending, which is the order of torchvision's `CocoDetection`."""
    file_names: np.ndarray
    sizes: np.ndarray
    """Width and height as declared, or infinite."""
    owners: np.ndarray
    """Each box's image, as a row of the above. Ascending."""
    boxes: np.ndarray
    labels: np.ndarray
    classes: np.ndarray
    """Names by category id, with '' in the gaps."""
    notes: np.ndarray


def tabulate(content: Mapping[str, Any], origin: str) -> Annotations:
    def each(part: str, read: Callable[[Mapping[str, Any]], T]) -> Iterator[T]:
        if not isinstance(content.get(part), list):
            raise InputError(f"{origin} is not a COCO detection file: it has no list of {part}.")
        for place, entry in enumerate(content[part]):
            try:
                if not isinstance(entry, Mapping):
                    raise ValueError(f"it is {entry!r:.40}, not an object")
                yield read(entry)
            except (KeyError, ValueError) as error:
                why = f"it has no {error.args[0]}" if isinstance(error, KeyError) else error
                raise InputError(f"In {origin}, {part}[{place}]: {why}.") from None

    images = _by_id(each("images", _image), "images", origin)
    names = _by_id(each("categories", _category), "categories", origin)
    if not images:
        raise InputError(f"{origin} lists no images.")
    rows = {image_id: row for row, image_id in enumerate(images)}

    def box(entry: Mapping[str, Any]) -> tuple[float, ...]:
        image_id, category = _whole(entry, "image_id"), _whole(entry, "category_id")
        if category not in names:
            raise ValueError(f"its category_id, {category}, is not among the categories")
        if not isinstance(bbox := entry["bbox"], list | tuple) or len(bbox) not in (0, 4):
            raise ValueError(f"its bbox must be [left, top, width, height], not {bbox!r:.60}")
        crowd = _whole(entry, "iscrowd") if entry.get("iscrowd") else 0
        return rows.get(image_id, -1), category, crowd, *(_number(side, "bbox") for side in bbox or [0] * 4)

    table: np.ndarray = np.fromiter(each("annotations", box), np.dtype((np.float64, 7)))
    table = table[np.argsort(table[:, 0], kind="stable")]
    owners = table[:, 0].astype(np.int64)
    corners = np.hstack([table[:, 3:5], table[:, 3:5] + table[:, 5:]])
    sizes = np.array([size for _, size in images.values()])
    limits = sizes[owners]
    boxes = corners.clip(0, np.hstack([limits, limits])).astype(np.float32)
    orphan = owners < 0
    crowd = ~orphan & (table[:, 2] != 0)
    kept = ~orphan & ~crowd & (boxes[:, 2:] > boxes[:, :2]).all(axis=1) & np.isfinite(corners).all(axis=1)
    counts = {
        "left out as crowds": crowd,
        "left out as having no area inside the image": ~(kept | orphan | crowd),
        "left out as belonging to no listed image": orphan,
        "clipped to the image": kept & (np.abs(boxes - corners) > 0.5).any(axis=1),
    }
    said = [f"{which.sum():,} {verdict}" for verdict, which in counts.items() if which.any()]
    return Annotations(
        image_ids=np.array(list(images), np.int64),
        file_names=np.array([os.fsencode(name) for name, _ in images.values()]),
        sizes=sizes,
        owners=owners[kept],
        boxes=boxes[kept],
        labels=table[kept, 1].astype(np.int64),
        classes=np.array([names.get(label, "") for label in range(max(names, default=-1) + 1)], str),
        notes=np.array([f"Of {counted(len(table), 'annotation')}: {', '.join(said)}."] if said else [], str),
    )


def _by_id(entries: Iterator[tuple[int, T]], part: str, origin: str) -> dict[int, T]:
    found: dict[int, T] = {}
    for key, value in entries:
        if found.setdefault(key, value) != value:
            raise InputError(f"In {origin}, two {part} have the id {key}: {found[key]!r:.60} and {value!r:.60}.")
    return dict(sorted(found.items()))


def _image(entry: Mapping[str, Any]) -> tuple[int, tuple[str, tuple[float, ...]]]:
    if not isinstance(name := entry["file_name"], str) or not name.strip():
        raise ValueError(f"its file_name is {name!r:.40}")
    size = tuple(_number(entry.get(side) or 0, side) or math.inf for side in ("width", "height"))
    return _whole(entry, "id"), (name.strip().replace("\\", "/"), size)


def _category(entry: Mapping[str, Any]) -> tuple[int, str]:
    if not 0 <= (label := _whole(entry, "id")) <= MOST_CATEGORY_ID:
        raise ValueError(f"its id must be from 0 to {MOST_CATEGORY_ID:,}, not {label}")
    return label, str(entry.get("name") or label).strip()


def _number(value: Any, key: str) -> float:
    try:
        return float(_WORDS.get(value.strip().lower(), value) if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"its {key} holds {value!r:.40}, which is not a number") from None


def _whole(entry: Mapping[str, Any], key: str) -> int:
    value = entry[key]
    if isinstance(value, str) and value.strip().isdecimal():
        value = int(value)
    if type(value) is not int and (number := _number(value, key)).is_integer():
        value = int(number)
    if type(value) is not int or abs(value) >= 2**63:
        raise ValueError(f"its {key} must be a whole number, not {value!r:.40}")
    return value
