"""How much of a wait for a batch the training really lost. A GPU or a prefetching thread's consumer may have work."""

import sys
import threading
from contextlib import suppress
from functools import cache, wraps
from time import perf_counter
from typing import Any

import torch

from speedtune.fastpath.patches import exchange


class DeviceWatch:
    """The time for which the GPU was idle while the host waited. It only asks the stream, and never waits for it."""

    def __init__(self) -> None:
        self._stream: Any = None
        self._drained: Any = None
        self._pending: tuple[Any, Any] | None = None
        self._owed = 0.0

    def asked(self) -> None:
        self._stream = self._drained = None
        if torch.cuda.is_initialized():
            with suppress(RuntimeError, AssertionError):
                if (stream := _stream()) is not None and not stream.query():
                    self._stream = stream
                    self._drained = _event_on(stream)

    def idle(self, waited: float, step: float) -> float:
        """Return the idle part of a wait that has just ended, in a step that took `step` seconds in all.

        If the queue ran dry during the wait, two events time the gap. That is known by the next step, and counts then.
        """
        idle = waited
        with suppress(RuntimeError, AssertionError):
            if self._pending and self._pending[1].query():
                self._owed, self._pending = self._owed + self._pending[0].elapsed_time(self._pending[1]) / 1000, None
            if self._stream is not None and not self._stream.query():
                idle = 0.0
            elif self._drained is not None:
                self._pending, idle = (self._drained, _event_on(self._stream)), 0.0
        paid = min(self._owed, step - idle)
        self._owed -= paid
        return idle + paid


def _stream() -> Any:
    """Return the stream of a GPU that this process uses. Asking another would give it a context there."""
    devices = [torch.cuda.current_device(), *range(torch.cuda.device_count())]
    device = next((each for each in devices if torch.cuda.memory_reserved(each)), None)
    if device is None:
        return None
    with torch.cuda.device(device):  # Asking a stream that is being captured as a graph would spoil the capture.
        return None if torch.cuda.is_current_stream_capturing() else torch.cuda.current_stream()


def _event_on(stream: Any) -> Any:
    (event := torch.cuda.Event(enable_timing=True)).record(stream)
    return event


class _MainThread:
    """The seconds for which the main thread has been blocked on a queue, a future or an event."""

    def __init__(self) -> None:
        self.blocked, self.since, self.producers = 0.0, 0.0, set[int]()
        self._wait = wait = threading.Condition.wait
        main = threading.main_thread().ident

        @wraps(wait)
        def timed(condition: Any, timeout: float | None = None) -> bool:
            if threading.get_ident() != main:
                if sys._getframe(1).f_code.co_name == "put":  # Its queue is full, so another thread consumes.
                    self.producers.add(threading.get_ident())
                return wait(condition, timeout)
            if (outer := sys._getframe(1).f_back) and outer.f_code.co_qualname == "Thread.start":
                return wait(condition, timeout)
            self.since = perf_counter()
            try:
                return wait(condition, timeout)
            finally:
                self.blocked, self.since = self.blocked + perf_counter() - self.since, 0.0

        self._timed = timed
        exchange(threading.Condition, "wait", wait, timed)

    def undo(self) -> None:
        exchange(threading.Condition, "wait", self._timed, self._wait)


_main_thread = cache(_MainThread)


class ConsumerWatch:
    """The time for which the main thread waited, while another thread fetches its batches."""

    def __init__(self) -> None:
        self._counted: float | None = None
        self._has_stopped = False

    def stop(self) -> None:
        self._has_stopped = True
        if _main_thread.cache_info().currsize:
            _main_thread().undo()
            _main_thread.cache_clear()

    def idle(self, waited: float) -> float:
        if self._has_stopped or threading.current_thread() is threading.main_thread():
            return waited
        main = _main_thread()
        before, self._counted = self._counted, main.blocked + (perf_counter() - since if (since := main.since) else 0)
        # A main thread that has never waited may not be the consumer: the training itself may be on this thread.
        if before is None or not (main.blocked or threading.get_ident() in main.producers):
            return waited
        return max(0.0, min(waited, self._counted - before))
