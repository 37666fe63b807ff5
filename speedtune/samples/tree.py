"""Samples and batches as trees: tuples, lists, dicts, namedtuples and dataclasses, with anything else as a leaf."""

import copy
import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

Path = tuple[Hashable, ...]
"""A path lists the positions, keys and field names that lead to a part."""


class Tree(NamedTuple):
    """A container as plain values, with None for each leaf. `name` is its class: a `BUILT_IN` or module:qualname."""

    name: str
    keys: tuple[Hashable, ...]
    parts: tuple["Tree | None", ...]


BUILT_IN: Mapping[str, type] = {kind.__name__: kind for kind in (tuple, list, dict, OrderedDict)}


def children(value: Any) -> dict[Hashable, Any] | None:
    """Return a container's parts by key, or None for a leaf."""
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
    """Build a container of this class. A dataclass is filled directly, since its `__post_init__` has run already."""
    if issubclass(kind, Mapping):
        return kind(zip(keys, parts, strict=True))  # type: ignore[call-arg]
    if issubclass(kind, list | tuple):
        return kind._make(parts) if hasattr(kind, "_make") else kind(parts)
    built: Any = object.__new__(kind)
    for name, part in zip(keys, parts, strict=True):
        object.__setattr__(built, name, part)
    return built


def rebuilt(like: Any, parts: Mapping[Hashable, Any]) -> Any:
    if not isinstance(like, MutableMapping):
        return build(dict if isinstance(like, Mapping) else type(like), list(parts), list(parts.values()))
    changed = copy.copy(like)  # A copy preserves its other state, such as a tokenizer's offsets.
    for key, part in parts.items():
        changed[key] = part
    return changed


def leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield the leaves in order, each with its path. An empty container counts as a leaf."""
    if parts := children(value):
        for key, part in parts.items():
            yield from leaves(part, (*path, key))
    else:
        yield path, value


def map_leaves(change: Callable[[Any], Any], value: Any, only: type = object) -> Any:
    """Return the tree with `change` applied to each leaf of the class `only`. `value` is not modified."""
    if (parts := children(value)) is None:
        return change(value) if isinstance(value, only) else value
    return rebuilt(value, {key: map_leaves(change, part, only) for key, part in parts.items()})


def part_at(value: Any, path: Path) -> Any:
    for key in path:
        value = (children(value) or {})[key]
    return value


def with_part(value: Any, path: Path, part: Any) -> Any:
    """Return a copy of the tree with `part` at this path."""
    if not path:
        return part
    parts = children(value) or {}
    return rebuilt(value, parts | {path[0]: with_part(parts[path[0]], path[1:], part)})


def flatten(value: Any, found: list[Any], is_leaf: Callable[[Any], bool]) -> Tree | None:
    """Return the value's tree, and append its leaves to `found`."""
    if is_leaf(value) or (parts := children(value)) is None:
        found.append(value)
        return None
    return Tree(
        name_of_class(type(value)), tuple(parts), tuple(flatten(part, found, is_leaf) for part in parts.values())
    )


def name_of_class(kind: type) -> str:
    return kind.__name__ if BUILT_IN.get(kind.__name__) is kind else f"{kind.__module__}:{kind.__qualname__}"


def unflatten(tree: Tree | None, given: Iterator[Any], classes: Mapping[str, type] = BUILT_IN) -> Any:
    if tree is None:
        return next(given)
    return build(classes[tree.name], tree.keys, [unflatten(part, given, classes) for part in tree.parts])


def paths(tree: Tree | None, above: Path = ()) -> list[Path]:
    """Return the paths of the tree's leaves, in order."""
    if tree is None:
        return [above]
    return [path for key, part in zip(tree.keys, tree.parts, strict=True) for path in paths(part, (*above, key))]


def containers(tree: Tree | None) -> Iterable[Tree]:
    return [] if tree is None else [tree, *(each for part in tree.parts for each in containers(part))]
