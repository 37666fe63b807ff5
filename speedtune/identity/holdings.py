"""Find the random generators and the open files that the user's objects hold."""

import gc
import heapq
import random
import types
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from speedtune.identity.fingerprint import captured, is_installed, is_users
from speedtune.system.handles import Handles
from speedtune.system.seeding import GENERATORS, GLOBALS

_MOST_OBJECTS = 20_000
_WIDEST = 256
"""A longer container holds data, so only this many of its items are scanned."""
_LEAVES = (str, bytes, int, float, type(None), types.ModuleType, types.FrameType, np.ndarray, *GENERATORS)


def generators_in(code: object) -> list[Any]:
    """Return the generators that can be seeded, other than the global ones, in an order that every process finds."""
    found = (each for each in _reachable(code) if issubclass(type(each), GENERATORS))
    others = {id(each) for each in (*GLOBALS, GLOBALS[1]._bit_generator)}
    return [each for each in found if id(each) not in others and not isinstance(each, random.SystemRandom)]


def files_in(code: object) -> list[str]:
    handles, files = Handles(), list[str]()
    for each in _reachable(code):
        with suppress(Exception):  # It may be closed, or belong to another thread.
            files += handle.files if (handle := handles.of(each)) else ()
    return files


def _reachable(start: object) -> list[Any]:
    """Return the objects reachable from `start`, without running any of the user's code.

    Those with the fewest siblings on their path come first, so that annotations cannot crowd out a nested transform.
    """
    found, seen, waiting = [start], {id(start)}, [(1, 0)]
    while waiting and len(found) - len(waiting) < _MOST_OBJECTS:
        crowd, place = heapq.heappop(waiting)
        parts = list(islice(_parts(found[place]), _WIDEST))
        is_data = type(found[place]) in (list, tuple) or len(parts) == _WIDEST
        for part in parts:
            if id(part) not in seen and type(part) not in (str, int, float):
                seen.add(id(part))
                heapq.heappush(waiting, (crowd * len(parts) if is_data else crowd, len(found)))
                found.append(part)
    return found


def _parts(value: Any) -> Iterator[Any]:
    kind = type(value)
    if kind is types.FunctionType:
        if is_users(value) and not is_installed(value.__code__.co_filename):
            yield from (part for _, part in captured(value))
    elif kind is np.random.Generator:
        yield value.bit_generator
    elif issubclass(kind, type):
        yield from (*vars(value).values(), *value.__bases__) if is_users(value) else ()
    elif kind in (list, tuple, dict):
        yield from value.values() if kind is dict else value
    elif not issubclass(kind, _LEAVES):
        with suppress(AttributeError):  # Access creates the dict, so the order does not depend on earlier scans.
            object.__getattribute__(value, "__dict__")
        yield from gc.get_referents(value)
