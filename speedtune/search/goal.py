"""The objective of a search."""

from collections.abc import Callable
from dataclasses import dataclass

from speedtune.config import Config


@dataclass(frozen=True)
class Goal:
    may_win: Callable[[Config], bool] = lambda config: True
    samples: int | None = None
    """The whole job reads this many samples. None means a job so long that its start-up does not matter."""

    def merit(self, rate: float | None, setup: float) -> float:
        """Return the samples per second over the whole job, which first spends `setup` seconds."""
        if not rate or self.samples is None:
            return rate or 0.0
        return self.samples / (self.samples / rate + setup)
