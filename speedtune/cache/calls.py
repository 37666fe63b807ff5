"""The call cache: results of library calls, in files that any number of processes share without a lock.

Two writers that race can lose an entry or tear it, and any value may be evicted. A checksum makes each of those a miss.
"""

import errno
import os
import struct
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from speedtune.cache import lanes
from speedtune.cache.budget import Allowance
from speedtune.cache.cold_reads import ColdReads
from speedtune.cache.index import NOWHERE, Index, Place
from speedtune.cache.lanes import LANE_BYTES, OpenFile
from speedtune.cache.private_pages import private_pages
from speedtune.cache.store import Cache

FIRST_SIGHT_BYTES = 2 * 10**9
"""Once a job's values take this much, another is stored only if its key has been seen before."""
LARGEST_READ = 2**20
_LARGEST, _LEAST_LARGE, _ALIGNMENT, _INDEXED_BYTES = 2**31, 2**12, 16, 64
_SEGMENTS, _LEAST_SEGMENT = 16, 2**16
"""A full budget is about this many segments, so that it can be given back in parts."""
_MOST_OPEN = 32
_PROMISED, _PROMISE, _PROMISE_SECONDS = b"promised so far.", struct.Struct("<Qd"), 600


def key_of(settings: object, content: Any = b"") -> bytes:
    """Return the key of a call, from its settings, whose `repr` must give their whole value, and the bytes it reads."""
    return xxhash.xxh3_128_digest(xxhash.xxh3_128_digest(content) + repr(settings).encode())


