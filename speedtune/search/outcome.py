import os
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import asdict
from datetime import UTC, datetime

from speedtune.config import REUSE, Config
from speedtune.errors import without_secrets
from speedtune.libraries.registry import library_names, usable_versions
from speedtune.loading.sampler import samples_in_an_epoch
from speedtune.measure.budget import CopyBudget
from speedtune.measure.equivalence import has_pixels_to_check
from speedtune.measure.runner import TrialRunner
from speedtune.planning.candidates import Candidates
from speedtune.planning.describing import pipeline_in_words
from speedtune.planning.job import Job
from speedtune.planning.plans import build_plan, may_reuse
from speedtune.search.finals_runner import Decision
from speedtune.search.out_of_memory import too_large_a_batch
from speedtune.search.request import Request
from speedtune.search.study_log import StudyLog, Trial
from speedtune.store.record import Cost, Record, Reused, Score

_PLAIN_LEAD = 1.05
_BUSY_CORES, _BUSY_SHARE = 0.25, 0.1
_UNCONFIRMED = "The timeout cut the finals short, so this result is unconfirmed, and its figures may be too high."


def record_of(
    request: Request, candidates: Candidates, runner: TrialRunner, log: StudyLog, decision: Decision
) -> Record:
    """Build the record of a finished search."""
    job, winner, baseline = runner.job, decision.winner, decision.baseline
    trials, served = log.trials, job.at(winner.config.layout)
    copy, cost = runner.budget.copy_of(winner.config), _cost(winner.config, runner.budget)
    by_library = _best_of_each(trials, lambda config: config.library)
    costs = {score.config.library: _cost(score.config, runner.budget) for score in by_library}
    return Record(
        workload=request.workload,
        request_key=request.key,
        name=request.name,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        study=log.name,
        dataset=job.source.label,
        named=job.source.default_pipeline,
        stand_in=job.source.stand_in,
        pipeline=pipeline_in_words(job),
        arguments=request.arguments,
        winner=winner,
        baseline=baseline,
        by_library=by_library,
        by_batch_size=sorted(
            _best_of_each(trials, lambda config: config.batch_size), key=lambda s: s.config.batch_size
        ),
        left_out=_left_out(candidates, trials, winner.config),
        trials=dict(Counter(trial.state for trial in trials)),
        pixel_difference=_pixel_difference(winner.config, runner, log),
        sample_bytes=runner.sample_bytes,
        copy=copy.name if copy else None,
        copy_bytes=cost["bytes"] if cost else 0,
        versions=usable_versions(library_names()),
        notes=_notes(job, trials) + runner.notes + ([] if decision.confirmed else [_UNCONFIRMED]),
        own_baseline=job.options.num_workers == candidates.baseline.num_workers,
        opened_in=job.source.opened_in,
        copy_seconds=cost["seconds"] if cost else 0.0,
        costs={library: each for library, each in costs.items() if each},
        sample=len(served.source) if served.scale > 1 else None,
        condition=runner.budget.condition(winner.config),
        token=log.token,
        device=job.device if request.workload.ranks == 1 else None,
        confirmed=decision.confirmed,
        baseline_may_win=baseline is None or request.space.honours(baseline.config),
        epoch_samples=samples_in_an_epoch(request.job.source),
        ceiling=decision.ceiling,
        epochs=request.epochs,
        library_seconds=runner.library_seconds(winner.config),
        first_batch=decision.first_batches[winner.config],
        baseline_first_batch=decision.first_batches[baseline.config] if baseline else 0.0,
        waiting={
            name: decision.waiting[score.config]
            for name, score in (("winner", winner), ("baseline", baseline))
            if score and score.config in decision.waiting
        },
        max_disk=job.max_disk,
        plain=_better_plain(trials, baseline),
        plain_batches=plain_batches(job),
        copy_family=copy.family if copy else None,
        search_key=request.search_key,
        likeness=asdict(request.likeness),
        reuse=_reused(winner.config, runner) if may_reuse(job, "source") else None,
    )


def plain_batches(job: Job) -> str:
    options = job.options
    return "none" if not options.batched else "batch_size" if options.batch_sampler is None else "batch_sampler"


