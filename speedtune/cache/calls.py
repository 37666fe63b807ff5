"""The call cache: results of library calls, in two files that any number of processes share without a lock.

Values are appended to one file. The other is a hash table in levels of growing size, so it needs no rebuilding, and no
process holds any of it in memory. Two writers that race can lose an entry or tear it. A checksum makes that a miss.
"""

import ctypes
import mmap
import os
import shutil
import socket
import struct
import threading
import weakref
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from speedtune.cache.store import Cache
from speedtune.identity import keys

FIRST_SIGHT_BYTES = 2 * 10**9
"""Once the cache is this large, a value is stored only if its key has been seen before."""
LARGEST_READ = 2**20
MEMORY = ctypes.c_char * 2**40
"""This type gives a buffer at any address. Making one of the right size each time is slow."""
_ALIGNMENT = 16
_MOST_MAPPINGS = 4096
"""The system limits a process's mappings, and malloc needs them too."""
_ENTRY = struct.Struct("<16sQQQ")
_BUCKET = 8 * _ENTRY.size
_EMPTY, _PROMISED = bytes(16), b"promised so far."
_LEVELS = [2**bits for bits in (11, 14, 17, 20, 23, 26)]
FREE_SHARE = 0.25
_LOOK_EVERY = 32 * 2**20
"""A process checks the free space again after it has written this many bytes."""


class Place(NamedTuple):
    offset: int
    size: int
    checksum: int


def key_of(settings: object, content: Any = b"") -> bytes:
    """Return the key of a call, from its settings, whose `repr` must give their whole value, and the bytes it reads."""
    return xxhash.xxh3_128_digest(xxhash.xxh3_128_digest(content) + repr(settings).encode())


