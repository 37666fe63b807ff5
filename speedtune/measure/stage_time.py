"""One stage's time, as it is stored and reported."""

from typing import TypedDict


class StageTime(TypedDict):
    name: str
    kind: str
    seconds: float
    """For one sample."""
    fixed: bool
    """Whether it is the same in every epoch."""
