"""A study's trials, gathered by setting."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import fmean

from speedtune.config import Config
from speedtune.search.history import History, StoredTrial

PLAIN = "plain DataLoader"


@dataclass
class Cell:
    """One setting in one run, with each of its measurements."""

    config: Config
    rates: list[float] = field(default_factory=list)
    memory_mb: int = 0
    first_batches: list[float] = field(default_factory=list)
    """Each measurement took this many seconds to deliver its first batch."""

    @property
    def rate(self) -> float:
        return fmean(self.rates)

    @property
    def library(self) -> str:
        """The label is the library's name, but a plain `DataLoader` is told apart from speedtune's use of torch."""
        return PLAIN if self.config.options.get("transform") == "sample" else self.config.library


def cells_of(entries: Iterable[StoredTrial]) -> list[Cell]:
    """Group the trials that have a rate by setting, fastest first."""
    cells: dict[Config, Cell] = {}
    for entry in entries:
        if entry.trial.rate:
            cell = cells.setdefault(entry.trial.config, Cell(entry.trial.config))
            cell.rates.append(entry.trial.rate)
            cell.first_batches.append(entry.trial.startup)
            cell.memory_mb = max(cell.memory_mb, entry.details.get("memory_mb", 0))
    return sorted(cells.values(), key=lambda cell: -cell.rate)


def by_library(cells: Iterable[Cell]) -> dict[str, list[Cell]]:
    groups: dict[str, list[Cell]] = {}
    for cell in cells:
        groups.setdefault(cell.library, []).append(cell)
    return groups


def by_run(history: History) -> dict[str, list[StoredTrial]]:
    """Group a study's trials by run. A search has a single run, whose name is empty."""
    runs: dict[str, list[StoredTrial]] = {run: [] for run in history.runs}
    for entry in history.entries:
        runs.setdefault(entry.trial.run or "", []).append(entry)
    return {run: entries for run, entries in runs.items() if entries}
