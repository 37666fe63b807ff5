"""Run the search for a request, and store its result."""

import os
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from typing import cast

from speedtune.config import LAYOUTS, Config
from speedtune.errors import SpeedtuneError
from speedtune.loading.sampler import samples_in_an_epoch
from speedtune.measure.budget import CopyBudget
from speedtune.measure.cpu_lock import cpu_lock
from speedtune.measure.hosts import pack_setup
from speedtune.measure.neighbours import Neighbours
from speedtune.measure.process.client import Fault
from speedtune.measure.runner import TrialRunner
from speedtune.measure.stage_time import StageTime
from speedtune.planning.candidates import Candidates, candidates_for
from speedtune.planning.describing import pipeline_in_words
from speedtune.planning.job import Job
from speedtune.planning.plans import build_plan, fallback_for
from speedtune.planning.sampling import job_for_trials
from speedtune.search.finals_runner import FinalsRunner
from speedtune.search.goal import Goal
from speedtune.search.near import confirm, near_result
from speedtune.search.outcome import record_of, unsteadiness
from speedtune.search.proposer import choices_in
from speedtune.search.request import Request
from speedtune.search.study_log import StudyLog, Trial, quiet_optuna
from speedtune.search.trials import Search
from speedtune.search.worker_counts import barred_workers
from speedtune.store.database import Store
from speedtune.store.record import Record
from speedtune.system import deadline
from speedtune.system.log import logger
from speedtune.system.progress import progress
from speedtune.system.units import counted

_EARLIER_WINNERS = 3
_SCALING_ROUNDS = 3
_SAMPLE_FOR_A_CHECK = 0.2
"""A check converts this share of the sample that a search would convert of a large dataset."""
_LEAST_HANG_TIMEOUT = 5.0


def search_and_store(request: Request, store: Store) -> Record:
    record = (near := near_result(request, store)) and _tune(request, store, near)
    return record or cast(Record, _tune(request, store, None))


def _tune(request: Request, store: Store, near: Record | None) -> Record | None:
    """Search, and store the result. With `near`, only check that winner, and return None if the check fails."""
    space, cores, ranks = request.space, request.cores, request.workload.ranks
    job = job_for_trials(request.job, space, ranks, _SAMPLE_FOR_A_CHECK if near else 1.0)
    candidates = candidates_for(job, space, cores)
    setup = pack_setup(job, request.training, ranks)
    asked = time.monotonic()
    with store.turn(request.study_key), cpu_lock(request.study_key):
        request = replace(request, began=request.began + time.monotonic() - asked)  # Waiting is not tuning time.
        if record := request.stored_result(store):  # The process that we waited for tuned the same job.
            return record
        timeout = min(request.limits.hang_timeout, max(_LEAST_HANG_TIMEOUT, round(deadline.left() / 4, 0)))
        limits = replace(request.limits, hang_timeout=timeout)  # One hang must not use up the timeout.
        with quiet_optuna(), store.studies(create=True) as storage, TrialRunner(job, setup, limits, ranks) as runner:
            if barred := barred_workers(space, cores, runner):
                candidates = candidates_for(job, space, cores, barred)
            choices = choices_in([candidates.baseline, *candidates.settings, *map(fallback_for, candidates.probes)]) | {
                "layout": list(LAYOUTS)
            }
            title = study_title(job, request.name, request.workload.model, request.workload.step_time, ranks)
            log = StudyLog(storage, request.study_key, title, choices, fresh=request.fresh, about=about(job))
            began, set_up = time.monotonic(), runner.setup_seconds
            if near:
                record = None if log.trials else _check(near, request, candidates, runner, log)
            else:
                earlier = _earlier_winners(request, store)
                if earlier and not log.trials:
                    logger.info(f"Starting the new study {log.name!r} from the winners of {len(earlier)} earlier")
                record = _search(request, candidates, runner, log, earlier)
            if record:
                usable = 0.0 if record.sample else runner.converted.get(record.copy or "", 0.0)
                timing = {
                    "search": time.monotonic() - began,
                    "loading": runner.loading_seconds,
                    "setup": runner.setup_seconds - set_up,
                    "tuning": log.seconds_with(time.monotonic() - request.began - usable),
                }
                store.add(record := replace(record, timing=timing))
                log.note("winner", str(record.winner.config))
                log.set_status("finished", seconds=timing["tuning"])
    if record or job.scale > 1:
        remove_losers(runner.budget, store)
    return record


def _check(near: Record, request: Request, candidates: Candidates, runner: TrialRunner, log: StudyLog) -> Record | None:
    if (decision := confirm(near, request, candidates, runner, log)) is None:
        return None
    record = record_of(request, candidates, runner, log, decision)
    note = f"A short check confirmed the winner of {near.study!r}. For a search of its own: fresh=True (--fresh)."
    record = replace(record, near=near.study, left_out={}, notes=[*record.notes, note])
    return _with_stages(record, runner, runner.break_down(candidates.baseline, is_plain=True))


