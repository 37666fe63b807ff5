"""Spend the trials: the baseline, a probe of each library and layout, earlier winners, then the sampler's choices."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from speedtune.config import Config
from speedtune.errors import SpeedtuneError, UnsupportedError
from speedtune.libraries.registry import pixel_route
from speedtune.measure.lab import Lab, OverBudget
from speedtune.measure.process import Fault
from speedtune.progress import progress, say
from speedtune.search.field import Field
from speedtune.search.journal import Journal, Trial
from speedtune.search.memory import OVER_BUDGET, is_ruled_out
from speedtune.search.proposer import Proposer, nearest, parameters
from speedtune.units import show_rate

_CLEAR_LOSER = 0.5
"""A trial below this share of the best at its batch size is stopped early."""


class Search:
    def __init__(self, field: Field, lab: Lab, journal: Journal, seed: int | None) -> None:
        self._field, self._lab, self._journal = field, lab, journal
        self._proposer = Proposer([*field.settings, field.baseline], seed)
        for trial in journal.trials:
            self._proposer.tell(trial.config, trial.rate)
        tried = {trial.config for trial in journal.trials}
        self._sizes = sorted({config.batch_size for config in field.settings})
        everything = dict.fromkeys([field.baseline, *field.settings])
        self._untried = [config for config in everything if config not in tried and journal.can_hold(config)]
        self._drop_what_cannot_fit()

    def run(self, total: int, earlier_winners: Sequence[Config]) -> None:
        trials = self._journal.trials
        total = min(total, len(trials) + len(self._untried))
        if trials:
            say(f"Resuming the study {self._journal.name!r} after {len(trials)} trials")
        proposals = self._proposals(earlier_winners)
        with progress("Searching", total, plain=False) as advance:
            while len(trials) < total and (proposal := next(proposals, None)):
                advance(len(trials))
                config, origin = proposal
                if self.admit(config):
                    trial = self._try(config, origin)
                    outcome = f"{show_rate(trial.rate)} samples/s" if trial.rate else trial.state
                    detail = f": {trial.reason}" if not trial.rate else " (stopped early)" if trial.reason else ""
                    say(f"Trial {len(trials)}/{total}: {config}: {outcome}{detail}")

    def admit(self, config: Config) -> bool:
        """Whether this setting's library and layout can compete. If not, they are left out from here on."""
        try:
            self._lab.admit(config)
            return True
        except UnsupportedError as error:
            kind = pixel_route(config)
            if kind not in self._field.left_out:
                say(f"Leaving out {config.library} ({kind[1]}): {error}")
            self._field.left_out[kind] = str(error)
            self._untried = [each for each in self._untried if each.library != kind[0] or pixel_route(each) != kind]
            return False

    def _proposals(self, earlier_winners: Sequence[Config]) -> Iterator[tuple[Config, str]]:
        field = self._field
        first_of_each = len({probe.library for probe in field.probes})
        related = [config for config in earlier_winners if any(each.library == config.library for each in field.probes)]
        planned = [
            (field.baseline, "baseline"),
            *((probe, "probe") for probe in field.probes[:first_of_each]),
            *((nearest(parameters(config), field.settings), "earlier winner") for config in related),
            *((probe, "probe") for probe in field.probes[first_of_each:]),
        ]
        trials = self._journal.trials
        for config, origin in planned:
            for size in [config.batch_size, *(size for size in reversed(self._sizes) if size < config.batch_size)]:
                smaller = replace(config, batch_size=size)
                if origin == "baseline" and smaller not in [*self._untried, *(trial.config for trial in trials)]:
                    self._untried += [] if is_ruled_out(smaller, trials) else [smaller]
                if smaller in self._untried:
                    yield smaller, origin
                if not is_ruled_out(smaller, trials):
                    break
        if not any(trial.rate or trial.state == "pruned" for trial in trials):
            return  # the job itself is at fault, and more trials would only wait out more hangs
        # The summary shows the best at each batch size, so the leader so far tries them all.
        leader = max(trials, key=lambda trial: trial.rate or 0.0).config
        for size in self._sizes:
            if (config := replace(leader, batch_size=size)) in self._untried:
                yield config, "probe"
        while self._untried:
            yield self._proposer.ask(self._untried), "sampler"

    def _drop_what_cannot_fit(self) -> None:
        trials = self._journal.trials
        if not all(trial.rate for trial in trials):
            self._untried = [config for config in self._untried if not is_ruled_out(config, trials)]

    def _try(self, config: Config, origin: str) -> Trial:
        too_big = self._lab.why_too_big(config)
        number = self._journal.begin(config, origin)
        details: dict[str, object] = {}
        try:
            trial = (
                Trial(config, "pruned", reason=f"not started: {too_big}")
                if too_big
                else self._measure(config, origin, details)
            )
        except OverBudget as fault:
            trial = Trial(config, "pruned", reason=f"{OVER_BUDGET}: {fault}")
        except Fault as fault:
            trial = Trial(config, "failed", reason=str(fault))
        except (KeyboardInterrupt, SpeedtuneError):
            self._journal.interrupt(number)
            raise
        self._journal.end(number, trial, details)
        self._untried.remove(config)
        if not trial.rate:
            self._drop_what_cannot_fit()
        self._proposer.tell(config, trial.rate)
        return trial

    def _measure(self, config: Config, origin: str, details: dict[str, object]) -> Trial:
        rivals = [trial.rate or 0.0 for trial in self._journal.trials if trial.config.batch_size == config.batch_size]
        floor = _CLEAR_LOSER * max(rivals, default=0.0) if origin == "sampler" else 0.0
        reading, usage = self._lab.measure(config, floor)
        details.update(
            startup_s=round(reading.startup, 3),
            waiting_percent=round(100 * reading.waiting, 1),
            memory_mb=round(usage.memory / 1e6),
            shared_memory_mb=round(usage.shared_memory / 1e6),
            cores_used=round(usage.cores, 2),
            pixel_difference=round(self._lab.admit(config) or 0.0, 3),
        )
        if reading.pause is not None:
            details["epoch_pause_s"] = round(reading.pause, 3)
        if reading.flag:
            details["flag"] = reading.flag
        if reading.pruned:
            return Trial(config, "pruned", reading.rate, "stopped early: under half of the best at this batch size")
        return Trial(config, "complete", reading.rate)
