"""The kind of each Arrow column, and its cells as pyarrow gives them."""

import io
import json
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image

from speedtune.sources.decode import upright
from speedtune.sources.tables.cells import whole
from speedtune.sources.tables.columns import Column, Kind, text_kind

_AUDIO = (b"RIFF", b"fLaC", b"OggS", b"ID3")
_TENSOR = "arrow.fixed_shape_tensor"
_TYPES: dict[str, Any] = {"integer": int, "number": int | float} | dict.fromkeys(("text", "url", "class"), str)


def _is(kind: Any, *names: str) -> bool:
    import pyarrow

    return any(getattr(pyarrow.types, f"is_{name}")(kind) for name in names)


def _is_a_list(kind: Any) -> bool:
    return _is(kind, "list", "large_list", "fixed_size_list")


def _is_a_file(kind: Any) -> bool:
    """Return whether a type is Hugging Face's struct of bytes and a path."""
    return _is(kind, "struct") and sorted(field.name for field in kind) == ["bytes", "path"]


def _plain(array: Any) -> Any:
    """Return an array without its dictionary, or another library's extension type. A file becomes its bytes."""
    if _is(array.type, "dictionary"):
        array = array.dictionary_decode()
    if not getattr(array.type, "extension_name", "arrow.").startswith("arrow."):
        array = array.storage
    return array.flatten()[array.type.get_field_index("bytes")] if _is_a_file(array.type) else array


def columns_of(batch: Any) -> list[Column]:
    features: dict[str, Any] = {}
    with suppress(TypeError, ValueError, LookupError):
        features = json.loads(batch.schema.metadata[b"huggingface"])["info"]["features"]
    columns = []
    for name, array in zip(batch.schema.names, batch.columns, strict=True):
        feature = features[name] if isinstance(features.get(name), dict) else {}
        kind, classes = _kind(name, _plain(array), feature.get("_type")), tuple(map(str, feature.get("names") or ()))
        columns.append(Column(name, kind, classes=classes, turns=kind == "image" and _is_a_file(array.type)))
    return [column for column in columns if not column.name.startswith("__index_level_")]


def _kind(name: str, array: Any, feature: str | None) -> Kind:
    kind = array.type.value_type if _is(array.type, "run_end_encoded") else array.type
    is_binary = _is(kind, "binary", "large_binary", "binary_view", "fixed_size_binary")
    if is_binary or _is(kind, "string", "large_string", "string_view", "uint64"):
        some = [cell for cell in array.to_pylist() if cell is not None]
        if not is_binary:
            return text_kind(some[:8]) if kind != "uint64" else "integer" if max(some, default=0) < 2**63 else "json"
        if feature == "Image" or name.lower() in ("jpg", "png", "webp", "image") or any(map(_is_an_image, some[:8])):
            return "image"
        return "audio" if feature == "Audio" or any(each.startswith(_AUDIO) for each in some[:8]) else "bytes"
    if _is(kind, "integer", "floating", "boolean"):
        return "integer" if _is(kind, "integer") else "number"
    while _is_a_list(kind) or getattr(kind, "extension_name", "") == _TENSOR:
        kind = kind.value_type
    return "array" if _is(kind, "integer", "floating", "boolean") else "json"


def _is_an_image(content: bytes) -> bool:
    with suppress(Exception), Image.open(io.BytesIO(content)):
        return True
    return False


def cells_of(column: Column, array: Any) -> list[Any]:
    """Return a column's cells for `value_of`. Those that may fail to convert stay scalars, and spoil only a row."""
    if column.kind in ("array", "json"):
        return [scalar if scalar.is_valid else None for scalar in _plain(array)]
    return _plain(array).to_pylist()


def value_of(column: Column, cell: Any) -> Any:
    if column.kind in ("array", "json"):
        return _array(cell) if column.kind == "array" else cell.as_py()
    if not isinstance(cell, _TYPES.get(column.kind, bytes)):
        raise ValueError(f"it is {type(cell).__name__}, unlike that of the first rows")
    return whole(cell) if column.kind == "integer" else upright(cell) if column.turns else cell


def _array(scalar: Any) -> np.ndarray | list[Any]:
    """Return lists of numbers as an array, unless they are ragged or hold a null."""
    if getattr(scalar.type, "extension_name", "") == _TENSOR:
        return scalar.to_numpy()
    shape = [len(values := scalar.values)]
    while _is_a_list(values.type) and not values.null_count:
        if len(lengths := set(values.value_lengths().to_pylist())) > 1:
            break
        shape.append(max(lengths, default=0))
        values = values.flatten()
    if values.null_count or not _is(values.type, "integer", "floating", "boolean"):
        return scalar.as_py()
    return values.to_numpy(zero_copy_only=False).reshape(shape)
