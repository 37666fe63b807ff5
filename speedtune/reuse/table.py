"""Bytes by key, in two files that all processes on a node share, and that only grow.

An entry's bytes are written before its slot in the index, and a slot has a checksum. So a kill leaves nothing that
reads as whole. An entry has one too: a damaged one counts as missing, and is made again.
"""

import fcntl
import mmap
import os
import struct
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple

from xxhash import xxh3_64_intdigest, xxh3_128_digest

from speedtune.system import page_cache
from speedtune.system.locks import NO_LOCKS, open_for_locking, stand_in_for
from speedtune.system.mapping import FileMap, survive_cuts

LARGE = 1 << 20
"""An entry of this many bytes is mapped and not copied, and equal ones are stored once."""

_SLOT = struct.Struct("<16sQQQ")
"""The key, and the content's offset, length and checksum. The slot's own checksum follows."""
_SLOT_BYTES = _SLOT.size + 8
_SLOTS = 8
_BUCKET = _SLOTS * _SLOT_BYTES
_USUAL_LOAD = 4
"""Of a bucket's eight slots."""
_NO_KEY = bytes(16)
_PROBES = 4
_ALIGN = 64
_INDEX_SHARE = 0.25
_FULL, _DAMAGED = 0, 1


class Place(NamedTuple):
    offset: int
    length: int
    checksum: int
    slot: int = 0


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
        self._lock = self._lockable()
        with self._locked():
            if os.fstat(self._index).st_size < _BUCKET:
                buckets = min(entries // _USUAL_LOAD + 1, int(limit * _INDEX_SHARE) // _BUCKET)
                os.ftruncate(self._index, _BUCKET * max(1, buckets))
        self._buckets = max(1, os.fstat(self._index).st_size // _BUCKET)
        self._room = limit - self._buckets * _BUCKET
        self._map: FileMap | None = None
        self._flags = mmap.mmap(-1, 2)
        self._passed = memoryview(mmap.mmap(-1, 8 * self._buckets * _SLOTS)).cast("Q")
        """By slot, for the entries that are used in place: which one passed, and with the file in which state."""
        self._stamp, self._lent = self._stamp_now(), list[tuple[FileMap, Place]]()
        self.is_cold = False
        """For trials: read from the disk, as a table that is larger than memory would."""
        self.lends = True
        """False for a reader that cannot make a batch again, and so must check each entry as it copies it."""
        self.puts = 0

    @property
    def size(self) -> int:
        """Of its entries."""
        return os.fstat(self._data).st_size

    @property
    def is_full(self) -> bool:
        """Whether an entry has found no room, in this process or one that was forked since it was opened."""
        return bool(self._flags[_FULL])

    @property
    def is_damaged(self) -> bool:
        """Likewise, whether an entry has failed its checksum."""
        return bool(self._flags[_DAMAGED])

    def _lockable(self) -> int:
        try:
            fcntl.lockf(self._data, fcntl.LOCK_UN)
            return self._data
        except OSError as error:
            if error.errno not in NO_LOCKS:
                raise
        weakref.finalize(self, os.close, stand_in := open_for_locking(stand_in_for(self.folder)))
        return stand_in

    @contextmanager
    def _locked(self) -> Iterator[None]:
        fcntl.lockf(self._lock, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.lockf(self._lock, fcntl.LOCK_UN)

    def take_no_more(self) -> None:
        self._flags[_FULL] = 1

    def _buckets_for(self, key: bytes) -> Iterator[tuple[int, bytes]]:
        first = int.from_bytes(key[:8], "little")
        for step in range(_PROBES):
            at = (first + step) % self._buckets * _BUCKET
            yield at, os.pread(self._index, _BUCKET, at)

    def find(self, key: bytes) -> Place | None:
        for start, bucket in self._buckets_for(key):
            if (at := bucket.find(key)) >= 0:
                slot, checksum = bucket[at : at + _SLOT.size], bucket[at + _SLOT.size : at + _SLOT_BYTES]
                if xxh3_64_intdigest(slot) != int.from_bytes(checksum, "little"):
                    return None
                _, offset, length, of_the_content = _SLOT.unpack(slot)
                return Place(offset, length, of_the_content, (start + at) // _SLOT_BYTES)
            if not any(bucket[-8:]):
                break
        return None

    def get(self, key: bytes) -> memoryview | None:
        """Memory of the caller's own: writing to it changes no entry."""
        if (place := self.find(key)) is None:
            return None
        if place.length < LARGE or self.is_cold or not self.lends:
            return self._read(place)
        before = place.offset % mmap.ALLOCATIONGRANULARITY
        try:
            mapped = FileMap(self._data, before + place.length, access=mmap.ACCESS_COPY, offset=place.offset - before)
        except ValueError:  # the file ends before it
            return self._read(place)
        return self._lend(mapped, place, memoryview(mapped)[before:])

    def view(self, key: bytes) -> memoryview | None:
        """The same with no copy, and read-only."""
        if self.is_cold or not self.lends:
            return self.get(key)
        if (place := self.find(key)) is None:
            return None
        if self._map is None or self._map.is_zeroed or place.offset + place.length > len(self._map):
            try:
                self._map = FileMap(self._data, 0, access=mmap.ACCESS_READ)
            except ValueError:
                return self._read(place)
        return self._lend(self._map, place, memoryview(self._map)[place.offset : place.offset + place.length])

    def _read(self, place: Place) -> memoryview | None:
        if self.is_cold:
            page_cache.drop(self._data, place.offset, place.length)
        content = bytearray(place.length)
        os.preadv(self._data, [content], place.offset)
        return memoryview(content) if self._matches(place, content) else None

    def _matches(self, place: Place, content: Any) -> bool:
        if not (is_whole := xxh3_64_intdigest(content) == place.checksum):
            self._flags[_DAMAGED] = 1
        return is_whole

    def _lend(self, mapped: FileMap, place: Place, content: memoryview) -> memoryview | None:
        survive_cuts()
        if self._passed[place.slot] != (passed := self._stamp ^ place.checksum ^ place.offset):
            if not self._matches(place, content):
                return None
            self._passed[place.slot] = passed
        self._lent.append((mapped, place))
        return content

    def _stamp_now(self) -> int:
        found = os.fstat(self._data)
        return xxh3_64_intdigest(struct.pack("<2q", found.st_size, found.st_ctime_ns))

    def begin_a_batch(self) -> None:
        self._stamp = self._stamp_now()

    def was_whole(self) -> bool:
        """After a batch: whether the entries that it used in place stayed as they were."""
        lent, self._lent = self._lent, []
        before, self._stamp = self._stamp, self._stamp_now()
        for mapped, _ in lent:
            if mapped is not self._map:
                mapped.stop_guarding()
        if any(mapped.is_zeroed for mapped, _ in lent):
            self._flags[_DAMAGED] = 1
            return False
        return before == self._stamp or all(self._read(place) is not None for place in {each[1] for each in lent})

    def put(self, key: bytes, content: bytes) -> None:
        """It replaces what the key had. Without room, on the disk or within the limit, nothing is stored."""
        self.put_all([(key, content)])

    def put_all(self, entries: Sequence[tuple[bytes, bytes]]) -> None:
        self.puts += len(entries)
        digests = [(xxh3_64_intdigest(each), len(each) >= LARGE and xxh3_128_digest(each)) for _, each in entries]
        try:
            with self._locked():
                if not all([self._put(*entry, *each) for entry, each in zip(entries, digests, strict=True)]):  # noqa: C419
                    self.take_no_more()
        except OSError:
            self.take_no_more()

    def _put(self, key: bytes, content: bytes, checksum: int, twin: bytes | Literal[False]) -> bool:
        """`twin` is the key under which equal content is found."""
        known = self.find(twin) if twin else None
        known = known if known and self._read(known) is not None else None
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
        slot = _SLOT.pack(key, *place[:3])
        os.pwrite(self._index, slot + xxh3_64_intdigest(slot).to_bytes(8, "little"), at)
