"""File locks, shared or exclusive, which the kernel frees when their holder dies."""

import errno
import fcntl
import math
import os
import socket
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from speedtune.system import deadline

POLL_SECONDS = 0.1
NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
"""These errors mean that a file system has no locks, as with Lustre when it is mounted without `flock`."""


def node_locks() -> Path:
    """Return a lock folder for all users of this node. It avoids TMPDIR, which differs between a cluster's jobs."""
    folder = Path("/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir()) / "speedtune.locks"
    with suppress(FileExistsError):
        folder.mkdir()
        folder.chmod(0o1777)
    return folder


def stand_in_for(path: Path) -> Path:
    """Return a fallback for a file that cannot be locked. Its lock holds for this node only."""
    return node_locks() / xxh3_64_hexdigest(os.fsencode(path))


def open_for_locking(path: Path) -> int:
    try:
        file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    except OSError:
        # It may be another user's lock file, or on a read-only disk.
        if not path.exists():
            raise
        return os.open(path, os.O_RDONLY)
    with suppress(OSError):
        os.fchmod(file, path.parent.stat().st_mode & 0o666)  # On NFS, an exclusive lock needs write permission.
    return file


def _try(fd: int, kind: int) -> bool:
    try:
        fcntl.flock(fd, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


class Lock:
    """A lock on a file, which falls back to a node-local lock if the file cannot be locked."""

    def __init__(self, path: Path, *, on_wait: Callable[[], None] = lambda: None) -> None:
        self._path = path
        self._on_wait = on_wait
        self._fd: int | None = None
        self._owner = os.getpid()
        self.scope = ""
        """The scope is empty unless the lock excludes only some processes. It then differs between the others."""

    def acquire(self, *, shared: bool = False, wait: bool = True) -> bool:
        """Take the lock, or change its kind. Return False if another process holds it and `wait` is off."""
        if self._fd is None:
            self._fd = open_for_locking(self._path)
        try:
            return self._take(self._fd, fcntl.LOCK_SH if shared else fcntl.LOCK_EX, wait)
        except OSError as error:
            self.release()
            if error.errno not in (*NO_LOCKS, errno.EBADF):
                raise
            if error.errno == errno.EBADF and not wait:  # The file's owner may hold the lock.
                return False
        if self.scope:
            self.scope += f"-{os.getpid()}"
            return True
        self._path, self.scope = stand_in_for(self._path), f"-{xxh3_64_hexdigest(socket.gethostname().encode())[:8]}"
        return self.acquire(shared=shared, wait=wait)

    def _take(self, fd: int, kind: int, wait: bool) -> bool:
        if _try(fd, kind):
            return True
        if not wait:
            self.release()
            return False
        self._on_wait()
        if deadline.left() == math.inf:
            fcntl.flock(fd, kind)
            return True
        while not _try(fd, kind):
            if deadline.left() <= 0:
                self.release()
                raise deadline.OutOfTime("waiting for another process")
            time.sleep(POLL_SECONDS)
        return True

    def release(self) -> None:
        if self._fd is not None:
            # Forked workers share the descriptor: closing ours would not unlock, and they must not unlock for us.
            if os.getpid() == self._owner:
                with suppress(OSError):
                    fcntl.flock(self._fd, fcntl.LOCK_UN)
            os.close(self._fd)
            self._fd = None

    def __enter__(self) -> "Lock":
        self.acquire()
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()
