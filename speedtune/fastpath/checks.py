"""Schedule spot checks, in which a fast call is also run through the original library and the results are compared."""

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
    """The schedule of spot checks. `due` may be in shared memory, so that short-lived workers share one schedule."""

    def __init__(
        self, due: MutableSequence[float] | None = None, *, always: bool = False, tolerance: float = 0
    ) -> None:
        self._due = [float("inf")] * len(KINDS) if due is None else due
        self.always, self.tolerance = always, tolerance

    def is_due(self, kind: int) -> bool:
        return self.always or monotonic() >= self._due[kind]

    @contextmanager
    def checking(self, kind: int) -> Iterator[None]:
        """Time a check, and delay the next one of its kind in proportion."""
        began = monotonic()
        self._due[kind] = began + _LEAST_GAP
        yield
        self.has_checked(kind, monotonic() - began)

    def has_checked(self, kind: int, seconds: float) -> None:
        self._due[kind] = monotonic() + max(_LEAST_GAP, seconds / _SHARE)

    def agree(self, ours: Any, theirs: Any) -> bool:
        """Return whether two uint8 buffers are equal, or their mean difference is within the user's tolerance."""
        one, other = np.frombuffer(ours, np.uint8), np.frombuffer(theirs, np.uint8)
        if one.shape != other.shape or not self.tolerance:
            return np.array_equal(one, other)
        return bool(np.abs(one.astype(np.int16) - other).mean() <= self.tolerance)
