"""Record a search's trials in an Optuna study that the dashboard can show and a later run can resume."""

import re
import statistics
import uuid
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import count
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.trial import FrozenTrial, TrialState

from speedtune.config import Config
from speedtune.search.proposer import ORDERED, parameters

# Ids are reused and the dashboard can rename a study, so ours is found by this attribute.
OURS = "speedtune"
INTERRUPTED = "interrupted; it does not count, and will be run again"


@dataclass(frozen=True)
class Trial:
    config: Config
    state: str
    """The state is "complete", "pruned" or "failed"."""
    rate: float | None = None
    reason: str | None = None
    startup: float = 0.0
    """The first batch took this many seconds."""
    setup: float = 0.0
    """A real job, which also has to convert, import and compile, needs this many seconds for its first batch."""
    seconds: float = 0.0
    """The trial itself took this many seconds."""
    run: str | None = None
    """The trial belongs to this run of a comparison."""
    cores: float = 0.0
    """The trial kept this many cores busy, on average."""


def usual_seconds(trials: Sequence[Trial]) -> float:
    return statistics.median([trial.seconds for trial in trials if trial.state == "complete"] or [0.0])


@contextmanager
def quiet_optuna() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)


class StudyLog:
    """The Optuna study of one search or comparison, and its finished trials."""

    def __init__(
        self,
        storage: optuna.storages.BaseStorage,
        key: str,
        title: str,
        choices: Mapping[str, list[Any]],
        *,
        fresh: bool,
        about: Mapping[str, Any],
    ) -> None:
        """Resume the newest study with this key, or start one. The caller must be the only one working on it."""
        self._storage = storage
        studies = storage.get_all_studies()
        ours = [study for study in studies if study.user_attrs.get(OURS, {}).get("key") == key]
        self._state = ours[-1].user_attrs[OURS] if ours else {}
        # A fresh search resumes only itself, after an interruption.
        resumable = ("running", "finished") if not fresh else ("running",) if self._state.get("fresh") else ()
        # A study that lacks one of these options cannot record the settings that have it.
        if self._state.get("status") in resumable and choices.keys() <= self._state["choices"].keys():
            self._study = optuna.load_study(study_name=ours[-1].study_name, storage=storage)
        else:
            stem = re.sub(r"\s+", " ", title)[:100]
            taken = {study.study_name for study in studies}
            for name in (name for number in count(1) if (name := f"{stem} #{number}") not in taken):
                with suppress(optuna.exceptions.DuplicatedStudyError):  # Another machine may have just taken it.
                    self._study = optuna.create_study(storage=storage, study_name=name, direction="maximize")
                    break
            self._study.set_metric_names(["samples/s"])
            self._state = {"key": key, "fresh": fresh, "choices": dict(choices), "token": uuid.uuid4().hex}
            for attribute, value in about.items():
                self._study.set_user_attr(attribute, value)
        self.set_status("running")
        self.name, self.token = self._study.study_name, self._state["token"]
        self._study_id = storage.get_study_id_from_name(self.name)
        # Optuna refuses a parameter whose choices change within a study, so they are fixed when it starts.
        self._choices: dict[str, list[Any]] = self._state["choices"]
        self.trials: list[Trial] = []
        for stored in self._study.get_trials(deepcopy=False):
            if not stored.state.is_finished():
                self._close(stored.number, TrialState.FAIL, None, {"reason": INTERRUPTED})
            elif counts(stored):
                self.trials.append(trial_of(stored))
        self._earlier_seconds = self._state.get("seconds", sum(trial.seconds for trial in self.trials))

    def can_hold(self, config: Config) -> bool:
        return all(value in self._choices.get(name, ()) for name, value in parameters(config).items())

    def seconds_with(self, seconds: float) -> float:
        """Return the total time spent on the study, given the `seconds` that the present run has taken."""
        return self._earlier_seconds + seconds

    def set_status(self, status: str, **facts: Any) -> None:
        self._state = {**self._state, **facts, "status": status, "updated": datetime.now(UTC).isoformat()}
        self._study.set_user_attr(OURS, self._state)

    def detail(self, config: Config, name: str) -> Any:
        """Return the named attribute of a trial of this setting, or None if there is none."""
        trials = filter(counts, self._study.get_trials(deepcopy=False))
        return next((each.user_attrs.get(name) for each in trials if trial_of(each).config == config), None)

    def note(self, name: str, value: Any) -> None:
        self._study.set_user_attr(name, value)

    def noted(self, name: str) -> Any:
        return self._study.user_attrs.get(name)

    def begin(self, config: Config, origin: str, run: str | None = None) -> int:
        params = parameters(config) | ({"run": run} if run else {})
        distributions: dict[str, BaseDistribution] = {
            name: CategoricalDistribution(self._choices[name]) for name in params
        }
        trial = optuna.trial.create_trial(
            state=TrialState.RUNNING, params=params, distributions=distributions, user_attrs={"origin": origin}
        )
        # `add_trial` is not used: it returns no number, and counting the trials reads them all.
        return self._storage.get_trial_number_from_id(self._storage.create_new_trial(self._study_id, trial))

    def end(self, number: int, trial: Trial, details: Mapping[str, Any]) -> None:
        state = {"complete": TrialState.COMPLETE, "pruned": TrialState.PRUNED, "failed": TrialState.FAIL}[trial.state]
        times = {"startup_s": trial.startup, "job_setup_s": trial.setup} if trial.rate else {}
        details = {**details, **{name: round(value, 3) for name, value in times.items()}}
        self._close(number, state, trial.rate, {**details, **({"reason": trial.reason} if trial.reason else {})})
        self.trials.append(trial)

    def interrupt(self, number: int) -> None:
        self._close(number, TrialState.FAIL, None, {"reason": INTERRUPTED})

    def _close(self, number: int, state: TrialState, rate: float | None, attributes: Mapping[str, Any]) -> None:
        trial_id = self._storage.get_trial_id_from_study_id_trial_number(self._study_id, number)
        for name, value in attributes.items():
            self._storage.set_trial_user_attr(trial_id, name, value)
        self._storage.set_trial_state_values(trial_id, state, None if rate is None else [rate])


def counts(stored: FrozenTrial) -> bool:
    """Return whether a trial has finished, and was neither interrupted nor added in the dashboard."""
    return stored.state.is_finished() and stored.user_attrs.get("reason") != INTERRUPTED and "library" in stored.params


def trial_of(stored: FrozenTrial) -> Trial:
    options, attributes = dict(stored.params), stored.user_attrs
    run = options.pop("run", None)
    config = Config(**{name: options.pop(name) for name in ("library", "layout", *ORDERED)}, options=options)
    state = {TrialState.COMPLETE: "complete", TrialState.PRUNED: "pruned"}.get(stored.state, "failed")
    times = attributes.get("startup_s", 0.0), attributes.get("job_setup_s", 0.0)
    seconds = stored.duration.total_seconds() if stored.duration else 0.0
    cores = attributes.get("cores_used", 0.0)
    return Trial(config, state, stored.value, attributes.get("reason"), *times, seconds, run, cores)
