"""Samples and batches as trees: tuples, lists, dicts, namedtuples and dataclasses, with anything else as a leaf."""

import copy
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

Path = tuple[Hashable, ...]
"""The positions, keys and field names that lead to a part."""


def children(value: Any) -> dict[Hashable, Any] | None:
    """A container's parts by key, or None for a leaf."""
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, list | tuple):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {
            each.name: getattr(value, each.name) for each in dataclasses.fields(value) if hasattr(value, each.name)
        }
        return {**fields, **getattr(value, "__dict__", {})}
    return None


def build(kind: type, keys: Sequence[Any], parts: Sequence[Any]) -> Any:
    """A container of this class. A dataclass is filled directly, since its `__post_init__` has run once already."""
    if issubclass(kind, Mapping):
        return kind(zip(keys, parts, strict=True))  # type: ignore[call-arg]
    if issubclass(kind, list | tuple):
        return kind._make(parts) if hasattr(kind, "_make") else kind(parts)
    built: Any = object.__new__(kind)
    for name, part in zip(keys, parts, strict=True):
        object.__setattr__(built, name, part)
    return built


def _rebuilt(like: Any, parts: Mapping[Hashable, Any]) -> Any:
    if not isinstance(like, MutableMapping):
        return build(dict if isinstance(like, Mapping) else type(like), list(parts), list(parts.values()))
    changed = copy.copy(like)  # which keeps what else it holds, such as a tokenizer's offsets
    for key, part in parts.items():
        changed[key] = part
    return changed


def leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """In order, each with its path. An empty container counts as a leaf."""
    if parts := children(value):
        for key, part in parts.items():
            yield from leaves(part, (*path, key))
    else:
        yield path, value


def map_leaves(change: Callable[[Any], Any], value: Any, only: type = object) -> Any:
    """The same tree, with each leaf of the class `only` changed. `value` is left as it was."""
    if (parts := children(value)) is None:
        return change(value) if isinstance(value, only) else value
    return _rebuilt(value, {key: map_leaves(change, part, only) for key, part in parts.items()})


def part_at(value: Any, path: Path) -> Any:
    for key in path:
        value = (children(value) or {})[key]
    return value


def with_part(value: Any, path: Path, part: Any) -> Any:
    """The same tree, with another part at this path."""
    if not path:
        return part
    parts = children(value) or {}
    return _rebuilt(value, parts | {path[0]: with_part(parts[path[0]], path[1:], part)})
