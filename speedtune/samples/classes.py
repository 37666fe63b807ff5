"""The namedtuples and dataclasses of stored samples, found again by name.

Nothing is imported, and no other class is ever built: a name in a shared cache must not be able to run code.
"""

import dataclasses
import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import reduce

from speedtune.errors import UnsupportedError
from speedtune.samples.tree import BUILT_IN


def can_be_rebuilt(kind: type) -> bool:
    """Return whether an object of this class holds nothing but its parts, and so can be rebuilt from them."""
    return kind in BUILT_IN.values() or _fields(kind) is not None


def _fields(kind: type) -> tuple[str, ...] | None:
    if issubclass(kind, tuple):
        return getattr(kind, "_fields", None)
    if dataclasses.is_dataclass(kind) and not issubclass(kind, Mapping | list):
        return tuple(field.name for field in dataclasses.fields(kind))
    return None


def find_classes(wanted: Iterable[tuple[str, Iterable[str]]]) -> dict[str, type]:
    """Return the built-in containers by name, and a class for each wanted name and its objects' keys."""
    classes = dict(BUILT_IN)
    for name, keys in wanted:
        if classes.setdefault(name, found := _find(name, tuple(keys))) is not found:
            raise UnsupportedError(f"its samples hold two different classes named {name}")
    return classes


def _find(name: str, keys: tuple[str, ...]) -> type:
    module, _, qualname = name.partition(":")
    named = [kind for kind in dict.fromkeys(_below(object)) if kind.__qualname__ == qualname and can_be_rebuilt(kind)]
    fitting = [kind for kind in named if _fields(kind) == keys] or [
        kind for kind in named if not issubclass(kind, tuple)
    ]
    if not fitting:
        raise UnsupportedError(f"its samples hold a {qualname}, and no such class exists outside the workers")
    # A notebook may have defined it several times, and a script has another name when a command loads it.
    current = reduce(
        lambda above, part: getattr(above, "__dict__", {}).get(part), qualname.split("."), sys.modules.get(module)
    )
    return max(reversed(fitting), key=lambda kind: (kind is current, kind.__module__ == module))


def _below(kind: type) -> Iterator[type]:
    """Yield all subclasses, depth first and in the order of their definition."""
    subclass: type
    for subclass in type.__subclasses__(kind):
        yield subclass
        yield from _below(subclass)
