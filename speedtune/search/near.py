"""Confirm an earlier winner in a short check, for a job that is nearly the same as one already tuned."""

import statistics
import time
from contextlib import suppress

from speedtune.config import Config
from speedtune.errors import UnsupportedError
from speedtune.identity.differences import explained
from speedtune.measure.meter import Reading
from speedtune.measure.process.client import Fault
from speedtune.measure.runner import TrialRunner
from speedtune.planning.candidates import Candidates
from speedtune.search.finals_runner import Decision
from speedtune.search.likeness import nearest, within
from speedtune.search.request import Request
from speedtune.search.study_log import StudyLog, Trial
from speedtune.store.database import Store
from speedtune.store.record import Record, Score
from speedtune.system import deadline
from speedtune.system.log import logger

SECONDS = 13.0
"""No round begins that would end later than this, which leaves time for what follows within 20 s."""
_ROUNDS = 3
_LEAST_OF_THE_GAIN = 0.6
_RATES = 2.0


def near_result(request: Request, store: Store) -> Record | None:
    """Return the newest full search for nearly this job. A stream gets None: its worker counts need checking again."""
    if request.job.source.stream_key:
        return None
    return nearest(request.alike_searches(store), request.workload.to_json(), lambda: request.likeness)


def confirm(
    near: Record, request: Request, candidates: Candidates, runner: TrialRunner, log: StudyLog
) -> Decision | None:
    """Check `near`'s winner and log the first round. Return None if it is unusable or has lost much of its gain."""
    winner, baseline = near.winner.config, candidates.baseline_at(near.winner.config.batch_size)
    if (
        near.baseline is None
        or (winner != baseline and winner not in candidates.settings)
        or runner.why_too_big(winner)
    ):
        return None
    stored, wanted = near.essentials_against(request.workload.to_json(), request.likeness)
    lines = explained(stored, wanted, near.likeness["settings"], request.likeness.settings)
    logger.info(
        f"Checking the winner of {near.study!r}, which is for nearly this job ({'; '.join(lines) or 'another name'})"
    )
    readings: dict[Config, list[Reading]] = {winner: [], baseline: []}
    with suppress(Fault, UnsupportedError, deadline.OutOfTime), deadline.limited(deadline.left() / 2):
        runner.admit(winner)
        for number in range(_ROUNDS):
            began = time.monotonic()
            for config in list(readings)[:: -1 if number % 2 else 1]:
                readings[config].append(reading := runner.measure(config, brief=True)[0])
                if not number:
                    setup = runner.job_setup(config, reading.rate) + reading.startup
                    trial = Trial(config, "complete", reading.rate, None, reading.startup, setup, reading.seconds)
                    log.end(log.begin(config, "check"), trial, {})
            if 2 * time.monotonic() - began - request.began > SECONDS:
                break
        decision = Decision.of(winner, baseline, readings)
        if decision.baseline and _holds(near, decision.winner, decision.baseline):
            if request.workload.model or request.workload.step_time:
                decision.ceiling.append(runner.measure(winner, part="step", brief=True)[0].rate)
            return decision
    logger.info("The check does not confirm it, so this job gets a search of its own")
    return None


def _holds(near: Record, winner: Score, baseline: Score) -> bool:
    """Return whether the winner keeps its gain and rate. A new rate means new work, which may suit another setting."""
    gain, earlier = statistics.median(winner.ratios(baseline)), near.speedup or 1.0
    has_its_gain = gain >= _LEAST_OF_THE_GAIN * earlier and (gain > 1 or earlier <= 1)
    return has_its_gain and within(_RATES, winner.rate, near.winner.rate)
