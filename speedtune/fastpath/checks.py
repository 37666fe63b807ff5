"""Decide which calls are also made the library's way, to check our own code."""

from collections.abc import Iterator, MutableSequence
from contextlib import contextmanager
from time import monotonic
from typing import Any

import numpy as np

PIXELS, READS, DRAWS = KINDS = range(3)
_SHARE = 0.003
"""Each kind of check takes this share of the time."""
_LEAST_GAP = 0.05


class Checks:
    """The schedule of spot checks. `due` may be shared memory, so that workers which live briefly take turns."""

    def __init__(
        self, due: MutableSequence[float] | None = None, *, always: bool = False, tolerance: float = 0
    ) -> None:
        self._due = [float("inf")] * len(KINDS) if due is None else due
        self.always, self.tolerance = always, tolerance

    def is_due(self, kind: int) -> bool:
        return self.always or monotonic() >= self._due[kind]

    @contextmanager
    def checking(self, kind: int) -> Iterator[None]:
        """Time a check, and put the next one off in proportion."""
        began = monotonic()
        self._due[kind] = began + _LEAST_GAP
        yield
        self._due[kind] = began + max(_LEAST_GAP, (monotonic() - began) / _SHARE)

    def agree(self, ours: Any, theirs: Any) -> bool:
        """Compare two runs of levels. They must be equal, unless the user has given a tolerance."""
        one, other = np.frombuffer(ours, np.uint8), np.frombuffer(theirs, np.uint8)
        if one.shape != other.shape or not self.tolerance:
            return np.array_equal(one, other)
        return bool(np.abs(one.astype(np.int16) - other).mean() <= self.tolerance)
