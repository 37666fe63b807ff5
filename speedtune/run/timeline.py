"""A loader's samples and waiting over the course of the job, in a bounded number of stretches."""

from speedtune.run.windows import Step

_MOST_STRETCHES = 240


class Timeline:
    def __init__(self) -> None:
        self.stretches: list[list[float]] = []
        """Each has its samples, its seconds, the seconds of waiting, and the samples made on the fast path."""
        self._least, self._steps = 0.5, 0

    def add(self, step: Step, cycle: int, *, is_fast: bool) -> None:
        if not self.stretches or (self.stretches[-1][1] >= self._least and self._steps % cycle == 0):
            if len(self.stretches) >= _MOST_STRETCHES:
                pairs = zip(self.stretches[::2], self.stretches[1::2], strict=True)
                self.stretches = [list(map(sum, zip(*pair, strict=True))) for pair in pairs]
                self._least *= 2
            self.stretches.append([0.0] * 4)
            self._steps = 0
        self._steps += 1
        parts = step.samples, step.waited + step.away, step.waited, step.samples * is_fast
        self.stretches[-1] = [sum(pair) for pair in zip(self.stretches[-1], parts, strict=True)]
