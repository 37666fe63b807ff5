"""The real search and finals, on recorded measurements in place of trials."""

import contextlib
import io
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import optuna
from recording import Recording, Run

from speedtune.config import Config
from speedtune.measure.meter import Reading
from speedtune.measure.process.family import Usage
from speedtune.planning.candidates import Candidates
from speedtune.search.finals_runner import Decision, FinalsRunner
from speedtune.search.goal import Goal
from speedtune.search.proposer import choices_in
from speedtune.search.study_log import StudyLog, quiet_optuna
from speedtune.search.trials import Search


@dataclass
class Tape:
    """Stands in for the trial runner, and adds up the time that the trials would have taken."""

    draw: Callable[[Config], Run]
    cutoff: float
    seconds: float = 0.0

    def measure(self, config: Config, floor: float = 0.0, **_: Any) -> tuple[Reading, Usage]:
        run = self.draw(config)
        pruned = run.rate < floor
        self.seconds += run.seconds - 0.75 * self.cutoff * pruned
        return Reading(run.rate, 0.0, 0.0, pruned=pruned), Usage()

    def job_setup(self, config: Config, rate: float) -> float:
        return 0.0

    def best_possible(self, config: Config) -> float:
        """A recording has no stage costs, so nothing is skipped."""
        return math.inf

    def admit(self, config: Config) -> None:
        """A recording holds only settings that ran."""

    why_too_big = checked_difference = admit


def study(recording: Recording, tape: Any, trials: int, seed: int) -> Decision:
    candidates = Candidates(recording.settings, recording.baseline, recording.probes, {}, {})
    with quiet_optuna(), contextlib.redirect_stderr(io.StringIO()):
        choices = choices_in([candidates.baseline, *candidates.settings])
        log = StudyLog(optuna.storages.InMemoryStorage(), "", "", choices, fresh=False, about={})
        Search(candidates, tape, log, seed, Goal()).run(trials, [])
        decision = FinalsRunner(candidates, tape, log.trials, Goal(), has_step=False).decide()
    assert decision is not None
    return decision
