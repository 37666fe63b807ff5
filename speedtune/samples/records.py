"""Serialise whole samples. Pickle is not used: it is slow for tensors, and a shared cache must not run code.

A record is the length of its header; the header, which is JSON for the tree and for each leaf; and the leaves' bytes.
"""

import json
from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from speedtune.samples.classes import can_be_rebuilt
from speedtune.samples.codecs import CODECS, Codec, Leaf, codec_for
from speedtune.samples.collate import stack_columns
from speedtune.samples.schema import Field, Schema
from speedtune.samples.tree import BUILT_IN, Tree, containers, flatten, paths, unflatten

FORMAT_VERSION = 2
_ALIGN, _LENGTH = 16, 8


class _Header(NamedTuple):
    tree: Tree | None
    leaves: list[tuple[Codec, Leaf, slice]]
    """Each leaf comes with its codec, and the slice of the record that holds its bytes."""


def pack(sample: Any) -> bytes:
    """Return a sample's record. Raise `UnsupportedError` if it holds a value that no codec supports."""
    values: list[Any] = []
    tree = flatten(sample, values, lambda value: not can_be_rebuilt(type(value)) or CODECS["array"].takes(value))
    leaves = [(codec.kind, *codec.encode(value)) for codec, value in zip(map(codec_for, values), values, strict=True)]
    described = [_tree_to_json(tree), [[kind, len(content), *leaf] for kind, leaf, content in leaves]]
    header = json.dumps(described, separators=(",", ":")).encode()
    parts = [len(header).to_bytes(_LENGTH, "little") + header, *(content for _, _, content in leaves)]
    return b"".join([piece for part in parts for piece in (part, bytes(-len(part) % _ALIGN))])


def unpack(record: Any, classes: Mapping[str, type] = BUILT_IN) -> Any:
    """Return a record's sample, which shares no memory with `record`."""
    own = memoryview(bytearray(record))
    tree, leaves = _parse(_header_of(own))
    return unflatten(tree, (codec.decode(leaf, own[place]) for codec, leaf, place in leaves), classes)


def unpack_stacked(records: Sequence[Any], classes: Mapping[str, type]) -> Any:
    """Collate records field by field as `default_collate` would, or return None unless all are alike and numeric."""
    header = _header_of(memoryview(records[0]))
    tree, leaves = _parse(header)
    dtypes = [codec.stacked_dtype(leaf) if place.stop > place.start else None for codec, leaf, place in leaves]
    collates = all(issubclass(classes[each.name], tuple | list | dict) for each in containers(tree))
    if None in dtypes or not collates or len(set(map(len, records))) > 1:
        return None
    block = np.frombuffer(b"".join(records), np.uint8).reshape(len(records), -1)
    if (block[:, : _LENGTH + len(header)] != block[0, : _LENGTH + len(header)]).any():
        return None
    columns = [
        torch.from_numpy(block[:, place].copy()).view(dtype).view(len(records), *leaf.shape)  # type: ignore[arg-type]
        for (_, leaf, place), dtype in zip(leaves, dtypes, strict=True)
    ]
    return stack_columns(tree, columns, classes)


def schema_of(record: bytes) -> Schema:
    tree, leaves = _parse(_header_of(memoryview(record)))
    pairs = zip(paths(tree), leaves, strict=True)
    return Schema(
        tree, tuple(Field(path, codec.kind, leaf.dtype, tuple(leaf.shape)) for path, (codec, leaf, _) in pairs)
    )


def schema_to_json(schema: Schema) -> Any:
    return [_tree_to_json(schema.tree), [[field.kind, field.dtype, field.shape] for field in schema.fields]]


def schema_from_json(content: Any) -> Schema:
    tree = _tree_from_json(content[0])
    pairs = zip(paths(tree), content[1], strict=True)
    fields = (Field(path, kind, dtype, None if shape is None else tuple(shape)) for path, (kind, dtype, shape) in pairs)
    return Schema(tree, tuple(fields))


def _header_of(record: memoryview) -> bytes:
    return bytes(record[_LENGTH : _LENGTH + int.from_bytes(record[:_LENGTH], "little")])


@lru_cache(maxsize=2048)
def _parse(header: bytes) -> _Header:
    tree, described = json.loads(header)
    leaves, end = [], _LENGTH + len(header)
    for kind, size, *leaf in described:
        start = end + -end % _ALIGN
        leaves.append((CODECS[kind], Leaf(*leaf), slice(start, end := start + size)))
    return _Header(_tree_from_json(tree), leaves)


def _tree_to_json(tree: Tree | None) -> Any:
    if tree is None:
        return None
    keys = [key if type(key) in (str, int) else [pack(key).hex()] for key in tree.keys]
    return [tree.name, None if tree.name in ("tuple", "list") else keys, list(map(_tree_to_json, tree.parts))]


def _tree_from_json(content: Any) -> Tree | None:
    if content is None:
        return None
    name, keys, parts = content
    return Tree(name, tuple(range(len(parts)) if keys is None else map(_key, keys)), tuple(map(_tree_from_json, parts)))


def _key(written: Any) -> Hashable:
    return unpack(bytes.fromhex(written[0])) if isinstance(written, list) else written
