"""Measure a fixed grid with repeats, in place of a search. It stores trials, and never a result."""

import random
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import count, product
from typing import Any, NamedTuple

from speedtune.config import LAYOUTS, Config
from speedtune.errors import SpeedtuneError
from speedtune.identity.keys import key_of
from speedtune.libraries.registry import get_library
from speedtune.measure.cpu_lock import cpu_lock
from speedtune.measure.hosts import pack_setup
from speedtune.measure.limits import Limits
from speedtune.measure.process.entry import Part
from speedtune.measure.runner import TrialRunner
from speedtune.measure.training import Training
from speedtune.planning.candidates import Candidates, candidates_for, with_default_options
from speedtune.planning.describing import pipeline_identity
from speedtune.planning.job import Job
from speedtune.planning.plans import plain_loader
from speedtune.planning.sampling import job_for_trials
from speedtune.planning.space import Space
from speedtune.search.attempt import admit, attempt, outcome
from speedtune.search.proposer import choices_in
from speedtune.search.study_log import StudyLog, quiet_optuna
from speedtune.search.tuning import about, remove_losers
from speedtune.search.worker_counts import barred_workers
from speedtune.store.database import Store
from speedtune.system.log import logger
from speedtune.system.machine import machine_identity, usable_cores
from speedtune.system.progress import progress
from speedtune.system.units import counted


@dataclass(frozen=True)
class Condition:
    """A choice of data, copy location and ranks. It is run without the step, with it, or both."""

    name: str
    job: Job
    ranks: int = 1
    streaming_only: bool = False


@dataclass(frozen=True)
class Grid:
    title: str
    conditions: Sequence[Condition]
    training: Training
    parts: Mapping[Part, str]
    """Each part that is measured maps to the suffix that it adds to a run's name."""
    space: Space
    limits: Limits
    repeats: int

    @property
    def key(self) -> str:
        jobs = [
            [each.name, each.job.source.identity(), dict(each.job.source.key_options), pipeline_identity(each.job)]
            for each in self.conditions
        ]
        step = [
            self.training.model_identity(),
            self.training.step_time,
            self.conditions[0].job.device,
            list(self.parts),
        ]
        choices = [self.title, self.space.key(), self.limits.key(), self.repeats]
        return key_of(["comparison", machine_identity(), jobs, step, choices])


class _Arm(NamedTuple):
    """A condition, ready to be measured."""

    condition: Condition
    candidates: Candidates
    plan: list[Config]
    runner: TrialRunner


def run_grid(grid: Grid, store: Store) -> str:
    """Measure the grid, and return the study's token. An interrupted comparison resumes; a finished one is redone."""
    arms = [_arm(each, grid) for each in grid.conditions]
    runs = [each.name + ending for each in grid.conditions for ending in grid.parts.values()]
    choices = choices_in(config for arm in arms for config in arm.plan) | {"layout": list(LAYOUTS), "run": runs}
    facts = about(arms[0].runner.job) | {"comparison": _described(grid)}
    with store.turn(key := grid.key), cpu_lock(key), quiet_optuna(), store.studies(create=True) as storage:
        log = StudyLog(storage, key, grid.title, choices, fresh=True, about=facts)
        if log.trials:
            logger.info(f"Resuming the comparison {log.name!r} after {len(log.trials)} trials")
        with ExitStack() as runners:
            for arm in arms:
                runners.enter_context(arm.runner)
            _run(grid, arms, log)
        left_out = log.noted("left_out")
        is_empty = not any(trial.rate for trial in log.trials)
        log.set_status("abandoned" if is_empty else "finished")
    for arm in arms:
        remove_losers(arm.runner.budget, store)
    if is_empty:
        reasons = {trial.reason or "" for trial in log.trials} | {f"{what}: {why}" for what, why in left_out.items()}
        raise SpeedtuneError("\n  ".join(["No setting could be measured.", *sorted(reasons)[:10]]))
    return log.token


def _arm(condition: Condition, grid: Grid) -> _Arm:
    """Get a condition ready. Its runner starts no process until it is used."""
    job, ranks = job_for_trials(condition.job, grid.space, condition.ranks), condition.ranks
    condition, candidates = replace(condition, job=job), candidates_for(job, grid.space, usable_cores(ranks=ranks))
    runner = TrialRunner(job, pack_setup(job, grid.training, ranks), grid.limits, ranks)
    return _Arm(condition, candidates, _settings(condition, candidates, grid.space), runner)


