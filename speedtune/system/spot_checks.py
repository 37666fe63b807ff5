"""Spot checks: now and then, what is kept is made again and compared."""

import math
import mmap
import time
from collections.abc import Iterator
from contextlib import contextmanager

SHARE = 0.01
"""Of a worker's time, for each kind of check, after the one with which each epoch begins."""
_MESSAGE_BYTES = 1024


class Alarm:
    """Why reuse has ended. The processes that are forked later share it."""

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, _MESSAGE_BYTES)

    def __bool__(self) -> bool:
        return bool(self._memory[0])

    def __str__(self) -> str:
        return self._memory[:].rstrip(b"\0").decode(errors="replace")

    def ring(self, reason: str) -> None:
        if not self:
            self._memory[:] = reason.encode(errors="replace")[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES, b"\0")


class SpotCheck:
    def __init__(self, share: float = SHARE) -> None:
        self._next, self.share = 0.0, share

    def reset(self) -> None:
        self._next = 0.0

    def postpone(self) -> None:
        self._next = math.inf

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._next

    @contextmanager
    def running(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._next = began + (time.monotonic() - began) / self.share