class CallCache:
    """Byte strings by key, up to `max_bytes` or a quarter of the free space. A disk fault is a miss, never an error."""

    def __init__(self, folder: Path, max_bytes: int | None, job: bytes | None = None) -> None:
        self.folder, self.max_bytes, self._job = folder, max_bytes, job or os.urandom(16)
        self._pid, self._values, self._index = 0, -1, -1
        self._limit, self._unwatched = 0, _LOOK_EVERY
        self._appending = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return CallCache, (self.folder, self.max_bytes, self._job)

    def read(self, key: bytes) -> bytes | None:
        """Return the value for a key, or None on a miss. A value of `LARGEST_READ` bytes or more counts as a miss."""
        try:
            place = self._find(key)[1]
            value = os.pread(self._values, place.size, place.offset) if place and place.size < LARGEST_READ else None
        except (OSError, OverflowError):
            return None
        return value if place and value is not None and _checksum(key, value) == place.checksum else None

    def read_into(self, key: bytes, target: memoryview) -> bool:
        """Fill `target` with a value of exactly its size, and return whether there was one."""
        try:
            place = self._find(key)[1]
            if (
                not place
                or place.size != target.nbytes
                or os.preadv(self._values, [target], place.offset) != place.size
            ):
                return False
        except (OSError, OverflowError):
            return False
        return _checksum(key, target) == place.checksum

    def holds(self, key: bytes) -> bool:
        """Return whether a key has a value that is whole."""
        try:
            place = self._find(key)[1]
        except OSError:
            return False
        return place is not None and place.size <= self.size and self.read_into(key, memoryview(bytearray(place.size)))

    def reserve(self, size: int) -> bool:
        """Promise room for values that are useful only together, unless all of it has been promised."""
        promised = int(self.read(_PROMISED) or 0) + size
        return promised <= self.limit and self.write(_PROMISED, b"%d" % promised, has_returned=True)

    def map(self, key: bytes, size: int) -> Any:
        """Return a private buffer with a value, whose pages are read only when they are touched, or None.

        The checksum needs the whole value, so each job tests it only once.
        """
        try:
            place = self._find(key)[1]
        except OSError:
            return None
        if not place or place.size != size or place.offset % _ALIGNMENT or len(_mappings) >= _MOST_MAPPINGS:
            return None
        if self.read(tested := key_of((self._job, place), key)) is None:
            if not self.read_into(key, memoryview(bytearray(size))):
                return None
            self.write(tested, b"", has_returned=True)
        is_whole = place.offset + size <= os.fstat(self._values).st_size
        return _private_pages(self._values, place.offset, size) if is_whole else None

    def write(self, key: bytes, value: bytes | memoryview, *, has_returned: bool) -> bool:
        """Store a value if there is room, and return whether there was. `has_returned` marks a key seen before."""
        size = memoryview(value).nbytes
        try:
            position = self._find(key)[0]
            if position is None or not self._has_room(size, has_returned):
                return False
            with self._appending:
                if os.writev(self._values, [value, padding := bytes(-size % _ALIGNMENT)]) != size + len(padding):
                    return False
                offset = os.lseek(self._values, 0, os.SEEK_CUR) - size - len(padding)
            os.pwrite(self._index, _ENTRY.pack(key, offset, size, _checksum(key, value)), position)
        except OSError:
            self._limit, self._unwatched = 0, 0
            return False
        return True

    @property
    def size(self) -> int:
        return values.stat().st_size if (values := self.folder / "values").exists() else 0

    @property
    def limit(self) -> int:
        """The cache may hold this many bytes, as of this process's last write."""
        return self._limit

    def close(self) -> None:
        if self._pid == os.getpid():
            self._pid = 0
            os.close(self._values)
            os.close(self._index)

    def _open(self) -> None:
        """Open both files. A forked process needs its own position in the file of values."""
        values = os.open(self.folder / "values", os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
        try:
            self._index = os.open(self.folder / "index", os.O_RDWR | os.O_CREAT, 0o600)
        except OSError:
            os.close(values)
            raise
        self._values, self._appending, self._pid, self._unwatched = values, threading.Lock(), os.getpid(), _LOOK_EVERY

    def _find(self, key: bytes) -> tuple[int | None, Place | None]:
        """Return where the key's entry is or would go in the index, and the place of its value."""
        if self._pid != os.getpid():
            self._open()
        number, start = int.from_bytes(key[:8], "little"), 0
        for buckets in _LEVELS:
            position = (start + number % buckets) * _BUCKET
            bucket = os.pread(self._index, _BUCKET, position).ljust(_BUCKET, b"\0")
            for at in range(0, _BUCKET, _ENTRY.size):
                if bucket.startswith(key, at):
                    return position + at, Place(*_ENTRY.unpack_from(bucket, at)[1:])
                if bucket.startswith(_EMPTY, at):
                    return position + at, None
            start += buckets
        return None, None

    def _has_room(self, size: int, has_returned: bool) -> bool:
        used = os.fstat(self._values).st_size + 512 * os.fstat(self._index).st_blocks
        if self._unwatched >= _LOOK_EVERY:
            free = shutil.disk_usage(self.folder).free + used
            self._limit = int(free * FREE_SHARE if self.max_bytes is None else min(self.max_bytes, free * 0.9))
            self._unwatched = 0
        self._unwatched += size
        return used + size <= (self._limit if has_returned else min(self._limit, FIRST_SIGHT_BYTES))


_libc = ctypes.CDLL(None)
_libc.mmap.restype, _libc.mmap.argtypes = ctypes.c_ssize_t, [ctypes.c_ssize_t] * 6
_libc.munmap.argtypes = [ctypes.c_ssize_t] * 2
_mappings: set[int] = set()


def _private_pages(descriptor: int, offset: int, size: int) -> Any:
    """Map part of a file, copy-on-write. Python's `mmap` would hold a descriptor for each, and users keep many."""
    skipped, access = offset % mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE
    if (start := _libc.mmap(0, skipped + size, access, mmap.MAP_PRIVATE, descriptor, offset - skipped)) == -1:
        return None
    _mappings.add(start)
    pages = MEMORY.from_address(start + skipped)
    weakref.finalize(pages, _unmap, start, skipped + size).atexit = False
    return pages


def _unmap(start: int, size: int) -> None:
    _mappings.remove(start)
    _libc.munmap(start, size)


def _checksum(key: bytes, value: bytes | memoryview) -> int:
    return xxhash.xxh3_64_intdigest(value) ^ int.from_bytes(key[8:], "little")


def open_call_cache(cache: Cache, version: str | None, max_bytes: int | None, closing: ExitStack) -> CallCache:
    """Open the cache that a user's jobs on one machine share. The last one removes it, unless it has a version.

    Raise `SpeedtuneError` if its folder cannot be made.
    """
    name = f"calls-{keys.key_of([os.getuid(), socket.gethostname(), version])[:16]}"
    about = "Decoded files" + f", version {version}" * bool(version)
    held = closing.enter_context(cache.scratch(name, about, lasting=version is not None))
    held.path.chmod(0o700)
    closing.callback((calls := CallCache(held.path, max_bytes)).close)
    return calls