def _better_plain(trials: list[Trial], baseline: Score | None) -> Score | None:
    """Return a better plain `DataLoader` at the baseline's batch size. One trial must lead well to beat the finals."""
    if baseline is None:
        return None

    def kind(config: Config) -> tuple[object, ...]:
        options = {name: value for name, value in config.options.items() if name not in ("persistent", "pin_memory")}
        return config.library, config.layout, config.batch_size, options

    rates = {
        trial.config: trial.rate
        for trial in trials
        if trial.state == "complete" and trial.rate and kind(trial.config) == kind(baseline.config)
    }
    least = _PLAIN_LEAD * max(baseline.rate, rates.get(baseline.config, 0.0))
    best = max(rates, key=rates.__getitem__, default=None)
    return Score(best, [rates[best]]) if best and rates[best] > least else None


def unsteadiness(record: Record) -> str | None:
    """Return a warning if other load or noise makes the result less certain than usual, or else None."""
    if record.other_load >= max(_BUSY_CORES, _BUSY_SHARE * record.workload.machine["cores"]):
        cause = f"other programs used {record.other_load:.1f} of the {record.workload.machine['cores']} cores"
    elif record.is_noisy:
        cause = f"the rate varied by {record.spread:.0%} between rounds, as it does under other load"
    else:
        return None
    return f"This result may be unsteady: {cause}. On a quiet machine, tune again with fresh=True (--fresh)."


def _pixel_difference(winner: Config, runner: TrialRunner, log: StudyLog) -> float | None:
    """Return the winner's pixel difference. A resumed search that timed out may only have the study's stored value."""
    if not has_pixels_to_check(build_plan(runner.job, winner)):
        return None
    found = runner.checked_difference(winner)
    return log.detail(winner, "pixel_difference") if found is None else found


def _reused(winner: Config, runner: TrialRunner) -> Reused:
    means, filled = winner.options.get(REUSE), runner.filled_for(winner)
    size, share, rate = (filled.size, filled.warm.share, filled.rate) if filled else (0, 1.0, 0.0)
    first_rate, limit = rate if size else None, runner.job.max_disk
    return Reused(
        means=str(means) if means else None, bytes=size, share=share, first_epoch_rate=first_rate, max_disk=limit
    )


def _cost(config: Config, budget: CopyBudget) -> Cost | None:
    copy, cost = budget.copy_of(config), budget.cost(config)
    return Cost(bytes=cost[0], seconds=cost[1], remote=copy.remote) if copy and cost else None


def _best_of_each(trials: list[Trial], group: Callable[[Config], Hashable]) -> list[Score]:
    best: dict[Hashable, Score] = {}
    for trial in sorted(trials, key=lambda trial: -(trial.rate or 0)):
        if trial.rate:
            best.setdefault(group(trial.config), Score(trial.config, [trial.rate]))
    return list(best.values())


def _notes(job: Job, trials: list[Trial]) -> list[str]:
    notes = list(job.source.notes)
    for reason, count in Counter(trial.reason for trial in trials if not trial.rate).most_common(3):
        notes.append(f"{count} of {len(trials)} trials gave no rate: {reason}")
    if isinstance(job.snapshot, Job):
        notes.append("convert=True: a copy holds each sample as it came once, so the Dataset's augmentation is frozen.")
    if job.options.sets_own_batches:
        notes.append("Your DataLoader makes its own batches, which are kept as they are.")
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    if endpoint and (job.source.remote or job.cache.bucket):
        notes.append(f"The training job needs AWS_ENDPOINT_URL={without_secrets(endpoint)} too.")
    return notes


def _left_out(candidates: Candidates, trials: list[Trial], winner: Config) -> dict[str, str]:
    left_out = candidates.reasons()
    if limit := too_large_a_batch(trials):
        left_out[f"batch {limit} and up"] = "that size ran out of memory"
    for library in {probe.library for probe in candidates.probes} - {trial.config.library for trial in trials}:
        if library != winner.library and not any(name == library for name, _ in candidates.left_out):
            left_out[library] = "the search ended before its turn"
    return dict(sorted(left_out.items()))
