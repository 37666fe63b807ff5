"""Bring data into the page cache before it is timed.

From its second epoch on, a job reads data that fits in memory from there. A trial is too short to get that far, and
would be judged on whatever the kernel happened to have kept.
"""

import os
import time
from collections.abc import Iterable
from contextlib import suppress

from speedtune.machine import free_memory

_TRUSTED_SECONDS = 20.0
_MOST_SECONDS = 20.0


class PageCache:
    def __init__(self) -> None:
        self._trusted_until: dict[object, float] = {}

    def warm(self, key: object, paths: Iterable[str | os.PathLike[str]], size: int) -> None:
        """Read these files through, unless that was just done, or they are too large or too slow for it."""
        began = time.monotonic()
        if began < self._trusted_until.get(key, 0) or size > free_memory() // 2:
            return
        buffer = bytearray(1 << 20)
        for path in paths:
            with suppress(OSError), open(path, "rb", buffering=0) as file:
                while file.readinto(buffer) == len(buffer) and time.monotonic() - began < _MOST_SECONDS:
                    pass
            if time.monotonic() - began >= _MOST_SECONDS:
                self._trusted_until[key] = float("inf")
                return
        self._trusted_until[key] = time.monotonic() + _TRUSTED_SECONDS
