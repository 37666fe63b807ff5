"""Open, read and decode a batch's files on threads, before the user's code asks for them.

The threads run none of the user's code. What they have read is used only if the file is unchanged when it is asked for.
"""

import builtins
import io
import os
import stat
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from time import thread_time
from typing import Any, NamedTuple

import numpy as np

from speedtune.fastpath.jpeg import decode_whole
from speedtune.fastpath.stamps import MOST_BYTES, Unknown, stamp_of

_MOST_BYTES_AHEAD = MOST_BYTES // 16


class Fetched(NamedTuple):
    file: Any
    stamp: tuple[int, ...]
    data: bytes
    levels: np.ndarray | None
    seconds: float


def _fetch(path: str, decodes: bool) -> Fetched | None:
    with suppress(OSError, ValueError, Unknown, MemoryError):
        status = os.stat(path)
        if stat.S_ISREG(status.st_mode) and 0 < status.st_size <= _MOST_BYTES_AHEAD:
            file = io.open(path, "rb")  # noqa: SIM115, UP020
            try:
                stamp, data, began = stamp_of(file.fileno()), file.read(), thread_time()
                return Fetched(file, stamp, data, decode_whole(data) if decodes else None, thread_time() - began)
            except BaseException:
                file.close()
                raise
    return None


class ReadAhead:
    """The reads of one batch. At most two files for each thread are held at a time."""

    def __init__(self, paths: Iterable[str], threads: int, *, decodes: bool) -> None:
        self._waiting, self._window, self._decodes = deque(paths), 2 * threads, decodes
        self._pool = ThreadPoolExecutor(threads, "speedtune read")
        self._started: dict[str, Future[Fetched | None]] = {}
        self._last: Fetched | None = None
        self._start_more()

    def _start_more(self) -> None:
        with suppress(RuntimeError):  # The system may refuse a thread.
            while self._waiting and len(self._started) < self._window:
                path = self._waiting.popleft()
                self._started[path] = self._pool.submit(_fetch, path, self._decodes)

    def take(self, path: str) -> Fetched | None:
        """Return a file that has been read. The caller must close it."""
        if (started := self._started.pop(path, None)) is None:
            return None
        self._start_more()
        self._last = fetched = started.result()
        if fetched:
            with suppress(OSError, Unknown):
                if stamp_of(path) == fetched.stamp and builtins.open is io.open:
                    return fetched
            fetched.file.close()
        return None

    def levels_of(self, data: bytes) -> tuple[np.ndarray | None, float]:
        """Return the pixels of the file that was taken last, if it has these bytes, and the seconds that they took."""
        last, self._last = self._last, None
        return (last.levels, last.seconds) if last and last.data == data else (None, 0.0)

    def close(self) -> None:
        """End the threads, so that none is alive when the job next forks."""
        self._pool.shutdown(cancel_futures=True)
        for started in self._started.values():
            if not started.cancelled() and (fetched := started.result()):
                fetched.file.close()
        self._started, self._last = {}, None
