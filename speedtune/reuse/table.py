"""Bytes by key, in two files that all processes on a node share, and that only grow.

An entry's bytes are written before its slot in the index, and a slot has a checksum. So a kill leaves nothing that
reads as whole.
"""

import fcntl
import mmap
import os
import struct
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from xxhash import xxh3_64_intdigest, xxh3_128_digest

LARGE = 1 << 20
"""An entry of this many bytes is mapped and not copied, and equal ones are stored once."""

_SLOT = struct.Struct("<16sQQQ")
"""The key, and the content's offset, length and checksum. The slot's own checksum follows."""
_SLOT_BYTES = _SLOT.size + 8
_BUCKET = 8 * _SLOT_BYTES
_USUAL_LOAD = 4
"""Of a bucket's eight slots."""
_NO_KEY = bytes(16)
_PROBES = 4
_ALIGN = 64
_INDEX_SHARE = 0.25


class Place(NamedTuple):
    offset: int
    length: int
    checksum: int


def key_for(*parts: object) -> bytes:
    """Of plain values."""
    return xxh3_128_digest(repr(parts).encode("utf-8", "surrogatepass"))


def join(parts: Sequence[bytes]) -> bytes:
    """Several pieces as one entry, each aligned for any type of number."""
    lengths = struct.pack(f"<{len(parts) + 1}Q", len(parts), *map(len, parts))
    return b"".join(piece for part in (lengths, *parts) for piece in (part, bytes(-len(part) % 16)))


def split(entry: memoryview) -> list[memoryview]:
    lengths = struct.unpack_from(f"<{entry[:8].cast('Q')[0]}Q", entry, 8)
    parts, end = [], 8 + 8 * len(lengths)
    for length in lengths:
        start = end + -end % 16
        parts.append(entry[start : (end := start + length)])
    return parts


class Table:
    def __init__(self, folder: Path, entries: int, limit: int) -> None:
        """`entries` is about the most that it is to hold, and `limit` the bytes that both files may take together."""
        self.folder = folder
        self._index, self._data = (os.open(folder / name, os.O_RDWR | os.O_CREAT, 0o666) for name in ("index", "data"))
        for descriptor in (self._index, self._data):
            weakref.finalize(self, os.close, descriptor)
        fcntl.lockf(self._data, fcntl.LOCK_EX)
        try:
            if not os.fstat(self._index).st_size:
                buckets = min(entries // _USUAL_LOAD + 1, int(limit * _INDEX_SHARE) // _BUCKET)
                os.ftruncate(self._index, _BUCKET * max(1, buckets))
        finally:
            fcntl.lockf(self._data, fcntl.LOCK_UN)
        self._buckets = os.fstat(self._index).st_size // _BUCKET
        self._room = limit - self._buckets * _BUCKET
        self._mapped = memoryview(b"")
        self._full = mmap.mmap(-1, 1)
        self.is_cold = False
        """For trials: read from the disk, as a table that is larger than memory would."""
        self.puts = 0

    @property
    def size(self) -> int:
        """Of its entries."""
        return os.fstat(self._data).st_size

    @property
    def is_full(self) -> bool:
        """Whether an entry has found no room, in this process or one that was forked since it was opened."""
        return bool(self._full[0])

    def take_no_more(self) -> None:
        self._full[0] = 1

    def _buckets_for(self, key: bytes) -> Iterator[tuple[int, bytes]]:
        first = int.from_bytes(key[:8], "little")
        for step in range(_PROBES):
            at = (first + step) % self._buckets * _BUCKET
            yield at, os.pread(self._index, _BUCKET, at)

    def find(self, key: bytes) -> Place | None:
        for _, bucket in self._buckets_for(key):
            if (at := bucket.find(key)) >= 0:
                slot, checksum = bucket[at : at + _SLOT.size], bucket[at + _SLOT.size : at + _SLOT_BYTES]
                is_whole = xxh3_64_intdigest(slot) == int.from_bytes(checksum, "little")
                return Place(*_SLOT.unpack(slot)[1:]) if is_whole else None
            if not any(bucket[-8:]):
                break
        return None

    def get(self, key: bytes) -> memoryview | None:
        """Memory of the caller's own: writing to it changes no entry."""
        if (place := self.find(key)) is None:
            return None
        if place.length >= LARGE and not self.is_cold:
            before = place.offset % mmap.ALLOCATIONGRANULARITY
            mapped = mmap.mmap(self._data, before + place.length, access=mmap.ACCESS_COPY, offset=place.offset - before)
            return memoryview(mapped)[before:]
        if self.is_cold:
            os.posix_fadvise(self._data, place.offset, place.length, os.POSIX_FADV_DONTNEED)
        content = bytearray(place.length)
        os.preadv(self._data, [content], place.offset)
        return memoryview(content) if xxh3_64_intdigest(content) == place.checksum else None

    def view(self, key: bytes) -> memoryview | None:
        """The same with no copy, and read-only."""
        if self.is_cold:
            return self.get(key)
        if (place := self.find(key)) is None:
            return None
        if place.offset + place.length > len(self._mapped):
            self._mapped = memoryview(mmap.mmap(self._data, 0, access=mmap.ACCESS_READ))
        return self._mapped[place.offset : place.offset + place.length]

    def put(self, key: bytes, content: bytes) -> None:
        """It replaces what the key had. Without room, on the disk or within the limit, nothing is stored."""
        self.put_all([(key, content)])

    def put_all(self, entries: Sequence[tuple[bytes, bytes]]) -> None:
        self.puts += len(entries)
        digests = [(xxh3_64_intdigest(each), len(each) >= LARGE and xxh3_128_digest(each)) for _, each in entries]
        try:
            fcntl.lockf(self._data, fcntl.LOCK_EX)
            try:
                if not all([self._put(*entry, *each) for entry, each in zip(entries, digests, strict=True)]):  # noqa: C419
                    self.take_no_more()
            finally:
                fcntl.lockf(self._data, fcntl.LOCK_UN)
        except OSError:
            self.take_no_more()

    def _put(self, key: bytes, content: bytes, checksum: int, twin: bytes | Literal[False]) -> bool:
        """`twin` is the key under which equal content is found."""
        known = self.find(twin) if twin else None
        if (at := self._slot_for(key)) is None or (place := known or self._append(content, checksum)) is None:
            return False
        self._point(at, key, place)
        if twin and not known and (at := self._slot_for(twin)) is not None:
            self._point(at, twin, place)
        return True

    def _append(self, content: bytes, checksum: int) -> Place | None:
        end = os.lseek(self._data, 0, os.SEEK_END)
        place = Place(end + -end % _ALIGN, len(content), checksum)
        fits = place.offset + place.length <= self._room
        return place if fits and os.pwrite(self._data, content, place.offset) == place.length else None

    def _slot_for(self, key: bytes) -> int | None:
        for start, bucket in self._buckets_for(key):
            for at in range(0, _BUCKET, _SLOT_BYTES):
                if bucket[at : at + len(key)] in (key, _NO_KEY):
                    return start + at
        return None

    def _point(self, at: int, key: bytes, place: Place) -> None:
        slot = _SLOT.pack(key, *place)
        os.pwrite(self._index, slot + xxh3_64_intdigest(slot).to_bytes(8, "little"), at)
