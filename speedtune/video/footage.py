"""One video's entries in the call cache."""

import io
import os
import pickle
import stat
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import PosixPath
from typing import Any

import numpy as np

from speedtune.cache.calls import CallCache, key_of
from speedtune.fastpath.cached_calls import MISS, checked
from speedtune.fastpath.results import Packed, Stored
from speedtune.fastpath.scope import Scope, nearest_scope
from speedtune.fastpath.stamps import MOST_BYTES, Unknown, stamp_of
from speedtune.fastpath.values import Description

_SPAN = 256
"""Room in the cache is reserved for this many frames at a time."""
_UNRESERVED_SHARE = 1 / 8
_RESERVED = b"reserved"
_MATROSKA = b"\x1a\x45\xdf\xa3"
_DESCRIPTORS_SHARE = 1 / 16
_holding: "weakref.WeakSet[Source]" = weakref.WeakSet()


class Source:
    """A video's bytes, or its file, which is held open and known by its stamp, since it is too large to hash."""

    def __init__(self, given: Any) -> None:
        """Raise `Unknown` for all but MP4, AVI and Matroska. Other formats may name further files, or have no index."""
        self._data, self._descriptor, self._path = b"", -1, ""
        self.identity: Any = None
        if type(given).__module__ == "fsspec.implementations.local":
            given = vars(given).get("f")
        try:
            head = self._take(given)
        except (OSError, ValueError) as error:
            raise Unknown from error
        self.is_avi = head[8:12] == b"AVI "
        self.has_index = self.is_avi or head[4:8] in (b"ftyp", b"moov", b"mdat", b"wide")
        """Without a whole index, where a seek lands can depend on what has been read before."""
        if not self.has_index and not head.startswith(_MATROSKA):
            raise Unknown

    def _take(self, given: Any) -> bytes:
        kind = type(given)
        if kind in (io.BytesIO, io.BufferedReader, io.FileIO) and given.tell():
            raise Unknown
        if kind in (bytes, io.BytesIO) and len(data := given if kind is bytes else given.getvalue()) <= MOST_BYTES:
            self._data, self.identity = data, key_of("video", data)
            return data[:12]
        if kind is io.FileIO or (kind is io.BufferedReader and type(given.raw) is io.FileIO):
            self._descriptor = os.dup(given.fileno())
        elif kind in (str, np.str_, PosixPath) and stat.S_ISREG(os.stat(given).st_mode):
            self._path = str(given)
            self._descriptor = os.open(given, os.O_RDONLY)
        else:
            raise Unknown
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        _holding.add(self)
        if len(_holding) > _DESCRIPTORS_SHARE * os.sysconf("SC_OPEN_MAX"):
            raise Unknown
        self.identity = stamp_of(self._descriptor)
        return os.pread(self._descriptor, 12, 0)

    def is_unchanged(self) -> bool:
        with suppress(Unknown, OSError):
            return bool(self._data) or stamp_of(self._descriptor) == self.identity
        return False

    def again(self) -> Any:
        """Return what a reader can open to get this video, even if its file has been moved, replaced or deleted."""
        with suppress(OSError):
            if self._path and os.path.samestat(os.stat(self._path), os.fstat(self._descriptor)):
                return self._path
        return io.BytesIO(self._data) if self._data else f"/dev/fd/{self._descriptor}"


class Footage:
    """The notes and the pixels that are stored for one source and one reader's settings."""

    def __init__(self, feature: str, source: Source, settings: Any) -> None:
        self.feature, self.source = feature, source
        self._prefix = key_of((feature, source.identity, Description().of(settings)))
        self.length = 0
        """The video has this many frames, if that is known."""
        self.begin_visit()

    def begin_visit(self) -> None:
        """Mark a seek. Frames that are wanted in a later visit show how the job reads the video."""
        self._visit = os.urandom(8)

    def scope(self) -> Scope | None:
        """Return the scope whose cache may serve this video now."""
        scope = nearest_scope()
        return scope if scope and scope.cache and self.feature not in scope.off and self.source.is_unchanged() else None

    def _cache(self) -> CallCache | None:
        return scope.cache if (scope := self.scope()) else None

    def recall(self, name: Any) -> Any:
        """Return the small value that was noted under a name, or `MISS`."""
        stored = cache.read(key_of(name, self._prefix)) if (cache := self._cache()) else None
        return pickle.loads(stored) if stored else MISS

    def note(self, name: Any, value: Any) -> None:
        if cache := self._cache():
            cache.write(key_of(name, self._prefix), pickle.dumps(value), has_returned=True)

    def noted(self, name: Any, find: Callable[[], Any]) -> Any:
        """Return a note, which `find` makes if there is none."""
        if (value := self.recall(name)) is MISS:
            self.note(name, value := find())
        return value

    def load(self, name: Any) -> Any:
        """Return the pixels that are stored under a name, or `MISS`."""
        cache, key = self._cache(), key_of(("pixels", name), self._prefix)
        with suppress(Unknown):
            if cache and (header := cache.read(key)):
                return Stored(cache, header).load()
        return MISS

    def store(self, name: Any, index: int, value: Any) -> None:
        """Store the pixels of the frame with about this index, if there is room for them."""
        if not (scope := self.scope()) or not scope.cache:
            return
        scope.counts["misses"] += 1
        key = key_of(("pixels", name), self._prefix)
        with suppress(Unknown):
            packed = Packed(value, Description())
            has_returned = self._admits(scope.cache, key, index, packed.size)
            is_stored = has_returned is not None and packed.write(scope.cache, key, {}, 0, has_returned=has_returned)
            scope.has_stored(self.feature, is_stored)

    def _admits(self, cache: CallCache, key: bytes, index: int, size: int) -> bool | None:
        """Return None if a frame is not to be stored, or else whether it is likely to be wanted again.

        One missing frame costs a clip most of its time, so a little of every video is useless. Once a job wants other
        frames of a span than it did before, the span gets room for all its frames, or none.
        """
        span = key_of(("span", index // _SPAN), self._prefix)
        if (state := cache.read(span)) is None:
            cache.write(span, state := self._visit, has_returned=True)
        if state == self._visit:
            cache.write(key, b"", has_returned=True)
            return False if cache.used < _UNRESERVED_SHARE * cache.limit else None
        refused = b"refused" + cache.job  # A later job may have more room.
        if state not in (_RESERVED, refused) and cache.read(key) is None:
            rest = self.length - index // _SPAN * _SPAN
            state = _RESERVED if cache.reserve(size * (rest if 0 < rest < _SPAN else _SPAN)) else refused
            cache.write(span, state, has_returned=True)
        return None if state == refused else True

    def served(self, ours: Any, theirs: Callable[[], Any], frames: int = 1) -> Any:
        """Count a hit and return it. If a spot check is due, compare it with the library's result, and return that."""
        if (scope := self.scope()) is None:
            return ours
        scope.counts.update({self.feature: frames, "hits": frames})
        return checked(scope, self.feature, ours, theirs)
