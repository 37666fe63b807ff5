"""From a request to a stored result."""

import os
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from datetime import UTC, datetime

from speedtune.config import LAYOUTS, Config
from speedtune.data.opaque import StreamSource
from speedtune.errors import InputError, SpeedtuneError
from speedtune.libraries.job import Job
from speedtune.libraries.registry import library_names, usable_versions
from speedtune.measure.lab import Lab, pack_setup
from speedtune.measure.process import Fault
from speedtune.measure.turns import exclusive_turn
from speedtune.progress import progress, say
from speedtune.search.field import Field, draw_up
from speedtune.search.finals import LEADERS, ROUNDS, choose, run_finals
from speedtune.search.journal import Journal, Trial, quiet_optuna
from speedtune.search.memory import is_ruled_out, too_large_a_batch
from speedtune.search.proposer import choices_in
from speedtune.search.request import Request
from speedtune.search.streams import barred_workers
from speedtune.search.trials import Search
from speedtune.store.database import Store
from speedtune.store.record import Record, Score
from speedtune.transforms.usual import describe

_EARLIER_WINNERS = 3
_LARGE_COPY = 100_000_000


def stored_result(request: Request, store: Store) -> Record | None:
    return None if request.fresh else next(iter(store.results(request_key=request.key)), None)


def search_and_store(request: Request, store: Store) -> Record:
    job = request.job
    _check_batchable(job, request.space.batch_size)
    cores = request.workload.machine["cores"]
    field = draw_up(job, request.space, cores)
    setup = pack_setup(job, request.training)
    with exclusive_turn(request.study_key):
        if record := stored_result(request, store):  # the process that we waited for was tuning the same
            return record
        with quiet_optuna(), store.studies(create=True) as storage, Lab(job, setup, request.limits) as lab:
            if isinstance(job.source, StreamSource):
                field = draw_up(job, request.space, cores, barred_workers(job, request.space, cores, lab))
            choices = choices_in([field.baseline, *field.settings]) | {"layout": list(LAYOUTS)}
            journal = Journal(
                storage, request.study_key, _title(request), choices, fresh=request.fresh, about=_about(job)
            )
            earlier = _earlier_winners(request, store)
            if earlier and not journal.trials:
                say(f"Starting the new study {journal.name!r} from the winners of {len(earlier)} earlier")
            search = Search(field, lab, journal, request.seed)
            search.run(request.trials, earlier)
            startups: dict[Config, list[float]] = defaultdict(list)
            scores = _finals(request, field, lab, search, journal.trials, startups)
            winner = choose(scores, field.baseline_at, request.space.honours)
            if winner is None:
                journal.set_status("abandoned")
                raise _nothing_ran(journal.trials, field)
            record = _record(request, field, lab, journal, winner, scores, startups[winner.config])
            store.add(record)
            journal.note("winner", str(winner.config))
            journal.set_status("finished")
    _remove_losers(job, lab.copies, store)
    return record


def _check_batchable(job: Job, batch_sizes: tuple[int, ...]) -> None:
    """Mistakes that would fail every trial, and can be told without running the user's code."""
    if job.runs_user_code:
        return
    if job.recipe.first.gives == "pil":
        raise InputError("The transform gives PIL images, which cannot be batched. End it with ToTensor().")
    if len(job.output_sizes) > 1 and max(batch_sizes) > 1 and not (job.has_boxes or job.habits.batch_sampler):
        sizes = " and ".join(f"{height}x{width}" for height, width in job.output_sizes[:2])
        raise InputError(
            f"The transform gives images of {sizes}, which cannot be batched. Add a crop or Resize((h, w))."
        )


def _title(request: Request) -> str:
    source = request.job.source
    label = "/".join(source.label.split(os.sep)[-2:])
    return (request.name or label) + (" (stand-in data)" if source.stand_in else "")


def _about(job: Job) -> dict[str, str]:
    about = {"dataset": job.source.label, "pipeline": describe(job.transform)}
    return about | ({"stand_in": job.source.stand_in} if job.source.stand_in else {})


def _earlier_winners(request: Request, store: Store) -> list[Config]:
    """Of the same data with other arguments or on another machine, and of a named dataset's stand-in."""
    named = request.job.source.usual_pipeline
    related = [
        record.winner.config
        for record in store.results()
        if record.workload.data == request.workload.data or (named and record.named == named)
    ]
    return list(dict.fromkeys(related))[:_EARLIER_WINNERS]


