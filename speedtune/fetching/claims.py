"""Let jobs with one seed take turns at a batch that fills the cache, so that one decodes it and the others read it."""

import fcntl
import os
import time
from collections import Counter
from contextlib import suppress

from speedtune.cache.lanes import OpenFile
from speedtune.fastpath.scope import Scope

_PATIENCE, _POLL = 2.0, 0.003
_TURNS_WITHOUT_GAIN = 3


class Claims:
    """One worker's claims. Each is a lock on a byte that stands for the batch's indices."""

    def __init__(self) -> None:
        self._is_filling, self._has_waited, self._fruitless = False, False, 0
        self._file: OpenFile | None = None

    def begin(self, scope: Scope, indices: list[int]) -> None:
        """Wait for a moment if another process is making this very batch."""
        self._has_waited, until = False, time.monotonic() + _PATIENCE
        if not scope.cache or not self._is_filling or self._fruitless >= _TURNS_WITHOUT_GAIN:
            return
        with suppress(OSError):
            self._file = OpenFile(scope.cache.folder / "claims", os.O_RDWR | os.O_CREAT)
            while not _take(self._file, hash(tuple(indices)) % 2**62):
                if time.monotonic() > until:
                    self._fruitless = _TURNS_WITHOUT_GAIN
                    return
                self._has_waited = True
                time.sleep(_POLL)

    def end(self, counts: Counter[str]) -> None:
        self._file = None
        self._fruitless += self._has_waited and counts["misses"] > counts["hits"]
        self._is_filling = bool(counts["stored"] or self._has_waited)


def _take(file: OpenFile, byte: int) -> bool:
    try:
        fcntl.lockf(file.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
    except (BlockingIOError, PermissionError):
        return False
    return True
