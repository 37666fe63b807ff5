"""Store a job's search as an Optuna study and a result. A helper process does it, so that training never waits."""

import json
import os
import sys
import time
from dataclasses import asdict
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from speedtune.config import LAYOUTS, Config, as_dict
from speedtune.errors import SpeedtuneError, one_line

if TYPE_CHECKING:
    from speedtune.run.search import Measurement
    from speedtune.run.settings import Settings
    from speedtune.run.tuner import Tuner

_STEP = "the job's own"
_UNCONFIRMED = "The job ended before the search did, so this result is unconfirmed."


def describe(tuner: "Tuner", settings: "Settings", ranks: int) -> bytes:
    """Serialise a search for the helper process. The search must have measured the loader's own setting."""
    from speedtune.run.account import script_name

    search = tuner.search
    assert search and search.own and search.best

    def plain(trial: "Measurement") -> dict[str, Any]:
        setting, window = trial.setting, trial.window
        options = {"fast_path": setting.is_fast, "threads": setting.threads, "handover": setting.handover}
        size, workers = tuner.shape.batch_size or 1, {"num_workers": setting.workers, "prefetch": setting.prefetch}
        config = Config(library="torch", batch_size=size, layout="source", options=options, **workers)  # type: ignore[arg-type]
        ceiling = window.samples * ranks / window.worked if window.worked else None
        times = {"waiting": round(window.waiting, 3), "window_s": round(window.seconds, 2)}
        return {"config": as_dict(config), "rate": window.rate * ranks, "ceiling": ceiling, "details": times}

    described = {
        "dataset": tuner.name,
        "script": script_name(),
        "run": tuner.study,
        "samples": tuner.epoch_samples or None,
        "sample_bytes": tuner.batch_bytes // (tuner.shape.batch_size or 1),
        "ranks": ranks,
        "settings": asdict(settings),
        "trials": list(map(plain, search.trials)),
        "own": plain(search.own),
        "best": plain(search.best),
        "is_confirmed": not tuner.is_searching,
        "seconds": time.monotonic() - search.began,
    }
    return json.dumps(described).encode()


def store(search: dict[str, Any]) -> None:
    from speedtune.identity.keys import key_of
    from speedtune.identity.workload import Workload
    from speedtune.report.dashboard_note import annotate
    from speedtune.search.history import read_history
    from speedtune.search.proposer import choices_in
    from speedtune.search.study_log import StudyLog, Trial, quiet_optuna
    from speedtune.store.database import Store
    from speedtune.store.record import Record, Score
    from speedtune.system.machine import machine_identity

    def score(trial: dict[str, Any]) -> Score:
        return Score(Config(**trial["config"]), [trial["rate"]])

    dataset, script, own, best = (search[name] for name in ("dataset", "script", "own", "best"))
    data = {"kind": "job", "script": script, "dataset": dataset, "count": search["samples"]}
    workload = Workload(data, {**machine_identity(), "storage": "local"}, [], _STEP, None, "cpu", search["ranks"])
    key, results = key_of([workload.key, search["settings"], own["config"]]), Store(search["settings"]["storage"])
    choices = choices_in(score(trial).config for trial in search["trials"]) | {"layout": list(LAYOUTS)}
    about = {"dataset": dataset, "pipeline": "the script's own", "run": search["run"]}
    with quiet_optuna(), results.studies(create=True) as storage:
        log = StudyLog(
            storage, key_of([key, time.time_ns()]), f"{dataset}, in {script}", choices, fresh=True, about=about
        )
        for trial in search["trials"]:
            config = score(trial).config
            number = log.begin(config, "baseline" if trial == own else "the job's search")
            log.end(number, Trial(config, "complete", trial["rate"]), trial["details"])
        record = Record(
            workload=workload,
            request_key=key,
            name=None,
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            study=log.name,
            dataset=dataset,
            named=None,
            stand_in=None,
            pipeline=about["pipeline"],
            arguments={},
            winner=score(best),
            baseline=score(own),
            by_library=[score(best)],
            by_batch_size=[],
            left_out={},
            trials={"complete": len(search["trials"])},
            pixel_difference=None,
            sample_bytes=search["sample_bytes"],
            copy=None,
            copy_bytes=0,
            versions={},
            notes=[] if search["is_confirmed"] else [_UNCONFIRMED],
            own_baseline=True,
            in_a_job=True,
            token=log.token,
            confirmed=search["is_confirmed"],
            epoch_samples=search["samples"],
            ceiling=[best["ceiling"]] if best["ceiling"] else [],
            waiting={"winner": best["details"]["waiting"], "baseline": own["details"]["waiting"]},
        )
        results.add(record)
        log.note("winner", str(record.winner.config))
        log.set_status("finished", seconds=search["seconds"])
    annotate(results, read_history(results, token=record.token))


if __name__ == "__main__":
    os.nice(19)
    try:
        store(json.load(sys.stdin))
    except Exception as error:
        print(error if isinstance(error, SpeedtuneError) else one_line(error))
        sys.exit(1)
