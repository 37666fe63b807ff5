"""A job's searches in the store. This runs in a forked process, so that no database ever holds training up."""

import os
import sys
import time
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from speedtune.config import LAYOUTS, REUSE, Config
from speedtune.errors import SpeedtuneError
from speedtune.identity.keys import key_of
from speedtune.identity.workload import Workload
from speedtune.integrate.settings import Settings
from speedtune.integrate.ways import route_of
from speedtune.libraries.job import Job
from speedtune.libraries.registry import library_names, usable_versions
from speedtune.libraries.torch import plain_loader
from speedtune.system.launch import ranks_on_this_node

if TYPE_CHECKING:
    from speedtune.integrate.preparation import Preparation
    from speedtune.integrate.search import Search

STEP = "the job's own"
_UNCONFIRMED = "The job ended before the search did, so this result is unconfirmed."


@dataclass(frozen=True)
class Stored:
    workload: Workload | None = None
    winner: Config | None = None
    is_final: bool = False
    """Whether it is from a whole search in the same job with the same settings."""


def _request_key(workload: Workload, settings: Settings, batch_size: int | None) -> str:
    return key_of([workload.key, asdict(settings), batch_size, os.path.basename(sys.argv[0])])


def look_up(job: Job, settings: Settings) -> Stored:
    """The newest winner for this data, whether `tune` or a job found it. A store that fails is named later."""
    from speedtune.store.database import Store
    from speedtune.store.lookup import find, where_and_what

    wanted = {**where_and_what(job.source, job.cache), "transform": job.pipeline_identity()}
    workload = Workload(**wanted, model=STEP, step_time=None, device="cpu", ranks=ranks_on_this_node())
    size = job.loader_options.batch_size
    try:
        record = find(Store(settings.storage), wanted, batch_size=size, name=None, reuse=settings.reuse)
    except SpeedtuneError:
        return Stored(workload)
    if record.baseline and record.baseline.config == record.winner.config:
        return Stored(workload)
    is_final = record.confirmed and record.request_key == _request_key(workload, settings, size)
    return Stored(workload, record.winner.config, is_final)


def store_search(search: "Search", preparation: "Preparation", settings: Settings) -> None:
    from speedtune.report.dashboard import annotate
    from speedtune.search.history import read_history
    from speedtune.search.outcome import plain_batches, reused_by
    from speedtune.search.proposer import choices_in
    from speedtune.search.study_log import StudyLog, Trial, quiet_optuna
    from speedtune.search.tuning import about, study_title
    from speedtune.store.database import Store
    from speedtune.store.record import Record, Score

    os.nice(10)
    job, workload, best = preparation.job, preparation.stored.workload, search.best
    assert workload is not None
    options = job.loader_options
    own = plain_loader(job, options.batch_size or 1, options.num_workers or 0)
    winner, windows = best.setting or own, search.rounds.get(best.setting) or [best.window]
    copied = preparation.copied if winner.layout != "source" else None
    way = preparation.way_for(winner) if best.setting else None
    script = os.path.basename(sys.argv[0])
    title = f"{study_title(job, None, None, None, workload.ranks)}, in {script if script.endswith('.py') else 'a job'}"
    key, store = _request_key(workload, settings, options.batch_size), Store(settings.storage)
    choices = choices_in([own, *(trial.setting for trial in search.trials if trial.setting)]) | {
        "layout": list(LAYOUTS)
    }

    def score(config: Config, rates: list[float]) -> Score:
        return Score(config, [rate * workload.ranks for rate in rates])

    with quiet_optuna(), store.studies(create=True) as storage:
        log = StudyLog(storage, key_of([key, time.time_ns()]), title, choices, fresh=True, about=about(job))
        for setting, window, origin in search.trials:
            trial = Trial(setting or own, "complete", window.rate * workload.ranks)
            details = {"waiting": round(window.waiting, 3), "window_s": round(window.seconds, 2)}
            log.end(log.begin(trial.config, origin), trial, details)
        record = Record(
            workload=workload,
            request_key=key,
            name=None,
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            study=log.name,
            dataset=job.source.label,
            named=None,
            stand_in=None,
            pipeline=job.pipeline_in_words,
            arguments={"": "dataloader"} | {name: repr(value) for name, value in _keywords(settings).items()},
            winner=score(winner, [window.rate for window in windows]),
            baseline=score(own, [window.rate for window in search.own]),
            by_library=[score(winner, [best.window.rate])],
            by_batch_size=[],
            left_out=preparation.report.left_out,
            trials={"complete": len(search.trials)},
            pixel_difference=preparation.routes.get(route_of(winner)),
            sample_bytes=preparation.report.sample_bytes,
            copy=copied.name if copied else None,
            copy_bytes=copied.size if copied else 0,
            copy_seconds=copied.seconds if copied else 0.0,
            versions=usable_versions(library_names()),
            notes=[] if search.is_confirmed else [_UNCONFIRMED],
            own_baseline=True,
            in_a_job=True,
            plain_batches=plain_batches(job),
            copy_family=copied.family if copied else None,
            token=log.token,
            confirmed=search.is_confirmed,
            epoch_samples=len(job.source) or None,
            ceiling=[window.samples * workload.ranks / window.worked for window in windows if window.worked],
            waiting={"winner": best.window.waiting, "baseline": search.own[-1].waiting},
        )
        if job.may_reuse and (job.source.is_opaque or REUSE in winner.options):
            reused = reused_by(way.job if way else job, winner)
            record = replace(record, reuse={**reused, "bytes": way.kept_bytes if way else 0})
        store.add(record)
        log.note("winner", str(winner))
        log.set_status("finished", seconds=time.monotonic() - search.began)
    annotate(store, read_history(store, token=record.token))


def _keywords(settings: Settings) -> dict[str, str]:
    given = {name: getattr(settings, name) for name in ("data_version", "cache_dir")}
    return {name: value for name, value in given.items() if value is not None}
