"""The rule by which one setting beats another. The finals of a search and the tuner in a job both use it.

Two settings are measured in rounds, and compared within each round, where the machine's drift cancels. A gain is the
logarithm of the challenger's merit over the incumbent's.
"""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

ROUNDS = 5
"""A duel has this many rounds. One that is still open then may get as many again."""
LEAST_ROUNDS = 3
"""A duel that is decided after this many rounds ends there. One with a large gain ends a round sooner."""
PLAIN_GAIN = math.log(1.5)
_LEAST_GAIN, _LIKELY_GAIN, _LARGE_GAIN = math.log(1.03), math.log(1.1), math.log(4)
_T_LIMITS = {2: 15.9, 3: 4.85, 4: 3.48, 5: 3.0, 6: 2.76, 7: 2.61, 8: 2.52, 9: 2.45, 10: 2.4}
"""These are Student's t limits by number of rounds, at 2%, one-sided. Two tests then stay under 5% together."""


def gains_of(challenger: Sequence[float], incumbent: Sequence[float] | None = None) -> list[float]:
    """Return the gain of each round. With no incumbent, every gain is 0."""
    return [math.log(one / other) for one, other in zip(challenger, incumbent or challenger, strict=True)]


def is_decided(gains: Sequence[float]) -> bool:
    """Return whether these rounds are enough: one side is far ahead in each, or the challenger is ahead in none."""
    if gains and max(gains) <= -PLAIN_GAIN:
        return True
    if len(gains) < min(ROUNDS, LEAST_ROUNDS):
        return len(gains) == LEAST_ROUNDS - 1 and min(gains) >= _LARGE_GAIN
    return len(gains) >= ROUNDS or min(gains) >= PLAIN_GAIN or max(gains) <= _LEAST_GAIN


def is_open(gains: Sequence[float]) -> bool:
    """Return whether the challenger leads, but not by more than the noise."""
    return not beats(gains) and fmean(gains) > _LEAST_GAIN


def beats(gains: Sequence[float]) -> bool:
    """Return whether the challenger leads by more than the noise. With too few rounds to tell, a likely lead counts."""
    if len(gains) < ROUNDS:
        return fmean(gains) > _LIKELY_GAIN
    if min(gains) >= PLAIN_GAIN:
        return True
    return fmean(gains) > max(_LEAST_GAIN, _T_LIMITS[len(gains)] * stdev(gains) / math.sqrt(len(gains)))
