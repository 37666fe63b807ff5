"""From a request to a stored result."""

import os
import statistics
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import replace

from speedtune.config import LAYOUTS, Config
from speedtune.data.opaque import StreamSource
from speedtune.errors import SpeedtuneError
from speedtune.libraries.job import Job
from speedtune.loading.build import check_batchable
from speedtune.loading.sample import sampled
from speedtune.measure.lab import Lab, pack_setup
from speedtune.measure.process import Fault
from speedtune.measure.stock import Stock
from speedtune.measure.turns import exclusive_turn
from speedtune.progress import progress, say
from speedtune.search.field import Field, draw_up
from speedtune.search.finals import LEADERS, ROUNDS, choose, run_finals
from speedtune.search.journal import Journal, Trial, quiet_optuna
from speedtune.search.memory import is_ruled_out
from speedtune.search.outcome import record_of
from speedtune.search.proposer import choices_in
from speedtune.search.request import Request
from speedtune.search.streams import barred_workers
from speedtune.search.trials import Search
from speedtune.store.database import Store
from speedtune.store.record import Record, Score
from speedtune.transforms.usual import describe

_EARLIER_WINNERS = 3
_SCALING_ROUNDS = 3
_LARGE_COPY = 100_000_000


def stored_result(request: Request, store: Store) -> Record | None:
    return None if request.fresh else next(iter(store.results(request_key=request.key)), None)


def search_and_store(request: Request, store: Store) -> Record:
    space, cores, ranks = request.space, request.cores, request.workload.ranks
    job = sampled(request.job, 2 * ranks * max(space.batch_size))
    if job.scale > 1:
        say(f"Tuning on a sample of {len(job.source):,} of the {job.full_count:,} samples")
    check_batchable(job, max(space.batch_size))
    field = draw_up(job, space, cores)
    setup = pack_setup(job, request.training, ranks)
    with store.turn(request.study_key), exclusive_turn(request.study_key):
        if record := stored_result(request, store):  # the process that we waited for was tuning the same
            return record
        with quiet_optuna(), store.studies(create=True) as storage, Lab(job, setup, request.limits, ranks) as lab:
            if isinstance(job.source, StreamSource):
                field = draw_up(job, space, cores, barred_workers(job, space, cores, lab))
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
            winner = choose(scores, field.baseline_at, space.honours)
            if winner is None:
                journal.set_status("abandoned")
                raise _nothing_ran(journal.trials, field)
            record = replace(
                record_of(request, job, field, lab, journal, winner, scores),
                first_batch=statistics.median(startups[winner.config]),
                scaling=_scaling(winner.config, lab, ranks) if ranks > 1 else [],
            )
            store.add(record)
            journal.note("winner", str(winner.config))
            journal.set_status("finished")
    _remove_losers(lab.stock, store)
    return record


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


def _scaling(winner: Config, lab: Lab, ranks: int) -> list[float]:
    """The winner's global rate over its rate with one rank, in alternating rounds."""
    ratios = []
    with suppress(Fault), progress("Scaling from one rank", _SCALING_ROUNDS) as advance:
        for number in range(_SCALING_ROUNDS):
            rates = {
                count: lab.measure(winner, ranks=count)[0].rate for count in (1, ranks)[:: -1 if number % 2 else 1]
            }
            ratios.append(rates[ranks] / rates[1])
            advance(number + 1)
    return ratios


def _remove_losers(stock: Stock, store: Store) -> None:
    winners = {record.copy for record in store.results() if not record.sample}
    for name, (copy, size, _) in stock.copies.items():
        # Another machine may be training from a full copy in a bucket, and no lock says so.
        if size >= _LARGE_COPY and name not in winners and (copy.job.scale > 1 or not copy.remote):
            copy.remove()
