"""Find how many batches make one cycle of the job, as under gradient accumulation."""

import statistics
from collections import deque

from speedtune.run.windows import Step, longest_usual

_GATHERING = 1e-3
"""A loop that spends less than this between batches only gathers them, and may do all its work later."""
_LONGEST_CYCLE, _PATIENCE, _LONGEST_SECONDS = 256, 10.0, 30.0


class Cycles:
    """The rhythm of one loader's long steps."""

    def __init__(self) -> None:
        self.length, self._count, self._seconds, self._is_known = 1, 0, 0.0, False
        self._recent, self._long = deque[float](maxlen=64), deque[tuple[int, float]](maxlen=3)
        self._usual = 0.0

    @property
    def is_open(self) -> bool:
        """The loop may still be gathering its first cycle, so its rate is not known yet."""
        is_early = self._count < _LONGEST_CYCLE and self._seconds < _PATIENCE
        return is_early and not self._is_known and self._usual < _GATHERING

    def end_epoch(self) -> None:
        self._is_known |= not self._long
        self._long.clear()

    def add(self, step: Step) -> bool:
        """Take note of a step, and return whether that has changed the length."""
        self._count, self._seconds, before = self._count + 1, self._seconds + step.waited + step.away, self.length
        self._recent.append(step.away)
        if self._count < 64 or self._count % 16 == 0:
            self._usual = statistics.median_low(self._recent)
        if step.away > longest_usual(self._usual):
            self._long.append((self._count, self._seconds))
            gaps = [later[0] - earlier[0] for earlier, later in zip(self._long, list(self._long)[1:], strict=False)]
            is_regular = len(set(gaps)) == 1 and (len(gaps) > 1 or self._usual < _GATHERING)
            if is_regular and gaps[0] <= _LONGEST_CYCLE and self._seconds - self._long[-2][1] < _LONGEST_SECONDS:
                self.length, self._is_known = gaps[0], True
        return self.length != before
