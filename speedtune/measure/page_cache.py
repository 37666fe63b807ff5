"""Put the page cache in the state that the real job would find, before a trial is timed.

From its second epoch on, a job reads data that fits in memory from there. A trial is too short to get that far, and
would be judged on whatever the kernel happened to have kept. Data that does not fit always comes from the disk.
"""

import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

from speedtune.machine import free_memory, memory_limit

_SHARE = 0.7
"""Of memory. The job needs the rest."""
_TRUSTED_SECONDS = 20.0
_MOST_SECONDS = 20.0


def fits(size: float) -> bool:
    """Whether a job would read this many bytes from memory after its first epoch."""
    return size <= _SHARE * memory_limit()


@dataclass(frozen=True)
class Cold:
    """Marks a trial whose data the real job could not keep in any cache."""

    paths: list[str]
    """None of them, for data in a bucket."""


def evict(paths: Iterable[str | os.PathLike[str]]) -> None:
    """Needs no privilege, and touches no other file's pages."""
    for path in paths:
        with suppress(OSError), open(path, "rb", buffering=0) as file:
            os.fdatasync(file.fileno())  # pages not yet written cannot be dropped
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class PageCache:
    def __init__(self) -> None:
        self._trusted_until: dict[object, float] = {}

    def warm(self, key: object, paths: Callable[[], Iterable[str | os.PathLike[str]]], size: int) -> None:
        """Read these files through, unless that was just done, or they are too large or too slow for it."""
        began = time.monotonic()
        if began < self._trusted_until.get(key, 0) or size > free_memory() // 2:
            return
        buffer = bytearray(1 << 20)
        for path in paths():
            with suppress(OSError), open(path, "rb", buffering=0) as file:
                while file.readinto(buffer) == len(buffer) and time.monotonic() - began < _MOST_SECONDS:
                    pass
            if time.monotonic() - began >= _MOST_SECONDS:
                self._trusted_until[key] = float("inf")
                return
        self._trusted_until[key] = time.monotonic() + _TRUSTED_SECONDS
