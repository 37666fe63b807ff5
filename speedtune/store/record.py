"""A finished search, as it is stored. It stands on its own, since the dashboard can delete the study behind it."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypedDict

from speedtune.cache.description import Entry
from speedtune.config import Config, as_dict
from speedtune.errors import InputError
from speedtune.identity.workload import Likeness, Workload
from speedtune.measure.stage_time import StageTime

FORMAT_VERSION = 1
_NOISY_SPREAD = 0.15


class Cost(TypedDict):
    """Of a full copy."""

    bytes: int
    seconds: float
    remote: bool


class Reused(TypedDict):
    """What can be done once of the user's own dataset, and what the winner makes of that."""

    means: str | None
    """It is the winner's option `reuse`."""
    bytes: int
    share: float
    """Of the samples, for how many there is room."""
    first_epoch_rate: float | None
    max_disk: int | None


@dataclass(frozen=True)
class Score:
    config: Config
    rates: list[float]
    """Samples per second: one for a trial, and one a round for a finalist."""

    @property
    def rate(self) -> float:
        return statistics.fmean(self.rates)

    @property
    def spread(self) -> float:
        """The standard deviation between rounds, as a share of the rate."""
        return statistics.stdev(self.rates) / self.rate if len(self.rates) > 1 else 0.0

    def ratios(self, other: "Score") -> list[float]:
        """Round by round, so that the machine's drift cancels."""
        return [own / theirs for own, theirs in zip(self.rates, other.rates, strict=False)]


