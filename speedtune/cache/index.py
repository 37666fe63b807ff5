"""The call cache's index: a hash table in a file, which any number of processes share without a lock.

It has levels of growing size, so it needs no rebuilding, and no process holds any of it in memory.
"""

import os
import struct
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from speedtune.cache.lanes import OpenFile

INDEX = "index"
_ENTRY = struct.Struct("<16s12sQIIfQ")
_BUCKET = 8 * _ENTRY.size
_EMPTY = bytes(16)
_LEVELS = [2**bits for bits in (11, 14, 17, 20, 23, 26)]


class Place(NamedTuple):
    segment: bytes
    offset: int
    size: int
    written: int
    """This is a `time.time` value."""
    seconds: float
    """The value took this long to make, if that is known."""
    checksum: int


NOWHERE = Place(bytes(12), 0, 0, 0, 0.0, 0)


class Index:
    def __init__(self, folder: Path) -> None:
        self._file = OpenFile(folder / INDEX, os.O_RDWR | os.O_CREAT)

    def find(self, key: bytes, is_live: Callable[[bytes], bool] | None = None) -> tuple[int | None, Place | None]:
        """Return where a key's entry is or would go, and its place. With `is_live`, a dead entry's slot is reused."""
        number, start, dead = int.from_bytes(key[:8], "little"), 0, None
        for buckets in _LEVELS:
            position = (start + number % buckets) * _BUCKET
            bucket = os.pread(self._file.descriptor, _BUCKET, position).ljust(_BUCKET, b"\0")
            for at in range(0, _BUCKET, _ENTRY.size):
                if bucket.startswith(key, at):
                    return position + at, Place(*_ENTRY.unpack_from(bucket, at)[1:])
                if bucket.startswith(_EMPTY, at):
                    return position + at if dead is None else dead, None
                if is_live and dead is None and not is_live(bucket[at + 16 : at + 28]):
                    dead = position + at
            start += buckets
        return dead, None

    def put(self, position: int, key: bytes, place: Place) -> None:
        os.pwrite(self._file.descriptor, _ENTRY.pack(key, *place), position)
