"""Decide which of a dataset's results earn their room in the call cache.

Nothing that a running job uses is evicted, since that is useless under shuffling. So the choice is made on entry.
"""

from collections import deque
from functools import cached_property

from speedtune.cache.calls import FIRST_SIGHT_BYTES, CallCache
from speedtune.system.machine import free_memory

_LEAST_GAIN = 1.5
"""Making a value must take this many times as long as reading it from the disk. Lesser differences count as noise."""
_LEAST_OFFERS, _MOST_OFFERS = 16, 256
_MEMORY_SHARE, _SURELY_FITS = 0.8, 2**26
_SLOWEST_DISK = 1e-8
"""A value that saves this many seconds for each byte is worth reading even from a slow disk."""


class Admission:
    """What one process has learnt of a dataset's results."""

    def __init__(self, rows: int = 0) -> None:
        """The dataset lists `rows` samples, if that is known."""
        self._rows, self._reach, self._samples = rows, 0, 0
        self._offers: deque[tuple[float, int]] = deque(maxlen=_MOST_OFFERS)
        self._offered, self._count, self._least_worth = 0, 0, 0.0
        self.source_bytes = 0
        """The samples so far have read this much of their files."""

    def refusal(self, cache: CallCache, size: int, seconds: float, *, has_returned: bool) -> str | None:
        """Return the reason not to store a result that took `seconds` to make, if there is one."""
        worth = seconds / max(1, size)
        self._offers.append((worth, size))
        self._offered, self._count = self._offered + size, self._count + 1
        if not has_returned and self._offered / self._count * self._rows > 2 * FIRST_SIGHT_BYTES:
            return "first-pass"
        if worth < _LEAST_GAIN * cache.cold.seconds_a_byte:
            return "slow-disk"
        if worth < self._least_worth:
            return "no-room"
        return "memory" if worth < _SLOWEST_DISK and self._crowds_out_the_source(cache.used + size) else None

    def _crowds_out_the_source(self, size: int) -> bool:
        source = self.source_bytes * self._reach / max(1, self._samples)
        return size > _SURELY_FITS and source < self._memory < source + size

    @cached_property
    def _memory(self) -> float:
        return _MEMORY_SHARE * free_memory()

    def end_batch(self, cache: CallCache, indices: list[int]) -> None:
        """Find the least worth at which the results that are still missing would just fill the cache."""
        self._samples, self._reach = self._samples + len(indices), max(self._reach, max(indices) + 1)
        demand, self._least_worth = self._offered * self._reach / self._samples, 0.0
        if len(self._offers) >= _LEAST_OFFERS and demand > cache.limit:
            room = sum(size for _, size in self._offers) * cache.limit / demand
            for worth, size in sorted(self._offers, reverse=True):
                self._least_worth = worth / _LEAST_GAIN
                if (room := room - size) < 0:
                    break
