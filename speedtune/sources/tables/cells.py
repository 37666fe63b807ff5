"""Convert a cell of each kind between its bytes and its value in a sample."""

import io
import json
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
from PIL import Image

from speedtune.errors import InputError
from speedtune.samples.schema import Field
from speedtune.sources.tables.columns import Column, Kind

Form = tuple[str, tuple[int, ...]]
"""A form is an array's dtype and shape."""

_TEXT = ("text", "url", "class")
_FILES = ("image", "audio", "bytes")


def from_bytes(kind: Kind, content: bytes) -> Any:
    if kind in _FILES or kind in _TEXT:
        return content if kind in _FILES else content.decode("utf-8", "surrogatepass")
    return json.loads(content) if kind in ("integer", "number") else _records().unpack(content)


def to_bytes(kind: Kind, cell: Any) -> bytes:
    if kind in _FILES or kind in _TEXT:
        return cell if kind in _FILES else cell.encode("utf-8", "surrogatepass")
    return json.dumps(cell).encode() if kind in ("integer", "number") else _records().pack(cell)


@cache
def _records() -> Any:
    return import_module("speedtune.samples.records")  # This imports torch.


def whole(number: Any) -> Any:
    if not -(2**63) <= number < 2**63:
        raise ValueError(f"{number} does not fit in 64 bits with a sign")
    return number


def numeric(array: Any) -> np.ndarray:
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "biufc":
        raise ValueError("it is not an array of numbers")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def in_a_sample(kind: Kind, cell: Any) -> Any:
    """Return a cell's value in a sample, for any column except the one that the transform applies to."""
    if kind == "image":
        with Image.open(io.BytesIO(cell)) as mask:
            return np.array(mask)
    if kind == "audio":
        try:
            import soundfile
        except ImportError:
            raise InputError("Reading audio needs soundfile. Run: pip install soundfile") from None
        frames, rate = soundfile.read(io.BytesIO(cell), dtype="float32", always_2d=True)
        return np.ascontiguousarray(frames.T), rate
    return np.array(cell, order="C") if isinstance(cell, np.ndarray) else cell


def form_of(kind: Kind, value: Any) -> Form | None:
    array = value[0] if kind == "audio" else value
    return (array.dtype.name, array.shape) if isinstance(array, np.ndarray) else None


def field_for(place: int, column: Column, form: Form | None) -> Field:
    """Return a column's field, given its arrays' common `form`. Ragged arrays and JSON are batched as lists."""
    if column.kind in ("integer", "number"):
        return Field((place,), "number", "int" if column.kind == "integer" else None, ())
    if column.kind in ("image", "pixels", "array") and form:
        return Field((place,), "array", *form)
    return Field((place,), "tree", stacks=form is not None)
