"""Read a cached value from the disk only where that is quicker than making it again."""

import os
from functools import lru_cache
from time import perf_counter

from speedtune.system.page_cache import fits

_LEAST_TIMED = 2**15
_WEIGHT, _PROBE = 0.2, 32
"""A read moves the estimate by this share. While the disk loses, one read in this many is still timed."""
_NO_WAITING = getattr(os, "RWF_NOWAIT", 0)


class ColdReads:
    """One process's record of what values cost that are not in memory."""

    def __init__(self) -> None:
        self.seconds_a_byte = 0.0
        self._declined = 0

    def read(self, descriptor: int, target: memoryview, offset: int, seconds: float, total: int) -> int | None:
        """Read a value that takes `seconds` to make, from a cache of `total` bytes. Return its length, or None."""
        size = target.nbytes
        if size < _LEAST_TIMED or not seconds:
            return os.preadv(descriptor, [target], offset)
        try:
            if _NO_WAITING and os.preadv(descriptor, [target], offset, _NO_WAITING) == size:
                return size
        except OSError:  # The pages are not in memory, or the file system cannot tell.
            pass
        if size * self.seconds_a_byte > seconds:
            self._declined += 1
            if self._declined % _PROBE:
                if _NO_WAITING and _fits(total):  # It will then be in memory for the next epoch.
                    os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_WILLNEED)
                return None
        began, length = perf_counter(), os.preadv(descriptor, [target], offset)
        self.seconds_a_byte += _WEIGHT * ((perf_counter() - began) / size - self.seconds_a_byte)
        return length


_fits = lru_cache(1)(fits)
