"""Spend the trials: the baseline, a probe of each library and layout, earlier winners, then the sampler's choices."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from speedtune.config import COMPILED, ENGINE, Config
from speedtune.measure.runner import TrialRunner, decodes_on_the_cpu
from speedtune.planning.candidates import Candidates
from speedtune.planning.plans import fallback_for
from speedtune.search.attempt import admit, attempt, outcome
from speedtune.search.goal import Goal
from speedtune.search.out_of_memory import is_ruled_out
from speedtune.search.proposer import Proposer, nearest, parameters
from speedtune.search.study_log import StudyLog, Trial, usual_seconds
from speedtune.system import deadline
from speedtune.system.log import logger
from speedtune.system.machine import node_cores
from speedtune.system.progress import progress
from speedtune.system.units import show_rate

_CLEAR_LOSER, _LOSING_PROBE = 0.6, 0.3
"""A trial below this share of the best is stopped early. A probe's share is lower, as its setting is only a guess."""
_HOPELESS = 0.4
"""The sampler skips a library and layout whose every trial is below this share of the best."""
_BUSY = 0.8
"""A trial that used this share of the cores, its start included, was limited by them."""
_BETTER_LIBRARY = 2.0
"""Another library can be at most this many times faster than such a trial, if both decode and augment alike."""
_SHARE_FOR_FINALS, _RUNS_FOR_FINALS = 0.35, 40
"""Under a timeout, the finals are left this share of the time or this many runs, whichever is less."""
_SHARE_FOR_A_START = 2 / 3
"""One layout's conversion and compilation may take this share of the search's remaining time."""


