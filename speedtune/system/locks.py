"""File locks, shared or exclusive, which the kernel frees when their holder dies."""

import fcntl
import math
import os
import time
from collections.abc import Callable
from pathlib import Path

from speedtune.system import deadline

POLL_SECONDS = 0.1


def _try(fd: int, kind: int) -> bool:
    try:
        fcntl.flock(fd, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


class Lock:
    def __init__(self, path: Path, *, on_wait: Callable[[], None] = lambda: None) -> None:
        self._path = path
        self._on_wait = on_wait
        self._fd: int | None = None
        self._owner = os.getpid()

    def acquire(self, *, shared: bool = False, wait: bool = True) -> bool:
        """Take the lock, or change its kind. False if it is taken and `wait` is off."""
        if self._fd is None:
            self._fd = self._open()
        kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
        if _try(self._fd, kind):
            return True
        if not wait:
            self.release()
            return False
        self._on_wait()
        if deadline.left() == math.inf:
            fcntl.flock(self._fd, kind)
            return True
        while not _try(self._fd, kind):
            if deadline.left() <= 0:
                self.release()
                raise deadline.OutOfTime("waiting for another process")
            time.sleep(POLL_SECONDS)
        return True

    def release(self) -> None:
        if self._fd is not None:
            # Forked workers share the descriptor: closing ours would not unlock, and they must not unlock for us.
            if os.getpid() == self._owner:
                fcntl.flock(self._fd, fcntl.LOCK_UN)
            os.close(self._fd)
            self._fd = None

    def _open(self) -> int:
        try:
            return os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        except OSError:
            # Another user's lock file, or a read-only disk: reading is enough to lock it.
            if not self._path.exists():
                raise
            return os.open(self._path, os.O_RDONLY)

    def __enter__(self) -> "Lock":
        self.acquire()
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()