@dataclass(frozen=True)
class Record:
    workload: Workload
    request_key: str
    """The workload and every argument of the search: the same call has the same key."""
    name: str | None
    created: str
    study: str
    dataset: str
    named: str | None
    """The named dataset that it is, or stands in for."""
    stand_in: str | None
    pipeline: str
    arguments: dict[str, str]
    """What to pass to `load_best`, as Python source. The data has the key ''."""
    winner: Score
    baseline: Score | None
    """At the winner's batch size. None if it failed."""
    by_library: list[Score]
    by_batch_size: list[Score]
    left_out: dict[str, str]
    trials: dict[str, int]
    """How many ended in each way."""
    pixel_difference: float | None
    """None where the winner runs the user's own code as it is."""
    sample_bytes: int
    copy: str | None
    copy_bytes: int
    versions: dict[str, str]
    """Of the libraries that were usable then."""
    notes: list[str] = field(default_factory=list)
    own_baseline: bool = False
    """Whether the baseline is the user's own `DataLoader`."""
    opened_in: float = 0.0
    """Seconds to index and filter the data."""
    first_batch: float = 0.0
    """The winner's seconds from there to its first batch."""
    copy_seconds: float = 0.0
    costs: dict[str, Cost] = field(default_factory=dict)
    """For the entries of `by_library` that need a copy."""
    sample: int | None = None
    """How many samples the trials read, if not all. The copy's figures are then estimates, and it is yet to be made."""
    condition: str | None = None
    """Where the winner's data came from: the page cache ('warm'), the disk ('cold') or a bucket ('remote')."""
    scaling: list[float] = field(default_factory=list)
    """With several ranks: the winner's rate over its rate with one, round by round."""
    token: str = ""
    """Also on its study, whose name the dashboard can change."""
    ceiling: list[float] = field(default_factory=list)
    """The step's samples per second on one kept batch of the winner's size, round by round."""
    epochs: int | None = None
    library_seconds: float = 0.0
    """To import and compile the winner's library."""
    baseline_first_batch: float = 0.0
    timing: dict[str, float] = field(default_factory=dict)
    """Seconds. 'search' is this run's search and finals, of which a loader ran for 'loading', and conversion and first
    starts took 'setup'. 'tuning' is all that was spent on the study, less a conversion that the job can use."""
    other_load: float = 0.0
    """Cores that other programs used meanwhile."""
    timed_out: bool = False
    confirmed: bool = True
    """False where the timeout cut the finals short."""
    baseline_may_win: bool = True
    epoch_samples: int | None = None
    waiting: dict[str, float] = field(default_factory=dict)
    """For 'winner' and 'baseline': the share of the time spent asking for a batch, where the finals measured it."""
    reuse: Reused | None = None
    """None unless the dataset is the user's own, and its work may be reused."""
    max_disk: int | None = None
    stages: dict[str, list[StageTime]] = field(default_factory=dict)
    """For 'baseline' and 'winner'. The winner has none where it runs the same pipeline."""
    plain: Score | None = None
    """A plain `DataLoader` that was faster than the baseline."""
    plain_batches: str = "batch_size"
    """Or 'batch_sampler', or 'none' for `batch_size=None`."""
    copy_family: str | None = None
    search_key: str = ""
    """Of the search's arguments, without the workload."""
    likeness: dict[str, Any] = field(default_factory=dict)
    """As `Likeness` has it."""
    near: str | None = None
    """Where a short check stood in for a search: the study whose winner it confirmed."""
    in_a_job: bool = False
    """Whether its trials were windows of a job's own steps."""
    device: str | None = None
    """With its number, which the workload leaves out. None where several ranks were timed."""

    def without_reuse(self) -> "Record | None":
        """With the baseline in place of a winner that reuses, since no other setting was measured as well."""
        if not (self.reuse and self.reuse["means"]):
            return self
        if self.baseline is None:
            return None
        stages = {"baseline": self.stages.get("baseline", [])}
        note = "The winner reuses your Dataset's work, so this is the baseline. tune(reuse=False) tries other settings."
        own = {"first_batch": self.baseline_first_batch, "waiting": {}, "by_library": [], "by_batch_size": []}
        unused = {
            "reuse": None,
            "copy": None,
            "copy_family": None,
            "copy_bytes": 0,
            "copy_seconds": 0.0,
            "pixel_difference": None,
        }
        return replace(self, winner=self.baseline, notes=[*self.notes, note], stages=stages, **own, **unused)  # type: ignore[arg-type]

    @property
    def speedup(self) -> float | None:
        return self.winner.rate / self.baseline.rate if self.baseline else None

    @property
    def spread(self) -> float:
        return max(score.spread for score in (self.winner, self.baseline) if score)

    @property
    def is_noisy(self) -> bool:
        return self.spread >= _NOISY_SPREAD

    @property
    def best_plain(self) -> Score | None:
        return self.plain or self.baseline

    @property
    def dataloader_kwargs(self) -> dict[str, Any] | None:
        if self.best_plain is None:
            return None
        config, sizes = self.best_plain.config, {"batch_sampler": {}, "none": {"batch_size": None}}
        kwargs: dict[str, Any] = {**sizes.get(self.plain_batches, {"batch_size": config.batch_size})}
        kwargs["num_workers"] = config.num_workers
        if config.num_workers:
            kwargs |= {
                "prefetch_factor": config.prefetch,
                "persistent_workers": config.options.get("persistent", False),
            }
        return kwargs | ({"pin_memory": True} if config.options.get("pin_memory") else {})

    def essentials_against(self, wanted: Mapping[str, Any], other: Likeness) -> tuple[Workload, dict[str, Any]]:
        """Its workload and the wanted fields, both without what cannot affect speed if both sides know that."""
        if not (self.likeness and other.essentials):
            return self.workload, dict(wanted)
        fields = {name: other.essentials.get(name, value) for name, value in wanted.items()}
        return replace(self.workload, **self.likeness["essentials"]), fields

    def has_the_essentials(self, wanted: Mapping[str, Any], other: Likeness) -> bool:
        return Workload.has(*self.essentials_against(wanted, other))

    def uses_copy(self, entry: Entry) -> bool:
        """What is no library's copy, such as kept work or an index, goes by the name of its data."""
        if entry.lineage.family:
            return entry.name == self.copy or entry.lineage.family == self.copy_family
        return entry.name == self.copy or entry.about.startswith((f"{self.dataset}:", f"{self.dataset},"))

    def to_json(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION, **{name: _plain(value) for name, value in vars(self).items()}}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Record":
        if stored["version"] > FORMAT_VERSION:
            raise InputError("The store holds a result from a newer speedtune. Upgrade to read it.")
        # A later release may add fields within a format, and share its store with this one.
        values = {each.name: stored[each.name] for each in fields(cls) if each.name in stored}
        values["workload"] = Workload(**values["workload"])
        for name in values.keys() & {"winner", "baseline", "plain"}:
            values[name] = values[name] and _score(values[name])
        for name in ("by_library", "by_batch_size"):
            values[name] = list(map(_score, values[name]))
        if "stages" not in stored and (parts := stored.get("breakdown")):  # Such a result has only each kind's time.
            values["stages"] = {
                "baseline": [StageTime(name=kind, kind=kind, seconds=each, fixed=False) for kind, each in parts.items()]
            }
        return cls(**values)


def _plain(value: Any) -> Any:
    if isinstance(value, Score):
        return {"config": as_dict(value.config), "rates": value.rates}
    if isinstance(value, list):
        return list(map(_plain, value))
    return value.to_json() if isinstance(value, Workload) else value


def _score(stored: dict[str, Any]) -> Score:
    return Score(Config(**stored["config"]), stored["rates"])