def _search(
    request: Request, candidates: Candidates, runner: TrialRunner, log: StudyLog, earlier: list[Config]
) -> Record:
    workload, samples = (
        request.workload,
        request.epochs and request.epochs * (samples_in_an_epoch(request.job.source) or 0),
    )
    goal = Goal(request.space.honours, samples)
    during_search, search = Neighbours(), Search(candidates, runner, log, request.seed, goal)
    search.run(request.trials, earlier)
    other_load, during_finals = during_search.cores(), Neighbours()
    has_run = any(trial.rate and candidates.is_baseline(trial.config) for trial in log.trials)
    stages = runner.break_down(candidates.baseline, is_plain=True) if has_run else []
    has_step = bool(workload.model or workload.step_time)
    decision = FinalsRunner(candidates, runner, log.trials, goal, has_step).decide()
    if decision is None:
        deadline.check("measuring the first setting that may win")
        log.set_status("abandoned")
        raise _nothing_ran(log.trials, candidates)
    scaling = _scaling(decision.winner.config, runner, workload.ranks) if workload.ranks > 1 else []
    record = _with_stages(record_of(request, candidates, runner, log, decision), runner, stages)
    other_load = max(other_load, during_finals.cores())
    record = replace(record, scaling=scaling, other_load=other_load, timed_out=search.timed_out)
    if warning := unsteadiness(record):
        logger.warning(warning)
        record.notes.append(warning)
    return record


def _with_stages(record: Record, runner: TrialRunner, baseline: list[StageTime]) -> Record:
    winner = record.winner.config
    is_plain = winner.layout == "source" and not build_plan(runner.job, winner).is_fast
    stages = {"baseline": baseline, "winner": [] if is_plain else runner.break_down(winner, is_plain=False)}
    return replace(record, stages=stages)


def study_title(job: Job, name: str | None, model: str | None, step_time: float | None, ranks: int) -> str:
    source = job.source
    parts = [
        "/".join(source.label.split(os.sep)[-2:]),
        *([counted(len(source.key_options["only"]), "class")] if source.key_options.get("only") else []),
        *([model.partition(" ")[0]] if model else []),
        *([f"{1000 * step_time:g} ms step"] if step_time else []),
        *([f"{ranks} ranks"] if ranks > 1 else []),
    ]
    return (name or ", ".join(parts)) + (" (stand-in data)" if source.stand_in else "")


def about(job: Job) -> dict[str, str]:
    facts = {"dataset": job.source.label, "pipeline": pipeline_in_words(job)}
    return facts | ({"stand_in": job.source.stand_in} if job.source.stand_in else {})


def _earlier_winners(request: Request, store: Store) -> list[Config]:
    """Return the winners for the same data with other arguments or machines, and for a named dataset's stand-in."""
    named = request.job.source.default_pipeline
    related = [
        record.winner.config
        for record in store.results()
        if record.workload.data == request.workload.data or (named and record.named == named)
    ]
    return list(dict.fromkeys(related))[:_EARLIER_WINNERS]


def _nothing_ran(trials: list[Trial], candidates: Candidates) -> SpeedtuneError:
    reasons = Counter(trial.reason for trial in trials if trial.reason and not trial.rate)
    lines = [f"{count} of {len(trials)} trials: {reason}" for reason, count in reasons.most_common(3)]
    lines += [f"{what}: {why}" for what, why in candidates.reasons().items()]
    return SpeedtuneError("\n  ".join(["No setting could be measured.", *lines]))


def _scaling(winner: Config, runner: TrialRunner, ranks: int) -> list[float]:
    """Return the ratios of the winner's global rate to its rate with one rank, measured in alternating rounds."""
    ratios = []
    with suppress(Fault, deadline.OutOfTime), progress("Scaling from one rank", _SCALING_ROUNDS) as advance:
        for number in range(_SCALING_ROUNDS):
            rates = {
                count: runner.measure(winner, ranks=count)[0].rate for count in (1, ranks)[:: -1 if number % 2 else 1]
            }
            ratios.append(rates[ranks] / rates[1])
            advance(number + 1)
    return ratios


def remove_losers(budget: CopyBudget, store: Store) -> None:
    """Remove the copies that this search made and that no stored winner uses."""
    winners = {record.copy for record in store.results() if not record.sample}
    for name, (copy, _, _) in budget.copies.items():
        # Another machine may be training from a full copy in a bucket, and no lock says so.
        if name in budget.made - winners and (copy.contents.scale > 1 or not copy.remote):
            copy.remove()
