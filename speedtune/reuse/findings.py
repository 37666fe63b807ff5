"""What a probe has shown about a dataset: which of its work can be done once."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from speedtune.reuse.cut import Cut

FIXED, READS, TRANSFORMS = MEANS = "fixed", "reads", "transforms"
"""Each includes those after it."""


@dataclass(frozen=True)
class Findings:
    cuts: Mapping[str, Cut] = field(default_factory=dict)
    """By the kind of dataset."""
    why_no_cut: str | None = None
    reads: tuple[str, ...] = ()
    """The libraries whose reads can be remembered."""
    swaps: tuple[str, ...] = ()
    """The kinds of work that an engine can take over."""
    is_refused: bool = False
    """Set where even a dataset's reads and steps must be left as they are."""
    files: tuple[str, ...] = ()
    """Those that it holds open once it has been used."""
    holds_reads: bool = False
    """Whether it may keep what it reads from one sample to the next."""
    is_stateless: bool = False
    """Whether all that its code reads can be seen, and making batches changes none of it."""
    classes: Mapping[str, type] = field(default_factory=dict)
    """The containers in its values, by name."""
    reads_a_sample: float = 0.0
    seconds: float = 0.0
    """What the probe took."""

    @property
    def means(self) -> list[str]:
        """Those that are worth a trial, the likely fastest first."""
        return [FIXED] * bool(self.cuts) + [READS] * bool(self.reads) or [TRANSFORMS] * bool(self.swaps)


@dataclass(frozen=True)
class TrialTable:
    """A table as the job's later epochs would find it, though only part of an epoch has filled it."""

    folder: Path
    limit: int
    batches: list[np.ndarray] = field(default_factory=list)
    """Those that it holds, which stand in for the others. Empty where nothing has to."""
    share: float = 1.0
    """Of the samples, for how many the job will have room."""
    is_cold: bool = False
