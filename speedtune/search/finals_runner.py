import math
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from speedtune.config import Config
from speedtune.measure.meter import Reading
from speedtune.measure.process.client import Fault
from speedtune.measure.runner import TrialRunner
from speedtune.planning.candidates import Candidates
from speedtune.search import finals, winner
from speedtune.search.attempt import admit
from speedtune.search.goal import Goal
from speedtune.search.out_of_memory import is_ruled_out
from speedtune.search.study_log import Trial, usual_seconds
from speedtune.store.record import Score
from speedtune.system import deadline
from speedtune.system.log import logger
from speedtune.system.progress import progress
from speedtune.system.units import show_seconds

_HEAT_RUNS_A_TRIAL = 0.6
_LEAST_HEAT_RUNS = 6
_CEILING_ROUNDS = range(0, winner.ROUNDS, 2)
_LONG_SECONDS = 120
_FAR_BEHIND = 0.5
"""A baseline below this share of the challenger in the search gets brief runs."""


@dataclass(frozen=True)
class Decision:
    winner: Score
    baseline: Score | None
    first_batches: dict[Config, float]
    """Each setting took this many seconds to deliver its first batch."""
    waiting: dict[Config, float]
    """Each setting spent this share of its time waiting for batches. The dict is empty if the duel had no round."""
    ceiling: list[float]
    confirmed: bool = True
    """A result is unconfirmed if the deadline cut the duel short. With no whole round, the figures are the search's."""

    @classmethod
    def of(cls, best: Config, baseline: Config, readings: dict[Config, list[Reading]]) -> "Decision":
        """Summarise each setting's readings. A baseline that failed has none."""
        scores = {config: Score(config, [each.rate for each in found]) for config, found in readings.items()}
        starts = {config: statistics.median(each.startup for each in found) for config, found in readings.items()}
        waiting = {config: statistics.median(each.waiting for each in found) for config, found in readings.items()}
        return cls(scores[best], scores.get(baseline), starts, waiting, [])


class FinalsRunner:
    """Run the heats and the duel as trials, within the time that is left."""

    def __init__(
        self, candidates: Candidates, runner: TrialRunner, trials: list[Trial], goal: Goal, has_step: bool
    ) -> None:
        self._candidates, self._runner, self._trials, self._goal = candidates, runner, trials, goal
        self._has_step = has_step
        self._failed = {trial.config for trial in trials if trial.state == "failed"}
        self._readings: dict[Config, list[Reading]] = defaultdict(list)

    def decide(self) -> Decision | None:
        """Run the finals and return the decision, or None if no eligible setting can be measured."""
        while left := {config: merit for config, merit in self._merits().items() if config not in self._failed}:
            if (challenger := self._heats(finals.entrants(left))) and (decision := self._duel(challenger)):
                return decision
            if challenger:
                self._failed.add(challenger)
        return None

    def _merits(self) -> dict[Config, float]:
        candidates, trials, usable = self._candidates, self._trials, set(self._candidates.settings)
        merits = {
            trial.config: self._goal.merit(trial.rate, trial.setup)
            for trial in trials
            if trial.rate and (trial.config in usable or candidates.is_baseline(trial.config))
            if self._goal.may_win(trial.config)
        }
        # With too few trials to reach anything that the user asked for, a probe stands in.
        tried = {trial.config for trial in trials}
        untried = [probe for probe in candidates.probes if probe not in tried and not is_ruled_out(probe, trials)]
        return merits or dict.fromkeys([probe for probe in untried if not candidates.is_left_out(probe)][:1], 1.0)

    def _heats(self, entered: dict[Config, float]) -> Config | None:
        if len(entered) == 1:
            return next(iter(entered))
        runs = max(_LEAST_HEAT_RUNS, round(_HEAT_RUNS_A_TRIAL * len(self._trials)))
        self._warn_if_long("heats", runs)
        for_the_duel = 3 * winner.ROUNDS * usual_seconds(self._trials)
        with (
            deadline.limited(deadline.left() - for_the_duel),
            self._measuring("Heats, in runs", runs, entered) as measure,
        ):
            return finals.heats(entered, measure, runs)

    def _duel(self, challenger: Config) -> Decision | None:
        baseline, ceiling = self._candidates.baseline_at(challenger.batch_size), list[float]()

        def time_the_step(number: int) -> None:
            if self._has_step and number in _CEILING_ROUNDS:
                with suppress(Fault):
                    ceiling.append(self._runner.measure(challenger, part="step", brief=True)[0].rate)

        self._readings.clear()
        may_lose = self._goal.may_win(baseline)
        runs = winner.ROUNDS * len({challenger, baseline})
        self._warn_if_long("finals", runs + self._has_step * len(_CEILING_ROUNDS))
        rates = {trial.config: trial.rate for trial in self._trials if trial.rate}
        plain = rates.get(baseline) or rates.get(self._candidates.baseline, math.inf)  # Or use another batch size.
        is_far_behind = plain < _FAR_BEHIND * rates.get(challenger, 0.0)
        with self._measuring("Finals, in runs, until decided", runs, [baseline] * is_far_behind) as measure:
            merits = finals.duel(challenger, baseline, measure, may_extend=may_lose, after_round=time_the_step)
        if not merits:
            return None
        readings = {config: self._readings[config][: len(each)] for config, each in merits.items()}
        confirmed = winner.is_decided(winner.gains_of(*merits.values()))
        if not (has_a_round := bool(merits[challenger])):
            # A probe that stood in has no trial, but may have run in the round that was cut short.
            readings = {config: each for config in merits if (each := self._readings[config])}
            searched = [trial for trial in self._trials if trial.rate and trial.config in merits]
            merits = {config: [self._merit(config, each[0])] for config, each in readings.items()}
            for trial in searched:
                readings[trial.config] = [Reading(trial.rate or 0.0, trial.startup, 0.0)]
                merits[trial.config] = [self._goal.merit(trial.rate, trial.setup)]
            if challenger not in merits:
                return None
        gains = winner.gains_of(merits[challenger], merits.get(baseline))
        loses = may_lose and baseline in merits and not winner.beats(gains)
        decision = Decision.of(baseline if loses else challenger, baseline, readings)
        return replace(decision, ceiling=ceiling, confirmed=confirmed, waiting=decision.waiting if has_a_round else {})

    def _merit(self, config: Config, reading: Reading) -> float:
        return self._goal.merit(reading.rate, self._runner.job_setup(config, reading.rate) + reading.startup)

    def _warn_if_long(self, stage: str, runs: int) -> None:
        if _LONG_SECONDS < (seconds := runs * usual_seconds(self._trials)) < deadline.left():
            logger.info(
                f"The {stage} take {runs} more runs, about {show_seconds(seconds)}. timeout= (--timeout) bounds that."
            )

    @contextmanager
    def _measuring(self, title: str, total: int, brief: Collection[Config]) -> Iterator[finals.Measure]:
        done, runner = 0, self._runner

        def measure(config: Config) -> float | None:
            nonlocal done
            advance(min(done, total - 1))
            done += 1
            if (
                config not in self._failed
                and not runner.why_too_big(config)
                and admit(config, self._candidates, runner)
            ):
                try:
                    self._readings[config].append(reading := runner.measure(config, brief=config in brief)[0])
                    return self._merit(config, reading)
                except Fault as fault:
                    logger.info(f"Dropped from the finals: {config}: {fault}")
            self._failed.add(config)
            return None

        with progress(title, total) as advance:
            yield measure
