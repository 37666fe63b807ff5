"""For a job that is nearly one that was tuned, confirm that winner in a short check."""

import statistics
import time
from contextlib import suppress
from typing import Any

from speedtune.config import Config
from speedtune.errors import UnsupportedError
from speedtune.identity.differences import explained, names_of
from speedtune.measure.meter import Reading
from speedtune.measure.process.client import Fault
from speedtune.measure.runner import TrialRunner
from speedtune.search.candidates import Candidates
from speedtune.search.finals_runner import Decision
from speedtune.search.request import Request
from speedtune.search.study_log import StudyLog, Trial
from speedtune.store.database import Store
from speedtune.store.record import Record, Score
from speedtune.system import deadline
from speedtune.system.log import logger

SECONDS = 13.0
"""No round begins that would end later than this, which leaves time for what follows within 20 s."""
_ROUNDS = 3
_COUNTS, _SIZES = 1.5, 1.25
"""By how many times the number of samples, and their mean size, may differ."""
_STATISTICS = ("count", "bytes", "largest", "classes", "code", "shards", "data_version")
_LEAST_OF_THE_GAIN = 0.6
_RATES = 2.0


def near_result(request: Request, store: Store) -> Record | None:
    """The newest that a whole search has found. A stream's worker counts would have to be checked again."""
    searched = (each for each in request.alike_searches(store) if each.confirmed and each.near is None)
    return None if request.job.source.is_stream else next((each for each in searched if _is_near(each, request)), None)


def _is_near(record: Record, request: Request) -> bool:
    one, other = record.workload, request.workload
    if not one.has({name: getattr(other, name) for name in ("machine", "step_time", "device", "ranks")}):
        return False
    steps = [names_of([*each.transform, each.model or ""]) for each in (one, other)]
    rest = [{name: value for name, value in each.data.items() if name not in _STATISTICS} for each in (one, other)]
    counts = [each.data["count"] or 1 for each in (one, other)]
    sizes = [each.data.get("bytes", count) / count for each, count in zip((one, other), counts, strict=True)]
    is_alike = steps[0] == steps[1] and rest[0] == rest[1] and record.likeness["code"] == request.likeness.code
    return is_alike and _within(_COUNTS, *counts) and _within(_SIZES, *sizes)


def _within(times: float, one: Any, other: Any) -> bool:
    return max(one, other) <= times * min(one, other)


def confirm(
    near: Record, request: Request, candidates: Candidates, runner: TrialRunner, log: StudyLog
) -> Decision | None:
    """None if its winner cannot be used, or has lost much of its gain. The first round stays in the study."""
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
        scores = {config: Score(config, [each.rate for each in found]) for config, found in readings.items()}
        if _holds(near, scores[winner], scores[baseline]):
            has_step = request.workload.model or request.workload.step_time
            ceiling = [runner.measure(winner, part="step", brief=True)[0].rate] if has_step else []
            starts, waiting = (
                {config: statistics.median(getattr(each, name) for each in found) for config, found in readings.items()}
                for name in ("startup", "waiting")
            )
            return Decision(scores[winner], scores[baseline], starts, waiting, ceiling)
    logger.info("The check does not confirm it, so this job gets a search of its own")
    return None


def _holds(near: Record, winner: Score, baseline: Score) -> bool:
    """At another rate than before, the work has changed, and another setting may suit it."""
    gain, earlier = statistics.median(winner.ratios(baseline)), near.speedup or 1.0
    has_its_gain = gain >= _LEAST_OF_THE_GAIN * earlier and (gain > 1 or earlier <= 1)
    return has_its_gain and _within(_RATES, winner.rate, near.winner.rate)