def _settings(condition: Condition, candidates: Candidates, space: Space) -> list[Config]:
    """Return each library's settings, with its default options on the same encoded files, and a plain `DataLoader`."""
    job, layouts = condition.job, dict[str, list[str | None]]()
    for probe in candidates.probes:
        layouts.setdefault(probe.library, []).append(probe.layout)
    if "layouts" not in space.chosen:
        order = ("encoded", "decoded", "source") if condition.streaming_only else ("encoded", "source", "decoded")
        layouts = {library: [min(own, key=order.index)] for library, own in layouts.items()}
    settings = [
        with_default_options(job, config) for config in candidates.settings if config.layout in layouts[config.library]
    ]
    for config in list(settings):
        knobs = get_library(config.library).knobs
        for name in get_library(config.library).compared_knobs:
            settings += [replace(config, options={**config.options, name: each}) for each in knobs[name]]
    if condition.streaming_only:
        for library in [name for name in layouts if not get_library(name).reads_s3]:
            candidates.left_out[library, None] = "it cannot stream from a bucket"
        settings = [each for each in settings if each.layout != "source" and get_library(each.library).reads_s3]
    else:
        counts = [each for each in space.num_workers if each not in candidates.barred_workers]
        settings = [plain_loader(job, *pair) for pair in product(space.batch_size, counts)] + settings
    return list(dict.fromkeys(settings))


def _run(grid: Grid, arms: Sequence[_Arm], log: StudyLog) -> None:
    """Run each repeat as a shuffled round of the settings. A setting's runs are consecutive, so that drift cancels."""
    groups: dict[Config, list[tuple[_Arm, Config, Part]]] = {}
    for arm in arms:
        for config, part in product(filter(log.can_hold, _allowed(arm, grid.space)), grid.parts):
            groups.setdefault(replace(config, options={}), []).append((arm, config, part))
    done = Counter((trial.config, trial.run) for trial in log.trials)
    failed = {(trial.config, trial.run) for trial in log.trials if not trial.rate}
    chance, numbers, total = random.Random(0), count(), grid.repeats * sum(map(len, groups.values()))
    with progress("Comparing", total, plain=False) as advance:
        for repeat in range(grid.repeats):
            for group in chance.sample(list(groups.values()), len(groups)):
                for arm, config, part in chance.sample(group, len(group)):
                    advance(number := next(numbers))
                    run = arm.condition.name + grid.parts[part]
                    if done[config, run] > repeat or (config, run) in failed:
                        continue
                    if arm.candidates.is_left_out(config) or not admit(config, arm.candidates, arm.runner):
                        continue
                    trial = attempt(arm.runner, log, config, "grid", run=run, part=part)
                    logger.info(f"Trial {number + 1}/{total}, {run}: {outcome(trial)}")
                    if not trial.rate:
                        failed.add((config, run))
            log.note("formats", _formats(arms, log.noted("formats") or []))
            log.note("left_out", _left_out(arms, log.noted("left_out") or {}))


def _allowed(arm: _Arm, space: Space) -> list[Config]:
    arm.candidates.barred_workers |= barred_workers(space, usable_cores(ranks=arm.condition.ranks), arm.runner)
    return [config for config in arm.plan if config.num_workers not in arm.candidates.barred_workers]


def _left_out(arms: Sequence[_Arm], known: dict[str, str]) -> dict[str, str]:
    for arm in arms:
        for what, why in arm.candidates.reasons().items():
            if known.get(what) != why:
                known[what if arm is arms[0] else f"{what}, in the {arm.condition.name} run"] = why
    return known


def _formats(arms: Sequence[_Arm], known: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the size and write time of each copy in the first run, and in any run that writes to a bucket."""
    shown = [arm for arm in arms if arm is arms[0] or arm.condition.streaming_only]
    formats = {each["name"]: each for each in known}
    for copy in (arm.runner.budget.copy_of(config) for arm in shown for config in arm.plan):
        if copy and (entry := copy.entry):
            name = f"{copy.format.name} ({copy.layout}){', in the bucket' * copy.remote}"
            formats[name] = {
                "name": name,
                "bytes": entry.size,
                "seconds": entry.seconds,
                "samples": len(copy.contents),
            }
    return list(formats.values())


def _described(grid: Grid) -> list[list[str]]:
    bound, machine, training = grid.limits.bound, machine_identity(), grid.training
    step = f"{training.step_time:g} s simulated" if training.step_time else training.model_identity()
    cutoff = counted(bound.batches, "batch") if bound.batches else f"{bound.seconds:g} s"
    notes = list(shared := grid.conditions[0].job.source.notes)
    for each in grid.conditions:
        notes += [f"In the {each.name} run: {note}" for note in each.job.source.notes if note not in shared]
    return [
        ["Step", step or "none, the loader alone"],
        [
            "Machine",
            f"{machine['cpu']}, {counted(machine['cores'], 'core')}; batches on {grid.conditions[0].job.device}",
        ],
        ["Trials", f"{counted(grid.repeats, 'repeat')} of each setting, timed for {cutoff}"],
        *(["Note", note] for note in notes),
    ]
