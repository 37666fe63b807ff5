"""The plain settings inside the user's objects, by name, so that a difference can be told in their words."""

import enum
import functools
import os
import types
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from speedtune.identity.fingerprint import captured, is_installed, is_users, name_of, settings_of
from speedtune.identity.keys import key_of

_DEPTH, _MOST, _LONGEST = 5, 200, 16
HIDDEN = "#"
"""This prefix marks the digest that replaces a string, since the string may be a secret."""


def named_settings(value: object) -> dict[str, str]:
    return dict(islice(_walk(value, "", _DEPTH, set()), _MOST))


def _walk(value: Any, name: str, depth: int, seen: set[int]) -> Iterator[tuple[str, str]]:
    with suppress(Exception):  # An object may refuse to be looked into, in whatever way.
        if (text := _shown(value)) is not None:
            yield from [(name, text)] * bool(name)
        elif depth and id(value) not in seen and not isinstance(value, types.ModuleType):
            seen.add(id(value))
            for inner, part in _parts(value):
                yield from _walk(part, ".".join(filter(None, [name, inner])), depth - 1, seen)


def _shown(value: Any) -> str | None:
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, str | os.PathLike):
        return HIDDEN + ("" if os.path.isabs(value) else key_of(os.fsdecode(value))[:2])
    if value is None or isinstance(value, bool | int | float):
        return f"{value:g}" if isinstance(value, float) else str(value)
    if isinstance(value, list | tuple) and len(value) <= 4 and all(isinstance(each, int | float) for each in value):
        parts = [str(_shown(each)) for each in value]
        return parts[0] if len(set(parts)) == 1 else f"({', '.join(parts)})"
    return None


def _parts(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, types.FunctionType):
        return list(captured(value)) if is_users(value) and not is_installed(value.__code__.co_filename) else []
    if isinstance(value, functools.partial):
        return [("", value.func), *value.keywords.items()]
    if isinstance(value, types.MethodType):
        return [("", value.__func__), ("self", value.__self__)]
    if isinstance(value, Mapping | list | tuple):
        if len(value) > _LONGEST:
            return []
        return (
            [(str(key), value[key]) for key in value]
            if isinstance(value, Mapping)
            else [(name_of(each), each) for each in value]
        )
    kind = value if isinstance(value, type) else type(value)
    members = vars(kind).items() if is_users(kind) else ()
    parts = [
        ("" if callable(member) else name, member) for name, member in members if callable(member) or name[0] != "_"
    ]
    own = {} if value is kind else settings_of(value, False)
    return parts + [("" if name in ("transforms", "dataset") else name, part) for name, part in own.items()]
