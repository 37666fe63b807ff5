"""A stored study, read back for a report."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import optuna

from speedtune.errors import InputError, NotTunedError, unknown
from speedtune.search.study_log import OURS, Trial, counts, quiet_optuna, trial_of
from speedtune.store.database import Store
from speedtune.store.record import Record


@dataclass(frozen=True)
class StoredTrial:
    number: int
    trial: Trial
    details: dict[str, Any]


@dataclass(frozen=True)
class History:
    name: str
    facts: dict[str, Any]
    """The facts are the Optuna study's user attributes."""
    entries: list[StoredTrial]
    record: Record | None
    """The record is None for a comparison, and for a search that has not finished."""

    @property
    def updated(self) -> float:
        """The study last changed at this `time.time` value."""
        when = self.facts[OURS]["updated"] if OURS in self.facts else self.record and self.record.created
        return datetime.fromisoformat(str(when)).timestamp()

    @property
    def is_comparison(self) -> bool:
        return "comparison" in self.facts

    @property
    def runs(self) -> list[str]:
        """A comparison's runs are listed in display order. A search has none."""
        return self.facts[OURS]["choices"]["run"] if self.is_comparison else []

    @property
    def is_finished(self) -> bool:
        return self.record is not None or self.facts[OURS]["status"] == "finished"

    @property
    def left_out(self) -> dict[str, str]:
        return self.record.left_out if self.record else self.facts.get("left_out", {})


def read_history(store: Store, name: str | None = None, *, token: str | None = None) -> History:
    """Read a study, by default the one last worked on. A result whose study was deleted comes with no trials."""
    if not store.has_studies():
        raise NotTunedError(f"There are no studies in {store.name}. Run `speedtune optimize` first.")
    with quiet_optuna(), store.studies(create=False) as storage:
        studies = _ours(storage)
        if token is None and name is not None:
            token = _token_of(name, studies, store)
        found = next((study for study in studies if token in (None, study.user_attrs[OURS]["token"])), None)
        token = found.user_attrs[OURS]["token"] if found else token
        record = next((record for record in store.each_result() if token in (None, record.token)), None)
        if found is None:
            if record is None:
                raise NotTunedError(f"There are no studies in {store.name}. Run `speedtune optimize` first.")
            return History(record.study, {"dataset": record.dataset}, [], record)
        trials = optuna.load_study(study_name=found.study_name, storage=storage).get_trials(deepcopy=False)
    entries = [StoredTrial(stored.number, trial_of(stored), stored.user_attrs) for stored in trials if counts(stored)]
    return History(found.study_name, found.user_attrs, entries, record)


def _ours(storage: optuna.storages.BaseStorage) -> list[Any]:
    """Return speedtune's studies, the most recently updated first."""
    studies = [study for study in storage.get_all_studies() if "token" in study.user_attrs.get(OURS, {})]
    return sorted(studies, key=lambda study: study.user_attrs[OURS]["updated"], reverse=True)


def comparisons(store: Store) -> list[dict[str, Any]]:
    if not store.has_studies():
        return []
    with quiet_optuna(), store.studies(create=False) as storage:
        found = [(study.study_name, study.user_attrs) for study in _ours(storage) if "comparison" in study.user_attrs]
    return [
        {"study": name, "dataset": facts["dataset"], "updated": facts[OURS]["updated"], "status": facts[OURS]["status"]}
        for name, facts in found
    ]


def forget_studies(store: Store, names: Sequence[str]) -> list[str]:
    """Delete these studies and their results, and return their full names. Delete nothing if any name is unknown."""
    if not store.has_studies():
        raise InputError(f"There are no studies in {store.name}.")
    with quiet_optuna(), store.studies(create=False) as storage:
        studies = _ours(storage)
        known = {record.token: record.study for record in store.each_result()}
        known |= {study.user_attrs[OURS]["token"]: study.study_name for study in studies}
        tokens = list(dict.fromkeys(_token_of(name, studies, store) for name in names))
        for token in tokens:
            store.forget(token)
            for study in (each for each in studies if each.user_attrs[OURS]["token"] == token):
                optuna.delete_study(study_name=study.study_name, storage=storage)
    return [known[token] for token in tokens]


def _token_of(name: str, studies: list[Any], store: Store) -> str:
    """Return a study's token. A name without its number, as given to `name=`, means the newest of that name."""
    tokens = {study.study_name: study.user_attrs[OURS]["token"] for study in studies}
    for record in store.each_result():
        tokens.setdefault(record.study, record.token)
    if not tokens:
        raise InputError(f"There are no studies in {store.name}.")
    if token := tokens.get(name) or next((tokens[each] for each in tokens if each.rpartition(" #")[0] == name), None):
        return token
    raise unknown("study", name, tokens)
