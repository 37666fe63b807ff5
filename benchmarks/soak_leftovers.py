"""The processes and shared memory that a run has left behind. Linux only."""

import ctypes
import os
import time
from contextlib import suppress
from pathlib import Path

import psutil

_SET_CHILD_SUBREAPER = 36
_own: list[psutil.Process] = []


def adopt_orphans() -> None:
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def spare_the_present_children() -> None:
    """Such as the tracker that multiprocessing starts for this process."""
    _own.extend(psutil.Process().children())


def orphans() -> list[psutil.Process]:
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    return [child for child in psutil.Process().children(recursive=True) if child not in _own]


def check_nothing_is_left(shared_before: set[str], log: Path) -> None:
    limit = time.monotonic() + 15
    while left := orphans() or set(os.listdir("/dev/shm")) - shared_before:
        if time.monotonic() > limit:
            shared_before.update(os.listdir("/dev/shm"))  # One leak must not fail every later run too.
            raise AssertionError(f"Left behind: {left}\n{log.read_text()}")
        time.sleep(0.02)
