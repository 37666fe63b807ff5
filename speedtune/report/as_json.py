"""A result as the object that `--json` prints."""

from typing import Any

from speedtune.config import as_dict
from speedtune.report.verdict import bottleneck, epoch_seconds, seconds_saved
from speedtune.store.record import Record, Score

FORMAT_VERSION = 1


def as_json(record: Record, storage_url: str) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        **_score(record.winner),
        "speedup": record.speedup,
        "baseline": record.baseline and _score(record.baseline),
        "study": record.study,
        "storage": storage_url,
        "name": record.name,
        "created": record.created,
        "dataset": record.dataset,
        "stand_in": record.stand_in is not None,
        "stand_in_reason": record.stand_in,
        "pipeline": record.pipeline,
        "device": record.workload.device,
        "pixel_difference": record.pixel_difference or 0.0,
        "index_seconds": record.opened_in,
        "first_batch_seconds": record.first_batch,
        "copy_bytes": record.copy_bytes,
        "copy_seconds": record.copy_seconds,
        "copy_costs": record.costs,
        "reuse": record.reuse,
        "sample": record.sample,
        "condition": record.condition,
        "ranks": record.workload.ranks,
        "scaling": record.scaling,
        "waits_on": bottleneck(record),
        "step_ceiling": record.ceiling,
        "sample_seconds": _by_kind(record),
        "stages": record.stages,
        "dataloader_kwargs": record.dataloader_kwargs,
        "dataloader_samples_per_second": record.best_plain and record.best_plain.rate,
        "noisy": record.is_noisy,
        "near": record.near,
        "epoch_seconds": epoch_seconds(record),
        "epochs": record.epochs,
        "seconds_saved": seconds_saved(record),
        "tuning_seconds": record.timing.get("tuning"),
        "timed_out": record.timed_out,
        "trials": record.trials,
        "by_library": list(map(_score, record.by_library)),
        "by_batch_size": list(map(_score, record.by_batch_size)),
        "left_out": record.left_out,
        "notes": record.notes,
    }


def _score(score: Score) -> dict[str, Any]:
    return {**as_dict(score.config), "samples_per_second": score.rate, "rounds": score.rates}


def _by_kind(record: Record) -> dict[str, float]:
    seconds: dict[str, float] = {}
    for stage in record.stages.get("baseline", []):
        seconds[stage["kind"]] = seconds.get(stage["kind"], 0.0) + stage["seconds"]
    return seconds