def _finals(
    request: Request, field: Field, lab: Lab, search: Search, trials: list[Trial], startups: dict[Config, list[float]]
) -> list[Score]:
    ranked = sorted((trial for trial in trials if trial.state == "complete"), key=lambda trial: -(trial.rate or 0))
    usable = {*field.settings, *(trial.config for trial in trials if field.is_baseline(trial.config))}
    waiting = [trial.config for trial in ranked if trial.config in usable and request.space.honours(trial.config)]
    # With too few trials to reach anything that the user asked for, the probes stand in for leaders.
    tried = {trial.config for trial in trials}
    waiting = waiting or [probe for probe in field.probes if probe not in tried and not is_ruled_out(probe, trials)][:1]
    failed = {trial.config for trial in trials if trial.state == "failed"}
    done = 0

    def measure(config: Config) -> float | None:
        nonlocal done
        done += 1
        advance(done)
        if config in failed or lab.why_too_big(config) or not search.admit(config):
            return None
        try:
            reading = lab.measure(config)[0]
            startups[config].append(reading.startup)
            return reading.rate
        except Fault as fault:
            say(f"Dropped from the finals: {config}: {fault}")
            failed.add(config)
            return None

    while leaders := waiting[:LEADERS]:
        entrants = {*leaders, *(field.baseline_at(config.batch_size) for config in leaders)}
        with progress("Finals", ROUNDS * len(entrants)) as advance:
            scores = run_finals(leaders, field.baseline_at, measure)
        waiting, done = waiting[LEADERS:], 0
        if any(request.space.honours(score.config) for score in scores):
            return scores
    return []


def _nothing_ran(trials: list[Trial], field: Field) -> SpeedtuneError:
    reasons = Counter(trial.reason for trial in trials if trial.reason and not trial.rate)
    lines = [f"{count} of {len(trials)} trials: {reason}" for reason, count in reasons.most_common(3)]
    lines += [f"{what}: {why}" for what, why in field.reasons().items()]
    return SpeedtuneError("\n  ".join(["No setting could be measured.", *lines]))


def _best_of_each(trials: list[Trial], group: Callable[[Config], Hashable]) -> list[Score]:
    best: dict[Hashable, Score] = {}
    for trial in sorted(trials, key=lambda trial: -(trial.rate or 0)):
        if trial.rate:
            best.setdefault(group(trial.config), Score(trial.config, [trial.rate]))
    return list(best.values())


def _record(
    request: Request,
    field: Field,
    lab: Lab,
    journal: Journal,
    winner: Score,
    scores: list[Score],
    startups: list[float],
) -> Record:
    job, trials = request.job, journal.trials
    baseline = field.baseline_at(winner.config.batch_size)
    copy = lab.copy_of(winner.config)
    notes = list(job.source.notes)
    for reason, count in Counter(trial.reason for trial in trials if not trial.rate).most_common(3):
        notes.append(f"{count} of {len(trials)} trials gave no rate: {reason}")
    if job.is_frozen:
        notes.append(
            "convert=True: a copy holds each sample as it came once, so augmentation inside the Dataset is frozen."
        )
    if job.habits.sets_own_batches:
        notes.append("Your DataLoader makes its own batches, which are kept as they are.")
    left_out = field.reasons()
    if limit := too_large_a_batch(trials):
        left_out[f"batch {limit} and up"] = "that size ran out of memory"
    for library in {probe.library for probe in field.probes} - {trial.config.library for trial in trials}:
        if library != winner.config.library and not any(name == library for name, _ in field.left_out):
            left_out[library] = "the trials ran out before its turn"
    return Record(
        workload=request.workload,
        request_key=request.key,
        name=request.name,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        study=journal.name,
        dataset=job.source.label,
        named=job.source.usual_pipeline,
        stand_in=job.source.stand_in,
        pipeline=describe(job.transform),
        arguments=request.arguments,
        winner=winner,
        baseline=next((score for score in scores if score.config == baseline), None),
        by_library=_best_of_each(trials, lambda config: config.library),
        by_batch_size=sorted(
            _best_of_each(trials, lambda config: config.batch_size), key=lambda s: s.config.batch_size
        ),
        left_out=dict(sorted(left_out.items())),
        trials=dict(Counter(trial.state for trial in trials)),
        pixel_difference=lab.admit(winner.config),
        sample_bytes=lab.sample_bytes,
        copy=copy.name if copy else None,
        copy_bytes=lab.copies[copy.name] if copy else 0,
        versions=usable_versions(library_names()),
        notes=notes,
        own_baseline=job.habits.num_workers == field.baseline.num_workers,
        opened_in=job.source.opened_in,
        first_batch=statistics.median(startups),
    )


def _remove_losers(job: Job, copies: dict[str, int], store: Store) -> None:
    winners = {record.copy for record in store.results()}
    for name, size in copies.items():
        if size >= _LARGE_COPY and name not in winners:
            job.cache.remove(name)
