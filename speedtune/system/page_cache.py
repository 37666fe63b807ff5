"""Put the page cache in the state that the real job would find, before a trial is timed.

From its second epoch on, a job reads data that fits in memory from there. A trial is too short to get that far, and
would be judged on whatever the kernel happened to have kept. Data that does not fit always comes from the disk.
"""

import os
import random
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from speedtune.system import deadline
from speedtune.system.machine import free_memory, memory_limit

_SHARE = 0.7
"""The data may take this share of memory. The job needs the rest."""
_SPOT_CHECKS = 32
_MOST_SECONDS = 20.0


def fits(size: float) -> bool:
    """Return whether a job would read this many bytes from memory after its first epoch."""
    return size <= _SHARE * memory_limit()


@dataclass(frozen=True)
class Cold:
    """The marker of a trial whose data the real job could not keep in any cache."""

    paths: list[str]
    """These files are evicted. The list is empty for data in a bucket."""


def evict(paths: Iterable[str | os.PathLike[str]]) -> None:
    """Evict these files from the page cache. That needs no privilege, and touches no other file's pages."""
    for path in paths:
        with suppress(OSError), open(path, "rb", buffering=0) as file:
            os.fsync(file.fileno())  # Dirty pages cannot be dropped.
            drop(file.fileno(), 0, 0)


def drop(file: int, start: int, length: int) -> None:
    """Drop a byte range from the page cache. macOS cannot, so its trials hit the cache where a job would not."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(file, start, length, os.POSIX_FADV_DONTNEED)


class PageCache:
    def __init__(self) -> None:
        self._paths: dict[object, Sequence[str | os.PathLike[str]]] = {}

    def warm(self, key: object, paths: Callable[[], Iterable[str | os.PathLike[str]]], size: int) -> None:
        """Read these files into the page cache, unless they are still cached, or are too large or too slow to read."""
        if size > free_memory() // 2 or (key in self._paths and _seem_cached(self._paths[key])):
            return
        until, buffer = time.monotonic() + min(_MOST_SECONDS, deadline.left() / 4), bytearray(1 << 20)
        self._paths[key] = self._paths.get(key) or list(paths())
        for path in self._paths[key]:
            with suppress(OSError), open(path, "rb", buffering=0) as file:
                while file.readinto(buffer) == len(buffer) and time.monotonic() < until:
                    pass
            if time.monotonic() >= until:
                self._paths[key] = ()
                return


def _seem_cached(paths: Sequence[str | os.PathLike[str]]) -> bool:
    """Return whether a few random bytes of the files are cached. If the file system cannot tell, assume they are."""
    chance = random.Random()
    for path in chance.choices(paths, k=_SPOT_CHECKS) if paths and hasattr(os, "RWF_NOWAIT") else ():
        with suppress(OSError), open(path, "rb", buffering=0) as file:
            place = chance.randrange(os.fstat(file.fileno()).st_size or 1)
            try:
                os.preadv(file.fileno(), [bytearray(1)], place, os.RWF_NOWAIT)
            except BlockingIOError:
                return False
    return True
