"""Serve a library's file readers from the call cache. The key is a hash of the file's bytes, never of its name."""

import json
import os
import stat
import time
from collections import Counter
from collections.abc import Callable
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from speedtune.cache.calls import CallCache, key_of
from speedtune.fastpath.checks import READS
from speedtune.fastpath.scope import Scope, using

MOST_BYTES = 256 * 2**20
"""A larger file or result is not cached."""
_SETTLED_SECONDS = 2.0
_HIT_SECONDS, _HIT_BYTES_A_SECOND = 40e-6, 2e9
_LONGEST_REST = 256

_unrewarded: Counter[str] = Counter()
_resting: Counter[str] = Counter()
"""A reader that is about as fast as a cache hit, as for WAV files, bypasses the cache for a growing number of calls."""


class Content(NamedTuple):
    """The bytes that a reader reads. `is_settled` marks a file that was not just written, so will likely be reread."""

    data: Any
    is_settled: bool = False


def is_settled(status: os.stat_result) -> bool:
    return time.time() - status.st_mtime > _SETTLED_SECONDS


def file_content(path: object) -> Content | None:
    """Return a regular file's content, or None for anything else. Reading a pipe would consume the library's input."""
    if type(path) not in (str, np.str_) and not (
        isinstance(path, PurePath) and type(path).__module__.startswith("pathlib")
    ):
        return None
    status = os.stat(name := str(path))
    if not stat.S_ISREG(status.st_mode) or not 0 < status.st_size <= MOST_BYTES:
        return None
    descriptor = os.open(name, os.O_RDONLY)
    try:
        data = os.read(descriptor, status.st_size + 1)
    finally:
        os.close(descriptor)
    return Content(data, is_settled(status)) if len(data) == status.st_size else None


def is_plain(value: object) -> bool:
    """Return whether the `repr` of an argument captures its whole value, so that it can be part of a key."""
    if type(value) in (tuple, list):
        return all(map(is_plain, value))  # type: ignore[call-overload]
    if isinstance(value, type):
        return value in (int, float, bool, complex) or value.__module__ == "numpy"
    return value is None or type(value) in (bool, int, float, str, bytes) or isinstance(value, np.dtype)


def cached_read(
    scope: Scope,
    feature: str,
    settings: object,
    content: Callable[[], Content | None],
    read: Callable[[], tuple[Any, int]],
) -> Any:
    """Return `read()` (an array, and a number such as a sample rate) through the cache, or `NotImplemented`."""
    if _resting[feature]:
        _resting[feature] -= 1
        return NotImplemented
    if (cache := scope.cache) is None or feature in scope.off or (source := content()) is None:
        return NotImplemented
    key = key_of((feature, settings), source.data)
    header = cache.read(key)
    if header and (found := _stored(cache, key, header)):
        scope.counts.update((feature, "hits"))
        _unrewarded[feature] = 0
        return _checked(scope, feature, found, read) if scope.checks.is_due(READS) else found
    began = time.perf_counter()
    with using(None):
        result = array, number = read()
    seconds = time.perf_counter() - began
    if not _is_storable(array):
        return result
    if seconds < 2 * (_HIT_SECONDS + (array.nbytes + memoryview(source.data).nbytes) / _HIT_BYTES_A_SECOND):
        _unrewarded[feature] += 1
        _resting[feature] = min(_LONGEST_REST, _unrewarded[feature] // 4)
        return result
    scope.counts["misses"] += 1
    _unrewarded[feature] = 0
    # The library read the file separately, so store its result only if the file has not changed meanwhile.
    if (again := content()) is not None and key_of((feature, settings), again.data) == key:
        if header is None:
            described = json.dumps([array.dtype.str, array.shape, array.strides, array.flags.owndata, number])
            cache.write(key, described.encode(), has_returned=True)
        if header or source.is_settled:
            cache.write(key_of("array", key), _memory(array), has_returned=header is not None)
    return result


def _memory(array: np.ndarray) -> memoryview:
    return array.ravel("K").view(np.uint8).data


def _is_storable(array: Any) -> bool:
    if type(array) is not np.ndarray or array.dtype.kind not in "biufc" or not 0 < array.nbytes <= MOST_BYTES:
        return False
    return array.flags.writeable and min(array.strides, default=1) > 0 and np.shares_memory(array, array.ravel("K"))


def _stored(cache: CallCache, key: bytes, header: bytes) -> tuple[np.ndarray, int] | None:
    dtype, shape, strides, is_owner, number = json.loads(header)
    array = np.empty(shape, dtype)
    if not is_owner or list(array.strides) != strides:
        array = np.ndarray(shape, dtype, array, 0, strides)
    return (array, number) if cache.read_into(key_of("array", key), _memory(array)) else None


def _checked(scope: Scope, feature: str, found: tuple[np.ndarray, int], read: Callable[[], tuple[Any, int]]) -> Any:
    with scope.checks.checking(READS), using(None):
        result = read()
    ours, theirs = ((array.dtype, array.shape, array.strides, array.tobytes(), n) for array, n in (found, result))
    if ours != theirs:
        scope.differs(feature)
    return result
