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
    bytes: int
    seconds: float
    remote: bool


class Reused(TypedDict):
    """The work of the user's own dataset that can be done just once, and how the winner reuses it."""

    means: str | None
    """This holds the winner's `reuse` option."""
    bytes: int
    share: float
    """The cache has room for this share of the samples."""
    first_epoch_rate: float | None
    max_disk: int | None


@dataclass(frozen=True)
class Score:
    config: Config
    rates: list[float]
    """The rates are in samples per second: one for a trial, and one per round for a finalist."""

    @property
    def rate(self) -> float:
        return statistics.fmean(self.rates)

    @property
    def spread(self) -> float:
        """The spread is the standard deviation between rounds, as a share of the rate."""
        return statistics.stdev(self.rates) / self.rate if len(self.rates) > 1 else 0.0

    def ratios(self, other: "Score") -> list[float]:
        """Return this score's rates over the other's, round by round, so that the machine's drift cancels."""
        return [own / theirs for own, theirs in zip(self.rates, other.rates, strict=False)]


@dataclass(frozen=True)
class Record:
    """The stored result of one search."""

    workload: Workload
    request_key: str
    """The key covers the workload and every argument of the search, so the same call has the same key."""
    name: str | None
    created: str
    study: str
    dataset: str
    named: str | None
    """This is the named dataset that the data is, or stands in for."""
    stand_in: str | None
    pipeline: str
    arguments: dict[str, str]
    """These are the arguments for `load_best`, as Python source. The data has the key ''."""
    winner: Score
    baseline: Score | None
    """The baseline is measured at the winner's batch size, and is None if it failed."""
    by_library: list[Score]
    by_batch_size: list[Score]
    left_out: dict[str, str]
    trials: dict[str, int]
    """This counts the trials by outcome."""
    pixel_difference: float | None
    """The difference is None if the winner runs the user's own code unchanged."""
    sample_bytes: int
    copy: str | None
    copy_bytes: int
    versions: dict[str, str]
    """The versions cover the libraries that were usable during the search."""
    notes: list[str] = field(default_factory=list)
    own_baseline: bool = False
    """This is true if the baseline is the user's own `DataLoader`."""
    opened_in: float = 0.0
    first_batch: float = 0.0
    """Indexing and filtering took `opened_in` seconds, and the winner's first batch took `first_batch` more."""
    copy_seconds: float = 0.0
    costs: dict[str, Cost] = field(default_factory=dict)
    """Each entry of `by_library` that needs a copy has the cost of a full copy here."""
    sample: int | None = None
    """The trials read this many samples, if not all. The copy is then yet to be made, and its figures are estimates."""
    condition: str | None = None
    """The winner's data came from the page cache ('warm'), the disk ('cold') or a bucket ('remote')."""
    scaling: list[float] = field(default_factory=list)
    """With several ranks, this holds the winner's rate over its rate with one rank, round by round."""
    token: str = ""
    """The study carries the same token, since the dashboard can change the study's name."""
    ceiling: list[float] = field(default_factory=list)
    """The ceiling is the step's samples per second on one repeated batch of the winner's size, round by round."""
    epochs: int | None = None
    library_seconds: float = 0.0
    """Importing and compiling the winner's library took this long."""
    baseline_first_batch: float = 0.0
    timing: dict[str, float] = field(default_factory=dict)
    """In seconds, 'search' is this run's search and finals, of which loaders ran for 'loading', and conversion and
    first starts took 'setup'. 'tuning' is all that was spent on the study, less a conversion that the job can use."""
    other_load: float = 0.0
    """Other programs used this many cores during tuning."""
    timed_out: bool = False
    confirmed: bool = True
    """A result is unconfirmed if the timeout cut the finals short."""
    baseline_may_win: bool = True
    epoch_samples: int | None = None
    waiting: dict[str, float] = field(default_factory=dict)
    """This gives the share of time that 'winner' and 'baseline' waited for a batch, where the finals measured it."""
    reuse: Reused | None = None
    """This is None unless the dataset is the user's own, and its work may be reused."""
    max_disk: int | None = None
    stages: dict[str, list[StageTime]] = field(default_factory=dict)
    """Stages are timed for 'baseline' and 'winner'. The winner has none if it runs the same pipeline."""
    plain: Score | None = None
    """This scores a plain `DataLoader` that was faster than the baseline."""
    plain_batches: str = "batch_size"
    """The plain loader batches by 'batch_size', by 'batch_sampler', or 'none' for `batch_size=None`."""
    copy_family: str | None = None
    search_key: str = ""
    """The key covers the search's arguments, without the workload."""
    likeness: dict[str, Any] = field(default_factory=dict)
    """The dict holds the fields of a `Likeness`."""
    near: str | None = None
    """If a short check replaced the search, this names the study whose winner it confirmed."""
    in_a_job: bool = False
    """This is true if the trials were windows of a job's own training steps."""
    device: str | None = None
    """The device includes its index, which the workload omits. It is None if several ranks were timed."""

    def without_reuse(self) -> "Record | None":
        """Replace a winner that reuses work with the baseline, the only other well-measured setting, or return None."""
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
        """Return the workload and the wanted fields, without what cannot affect speed if both sides record that."""
        if not (self.likeness and other.essentials):
            return self.workload, dict(wanted)
        fields = {name: other.essentials.get(name, value) for name, value in wanted.items()}
        return replace(self.workload, **self.likeness["essentials"]), fields

    def has_the_essentials(self, wanted: Mapping[str, Any], other: Likeness) -> bool:
        return Workload.has(*self.essentials_against(wanted, other))

    def uses_copy(self, entry: Entry) -> bool:
        """Return whether this result uses an entry. If it is no library's copy, such as an index, match by dataset."""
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
        if "stages" not in stored and (parts := stored.get("breakdown")):  # It has one time per kind of stage.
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
