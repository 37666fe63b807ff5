"""Time each stage by sampling the stack, and tell by tracing which stages come before the first random draw."""

import signal
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from speedtune.measure.stages import Label, stage_of
from speedtune.reuse.draws import Draws, all_generators
from speedtune.system.patches import Patches

_TICK = 0.0007


class Profiler:
    """It takes the process's timer signal, and so is only for one of our own."""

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
        """A tick waits for a call into C to return, so it stands for all the time since the last."""
        now, label = time.perf_counter(), stage_of(frame)
        is_waiting = time.process_time() - self._worked < (now - self._last) / 2  # which this tick has not held up
        ended = time.perf_counter()
        if label:
            self.seconds[label] += (ended if is_waiting else now) - self._last
        self.overhead += 0.0 if is_waiting else ended - now
        self._last, self._worked = ended, time.process_time()
        signal.setitimer(signal.ITIMER_REAL, _TICK)


class DrawTracer:
    def __init__(self) -> None:
        self._draws = Draws(all_generators())
        self._patches = Patches([self._draws.hooks()])
        self._is_fixed: dict[Label, bool] = {}

    def is_fixed(self, label: Label) -> bool:
        """A file's content is the same wherever it is read. A batch has other samples each time."""
        if label.kind in ("read", "decode", "collate", "transfer"):
            return label.kind in ("read", "decode")
        return self._is_fixed.get(label, all(self._is_fixed.values()))

    def trace(self, make_a_sample: Callable[[], object], seconds: float) -> None:
        state, until = self._draws.state(), time.monotonic() + seconds
        current, has_drawn = None, False

        def leave() -> None:
            nonlocal has_drawn
            has_drawn = has_drawn or self._draws.state() != state
            if current:
                self._is_fixed[current] = self._is_fixed.get(current, True) and not has_drawn

        def on_event(frame: FrameType, event: str, argument: Any) -> Any:
            nonlocal current
            if time.monotonic() > until:
                sys.settrace(None)
            elif (label := stage_of(frame)) != current:
                leave()
                current = label
            return on_event

        with self._patches.applied():
            sys.settrace(on_event)
            try:
                make_a_sample()
            finally:
                sys.settrace(None)
        leave()
