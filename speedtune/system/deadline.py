"""Track the time that `timeout` leaves. Long-running work calls `check` as it goes."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from speedtune.errors import SpeedtuneError

_TO_WRAP_UP = 2.5

_end: ContextVar[float] = ContextVar("end", default=math.inf)


class OutOfTime(SpeedtuneError):
    def __init__(self, doing: str = "") -> None:
        super().__init__(doing)
        self.doing = doing
        """This names the work that was cut short, as in "waiting for a lock", if that is known."""


@contextmanager
def limited(seconds: float) -> Iterator[None]:
    """Set the deadline to `seconds` from now within the block. An inner limit cannot outlast an outer one."""
    token = _end.set(min(_end.get(), time.monotonic() + seconds))
    try:
        yield
    finally:
        _end.reset(token)


def for_work(timeout: float | None, began: float) -> float:
    """Return the seconds that a timeout leaves from now, less a little for ending the trials and storing the result."""
    return math.inf if timeout is None else began + timeout - min(_TO_WRAP_UP, timeout / 5) - time.monotonic()


def left() -> float:
    return _end.get() - time.monotonic()


def check(doing: str = "") -> None:
    if left() <= 0:
        raise OutOfTime(doing)
