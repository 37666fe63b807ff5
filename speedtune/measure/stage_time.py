"""One stage's time, as it is stored and reported."""

from typing import TypedDict


class StageTime(TypedDict):
    name: str
    kind: str
    seconds: float  # This is the time for one sample.
    fixed: bool  # This says whether the stage's result is the same in every epoch.
