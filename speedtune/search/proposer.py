"""Choose the next setting to measure.

Left alone, Optuna's TPE sampler repeats points, proposes settings that do not exist, and returns to those that failed.
So it works on a study of its own in memory, where a failure is the worst score, and each of its proposals is moved to
the nearest setting that has not been tried.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from speedtune.config import REUSE, Config

ORDERED = ("batch_size", "num_workers", "prefetch")
_WEIGHTS = {"library": 8.0, "layout": 8.0, REUSE: 4.0}


def parameters(config: Config) -> dict[str, Any]:
    return {name: getattr(config, name) for name in ("library", "layout", *ORDERED)} | dict(config.options)


def _point(config: Config) -> dict[str, Any]:
    """Return a setting's parameters for the sampler. Unlike other options, an absent `reuse` is a choice of its own."""
    return {REUSE: "none"} | parameters(config)


def choices_in(settings: Iterable[Config], of: Callable[[Config], dict[str, Any]] = parameters) -> dict[str, list[Any]]:
    found: dict[str, dict[Any, None]] = {}
    for config in settings:
        for name, value in of(config).items():
            found.setdefault(name, {})[value] = None
    return {name: sorted(values) if name in ORDERED else list(values) for name, values in found.items()}


def nearest(wanted: dict[str, Any], settings: Sequence[Config]) -> Config:
    def distance(config: Config) -> float:
        total = 0.0
        for name, value in _point(config).items():
            if name in ORDERED:
                total += abs(math.log2((value + 1) / (wanted[name] + 1))) / (2 if name == "prefetch" else 1)
            elif wanted.get(name, value) != value:
                total += _WEIGHTS.get(name, 1.0)
        return total

    return min(settings, key=distance)


class Proposer:
    """A wrapper of Optuna's TPE sampler that proposes only untried settings."""

    def __init__(self, settings: Sequence[Config], seed: int | None) -> None:
        self._choices = choices_in(settings, _point if any(REUSE in each.options for each in settings) else parameters)
        self._distributions: dict[str, BaseDistribution] = {
            name: IntDistribution(0, len(values) - 1) if name in ORDERED else CategoricalDistribution(values)
            for name, values in self._choices.items()
        }
        sampler = optuna.samplers.TPESampler(n_startup_trials=4, seed=None if seed is None else seed % 2**32)
        self._study = optuna.create_study(direction="maximize", sampler=sampler)

    def tell(self, config: Config, rate: float | None) -> None:
        given = _point(config)
        point = {name: given.get(name, values[0]) for name, values in self._choices.items()}
        if all(value in self._choices[name] for name, value in point.items()):
            point |= {name: self._choices[name].index(point[name]) for name in ORDERED}
            trial = optuna.trial.create_trial(params=point, distributions=self._distributions, value=rate or 0.0)
            self._study.add_trial(trial)

    def ask(self, untried: Sequence[Config]) -> Config:
        trial = self._study.ask(self._distributions)
        self._study.tell(trial, state=optuna.trial.TrialState.FAIL)  # TPE ignores this; `tell` adds the real point.
        return nearest(trial.params | {name: self._choices[name][trial.params[name]] for name in ORDERED}, untried)
