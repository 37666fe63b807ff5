"""Time each stage by sampling the stack."""

import signal
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from speedtune.measure.stage_labels import Label, stage_of

_TICK = 0.0007


class Profiler:
    """A sampling profiler. It takes over SIGALRM, so it must run only in speedtune's own processes."""

    def __init__(self) -> None:
        self.seconds: dict[Label, float] = defaultdict(float)
        self.overhead = self._last = self._worked = 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        signal.signal(signal.SIGALRM, self._tick)
        signal.siginterrupt(signal.SIGALRM, False)
        self._last, self._worked = time.perf_counter(), time.process_time()
        signal.setitimer(signal.ITIMER_REAL, _TICK)
        try:
            yield
        finally:
            signal.signal(signal.SIGALRM, signal.SIG_IGN)
            signal.setitimer(signal.ITIMER_REAL, 0)

    def _tick(self, number: int, frame: FrameType | None) -> None:
        """Charge all the time since the last tick to the current stage, since a call into C delays the signal."""
        now, label = time.perf_counter(), stage_of(frame)
        is_waiting = time.process_time() - self._worked < (now - self._last) / 2  # A tick does not delay a wait.
        ended = time.perf_counter()
        if label:
            self.seconds[label] += (ended if is_waiting else now) - self._last
        self.overhead += 0.0 if is_waiting else ended - now
        self._last, self._worked = ended, time.process_time()
        signal.setitimer(signal.ITIMER_REAL, _TICK)