class CallCache:
    """Byte strings by key, within an `Allowance`. A disk fault is a miss, never an error."""

    def __init__(self, folder: Path, max_bytes: int | None, cache: Cache | None = None, job: bytes = b"") -> None:
        self.folder, self.max_bytes, self.job = folder, max_bytes, job or lanes.new_job()
        self.allowance, self.cold = Allowance(folder, max_bytes, cache, self.job), ColdReads()
        self._pid, self._appending, self._noted = 0, threading.Lock(), set[bytes]()
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return CallCache, (self.folder, self.max_bytes, self.allowance.cache, self.job)

    def close(self) -> None:
        """Drop the descriptors, which would keep evicted files on the disk. The next call opens them again."""
        self._index: Index | None = None
        self._reading, self._writing = dict[bytes, OpenFile](), dict[bytes, tuple[bytes, OpenFile]]()
        self._live: dict[bytes, bool] = {}

    def read(self, key: bytes) -> bytes | None:
        """Return the value for a key, or None on a miss. A value of `LARGEST_READ` bytes or more counts as a miss."""
        try:
            if (place := self._opened().find(key)[1]) and place.size < LARGEST_READ:
                file = self._segment(place.segment)
                value = os.pread(file.descriptor, place.size, place.offset)
                return value if self._is_whole(key, place, value) else None
        except (OSError, OverflowError):
            pass
        return None

    def read_into(self, key: bytes, target: memoryview) -> bool:
        """Fill `target` with a value of exactly its size, and return whether there was one that was worth reading."""
        try:
            if (place := self._opened().find(key)[1]) and place.size == target.nbytes:
                file = self._segment(place.segment)
                length = self.cold.read(file.descriptor, target, place.offset, place.seconds, self.used)
                return length is not None and self._is_whole(key, place, target if length == place.size else b"?")
        except (OSError, OverflowError):
            pass
        return False

    def map(self, key: bytes, size: int) -> Any:
        """Return a private buffer with a value, whose pages are read only when they are touched, or None.

        The checksum needs the whole value, so each job tests it only once.
        """
        with suppress(OSError):
            if not (place := self._opened().find(key)[1]) or place.size != size or place.offset % _ALIGNMENT:
                return None
            file = self._segment(place.segment)
            if self.read(tested := key_of((self.job, place), key)) is None:
                if not self._is_whole(key, place, os.pread(file.descriptor, size, place.offset)):
                    return None
                self.write(tested, b"", has_returned=True)
            if place.offset + size <= os.fstat(file.descriptor).st_size:
                return private_pages(file.descriptor, place.offset, size)
        return None

    def returns(self, key: bytes) -> bool:
        """Return whether a stored key has been seen since this job began, and record that it has now.

        A seeded job repeats an earlier run's random values, and those are not worth storing.
        """
        with suppress(OSError):
            position, place = (index := self._opened()).find(key)
            if position is not None and place:
                if place.written >= lanes.began(self.job):
                    return True
                index.put(position, key, place._replace(written=int(time.time())))
        return False

    def reserve(self, size: int) -> bool:
        """Promise room for values that are useful only together, unless all of it has been promised."""
        promised, when = _PROMISE.unpack(self.read(_PROMISED) or bytes(_PROMISE.size))
        promised = size + (promised if time.time() - when < _PROMISE_SECONDS else self.used)
        return promised <= self.limit and self.write(_PROMISED, _PROMISE.pack(promised, time.time()), has_returned=True)

    def write(self, key: bytes, value: bytes | memoryview, *, has_returned: bool, seconds: float = 0.0) -> bool:
        """Store a value that took `seconds` to make, and return whether there was room.

        `has_returned` marks a key that has been seen before.
        """
        size, checksum = memoryview(value).nbytes, _checksum(key, value)
        try:
            position, held = (index := self._opened()).find(key, self._is_live)
            if held and size and (held.size, held.checksum) == (size, checksum) and self._is_live(held.segment):
                return True
            is_allowed = size < _LARGEST and (has_returned or self.used + size <= FIRST_SIGHT_BYTES)
            with self._appending:
                if position is None or not is_allowed or not self.allowance.take(size + _INDEXED_BYTES):
                    return False
                segment, offset = self._append(value, size)
            index.put(position, key, Place(segment, offset, size, int(time.time()), seconds, checksum))
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                self.allowance.ran_out()
            self.close()
            return False
        return True

    @property
    def size(self) -> int:
        """All values in the folder take this many bytes."""
        return sum(each.size for each in lanes.segments_in(self.folder))

    @property
    def used(self) -> int:
        """The values that this job uses take about this many bytes."""
        return self.allowance.own_bytes

    @property
    def limit(self) -> int:
        """The cache may hold this many bytes, as of this process's last look."""
        return self.allowance.limit

    def _opened(self) -> Index:
        if self._pid != os.getpid():  # A forked process needs its own positions in the files that it appends to.
            self.close()
            self.allowance.forget_the_credit()
            self._pid, self._appending, self._noted = os.getpid(), threading.Lock(), set()
        if (index := self._index) is None:
            index = self._index = Index(self.folder)
        return index

    def _segment(self, name: bytes) -> OpenFile:
        if (file := self._reading.get(name)) is None:
            if len(self._reading) >= _MOST_OPEN:
                self._reading = {}
            file = self._reading[name] = OpenFile(lanes.segment_path(self.folder, name), os.O_RDONLY)
            if name[:LANE_BYTES] not in self._noted:
                self._noted.add(name[:LANE_BYTES])
                lanes.note_use(self.folder, self.job, name)
        return file

    def _is_live(self, name: bytes) -> bool:
        if (is_live := self._live.get(name)) is None:
            is_live = self._live[name] = os.path.exists(lanes.segment_path(self.folder, name))
        return is_live

    def _is_whole(self, key: bytes, place: Place, value: bytes | memoryview) -> bool:
        """Test a value, and forget one that is damaged, so that it can be stored again."""
        if _checksum(key, value) == place.checksum:
            return True
        position, now = (index := self._opened()).find(key)
        if position is not None and now == place:
            index.put(position, key, NOWHERE)
        return False

    def _append(self, value: bytes | memoryview, size: int) -> tuple[bytes, int]:
        lane, most = lanes.lane_of(self.job, is_small=size < _LEAST_LARGE), max(_LEAST_SEGMENT, self.limit // _SEGMENTS)
        name, file = self._writing[lane] = self._writing.get(lane) or self._tail(lane, most)
        padding = bytes(-size % _ALIGNMENT)
        if os.writev(file.descriptor, [value, padding]) != size + len(padding):
            raise OSError(errno.ENOSPC, "The write was cut short")
        if (end := os.lseek(file.descriptor, 0, os.SEEK_CUR)) >= most:
            del self._writing[lane]
        return name, max(0, end - size - len(padding))

    def _tail(self, lane: bytes, most: int) -> tuple[bytes, OpenFile]:
        """Open a segment of a lane that has room. A name is never used twice, so an old entry cannot point into it."""
        for each in lanes.segments_in(self.folder, lane):
            with suppress(FileNotFoundError):
                if each.size < most:
                    return each.name, OpenFile(lanes.segment_path(self.folder, each.name), os.O_WRONLY | os.O_APPEND)
        name = lane + os.urandom(4)
        return name, OpenFile(lanes.segment_path(self.folder, name), os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_EXCL)


def _checksum(key: bytes, value: bytes | memoryview) -> int:
    return xxhash.xxh3_64_intdigest(value) ^ int.from_bytes(key[8:], "little")