class Search:
    """The search phase, which chooses settings, runs their trials, and drops those that cannot win."""

    def __init__(
        self, candidates: Candidates, runner: TrialRunner, log: StudyLog, seed: int | None, goal: Goal
    ) -> None:
        self._candidates, self._runner, self._log, self._goal = candidates, runner, log, goal
        self._proposer = Proposer([*candidates.settings, candidates.baseline], seed)
        for trial in log.trials:
            self._proposer.tell(trial.config, self._merit(trial))
        tried = {trial.config for trial in log.trials}
        self._sizes = sorted({config.batch_size for config in candidates.settings})
        everything = dict.fromkeys([candidates.baseline, *candidates.settings])
        self._untried = [config for config in everything if config not in tried and log.can_hold(config)]
        self._drop_what_cannot_fit()
        self.timed_out = False

    def run(self, total: int, earlier_winners: Sequence[Config]) -> None:
        trials = self._log.trials
        total = min(total, len(trials) + len(self._untried))
        if trials:
            logger.info(f"Resuming the study {self._log.name!r} after {len(trials)} trials")
        proposals, share = self._proposals(earlier_winners), _SHARE_FOR_FINALS * deadline.left()
        try:
            with progress("Searching", total, plain=False) as advance:
                while len(trials) < total and (proposal := next(proposals, None)):
                    reserved = min(share, _RUNS_FOR_FINALS * usual_seconds(trials)) if self._has_an_answer else 0.0
                    with deadline.limited(deadline.left() - reserved):
                        advance(len(trials))
                        if not self._cannot_win(*proposal) and self._starts_in_time(proposal[0]):
                            trial = self._try(*proposal)
                            logger.info(f"Trial {len(trials)}/{total}: {outcome(trial)}")
        except deadline.OutOfTime:
            self.timed_out = True
            logger.info(f"The timeout ends the search after {len(trials)} of {total} trials")

    @property
    def _has_an_answer(self) -> bool:
        return any(trial.rate and self._goal.may_win(trial.config) for trial in self._log.trials)

    def _cannot_win(self, config: Config, origin: str) -> bool:
        """Return True for a hopeless setting, and drop it before conversion. With `epochs`, a quick start may win."""
        rivals = [trial for trial in self._log.trials if trial.rate and self._goal.may_win(trial.config)]
        if origin in ("baseline", "plain") or self._goal.samples is not None or not rivals:
            return False
        leader, candidates = max(rivals, key=self._merit), self._candidates
        best, limit = leader.rate or 0.0, partial(self._best_possible, self._decoding_limit(leader.config))
        if limit(config) >= best:
            return False
        kept = {replace(each, batch_size=size) for each in self._plain_ones() for size in self._sizes} - {config}
        self._untried = [each for each in self._untried if each in kept or limit(each) >= best]
        candidates.skipped["encoded and source"] = (
            f"decoding every image limits them to {show_rate(limit(config))} samples/s, "
            f"and a trial had reached {show_rate(best)}"
        )
        return True

    def _best_possible(self, measured: float, config: Config) -> float:
        return min(self._runner.best_possible(config), measured if _decodes_for_an_engine(config) else math.inf)

    def _decoding_limit(self, leader: Config) -> float:
        """Cap the rate of compiled settings that decode every epoch, if one was CPU-bound and a decoded copy leads."""
        trials = [trial for trial in self._log.trials if trial.rate and _decodes_for_an_engine(trial.config)]
        if leader.layout != "decoded" or not any(map(_is_busy, trials)):
            return math.inf
        return _BETTER_LIBRARY * max(trial.rate or 0.0 for trial in trials)

    def _plain_ones(self) -> list[Config]:
        """Return the plain `DataLoader` settings most likely to beat the baseline, for users who want no dependency."""
        plain = self._candidates.baseline
        plain = (
            replace(plain, options={**plain.options, "persistent": True}) if "persistent" in plain.options else plain
        )
        baselines = [trial for trial in self._log.trials if self._candidates.is_baseline(trial.config)]
        if plain.num_workers and any(map(_is_busy, baselines)):
            return [plain]
        more = max(2, 2 * plain.num_workers)
        return [plain, replace(plain, num_workers=more, prefetch=plain.prefetch or 2)]

    def _starts_in_time(self, config: Config) -> bool:
        """Admit a setting. If that fails or takes too long, drop it and every setting that is left out with it."""
        candidates = self._candidates
        try:
            with deadline.limited(deadline.left() * (_SHARE_FOR_A_START if self._has_an_answer else 1)):
                if admit(config, candidates, self._runner):
                    return True
        except deadline.OutOfTime:
            if deadline.left() < usual_seconds(self._log.trials) or deadline.left() <= 0:
                raise
            candidates.leave_out(config, "converting and starting it would take too much of the timeout")
        self._untried = [
            each for each in self._untried if each.library != config.library or not candidates.is_left_out(each)
        ]
        return False

    def _proposals(self, earlier_winners: Sequence[Config]) -> Iterator[tuple[Config, str]]:
        candidates, trials = self._candidates, self._log.trials
        first_of_each = len({probe.library for probe in candidates.probes})
        related = [
            config for config in earlier_winners if any(each.library == config.library for each in candidates.probes)
        ]
        # Where time is short, for the job or for us, a setting that needs no conversion must not wait for its turn.
        is_hurried = self._goal.samples is not None or deadline.left() < math.inf
        in_place = [probe for probe in candidates.probes if probe.layout == "source" and is_hurried]
        planned = [
            (candidates.baseline, "baseline"),
            *((probe, "probe") for probe in in_place[:1]),
            *((probe, "probe") for probe in candidates.probes[:first_of_each]),
            *((nearest(parameters(config), candidates.settings), "earlier winner") for config in related),
            *((probe, "probe") for probe in candidates.probes[first_of_each:]),
        ]
        for config, origin in planned:
            yield from ((each, origin) for each in self._until_one_fits(config, is_baseline=origin == "baseline"))
            if candidates.is_left_out(config) and not candidates.is_left_out(fallback := fallback_for(config)):
                self._allow(fallback)
                yield from ((each, origin) for each in self._until_one_fits(fallback, is_baseline=False))
        if not any(trial.rate or trial.state == "pruned" for trial in trials):
            return  # The job itself is at fault, and more trials would only wait out more hangs.
        # The summary shows the best at each batch size, so the leader so far tries them all.
        leader = max(trials, key=self._merit).config
        for size in self._sizes:
            if (config := replace(leader, batch_size=size)) in self._untried:
                yield config, "probe"
        size = max(trials, key=self._merit).config.batch_size
        plain = (replace(config, batch_size=size) for config in self._plain_ones())
        yield from ((config, "plain") for config in plain if config in self._untried)
        while self._untried:
            yield self._proposer.ask(self._promising() or self._untried), "sampler"

    def _allow(self, fallback: Config) -> None:
        """Add a fallback from outside the search space, for a setting whose engine cannot be used."""
        if fallback not in self._candidates.settings and self._log.can_hold(fallback):
            self._candidates.settings.append(fallback)
            self._untried += [fallback] * all(trial.config != fallback for trial in self._log.trials)

    def _promising(self) -> list[Config]:
        """Return the untried settings, except those whose library and layout were far behind in every trial."""
        bests: dict[object, float] = {}
        for trial in (trial for trial in self._log.trials if not self._candidates.is_baseline(trial.config)):
            group = trial.config.library, trial.config.layout
            bests[group] = max(bests.get(group, 0.0), self._merit(trial))
        least = _HOPELESS * max(bests.values(), default=0.0)
        return [config for config in self._untried if bests.get((config.library, config.layout), least) >= least]

    def _until_one_fits(self, config: Config, *, is_baseline: bool) -> Iterator[Config]:
        """Yield the setting, and then the same at each smaller batch size for as long as memory runs out."""
        trials = self._log.trials
        for size in [config.batch_size, *(size for size in reversed(self._sizes) if size < config.batch_size)]:
            smaller = replace(config, batch_size=size)
            is_new = smaller not in self._untried and all(trial.config != smaller for trial in trials)
            if is_baseline and is_new and not is_ruled_out(smaller, trials):  # It may lie outside the space.
                self._untried.append(smaller)
            if smaller in self._untried:
                yield smaller
            if not is_ruled_out(smaller, trials):
                return

    def _drop_what_cannot_fit(self) -> None:
        trials = self._log.trials
        if not all(trial.rate for trial in trials):
            self._untried = [config for config in self._untried if not is_ruled_out(config, trials)]

    def _merit(self, trial: Trial) -> float:
        return self._goal.merit(trial.rate, trial.setup)

    def _try(self, config: Config, origin: str) -> Trial:
        may_count = self._candidates.is_baseline if origin == "plain" else self._goal.may_win
        best = max((self._merit(trial) for trial in self._log.trials if may_count(trial.config)), default=0.0)
        floor = best * {"baseline": 0.0, "probe": _LOSING_PROBE}.get(origin, _CLEAR_LOSER)
        brief = origin == "plain" and best < _HOPELESS * max(map(self._merit, self._log.trials))
        trial = attempt(self._runner, self._log, config, origin, floor=floor, brief=brief)
        self._untried.remove(config)
        if not trial.rate:
            self._drop_what_cannot_fit()
        self._proposer.tell(config, self._merit(trial))
        return trial


def _is_busy(trial: Trial) -> bool:
    return trial.cores >= _BUSY * node_cores()


def _decodes_for_an_engine(config: Config) -> bool:
    return config.options.get(ENGINE) == COMPILED and decodes_on_the_cpu(config)
