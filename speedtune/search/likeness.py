"""Describe a job's workload, and find stored results for similar jobs."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from speedtune.identity.differences import names_of
from speedtune.identity.fingerprint import essentials_only, fingerprint
from speedtune.identity.named_settings import named_settings
from speedtune.identity.workload import Likeness, Workload
from speedtune.measure.training import Training
from speedtune.planning.describing import own_objects, pipeline_identity
from speedtune.planning.job import Job
from speedtune.store.lookup import where_and_what
from speedtune.store.record import Record

_COUNTS, _SIZES = 1.5, 1.25
"""In a near match, the number of samples and their mean size may differ by these factors."""
_STATISTICS = ("count", "bytes", "largest", "classes", "code", "shards", "data_version")


def workload_fields(job: Job, training: Training, ranks: int) -> dict[str, Any]:
    return {
        **where_and_what(job.source, job.cache),
        "transform": pipeline_identity(job),
        "model": training.model_identity(),
        "step_time": training.step_time,
        "device": job.device.partition(":")[0],
        "ranks": ranks,
    }


def likeness_of(job: Job, training: Training) -> Likeness:
    classes, objects = own_objects(job)
    with essentials_only():
        fields = workload_fields(job, training, 1)
        code = fingerprint(classes)
    settings = {**objects, "model": training.step}
    return Likeness(
        {name: fields[name] for name in settings},
        code,
        {
            name: {path.removeprefix("Compose."): text for path, text in named_settings(value).items()}
            for name, value in settings.items()
        },
    )


def nearest(records: Iterable[Record], wanted: Mapping[str, Any], likeness: Callable[[], Likeness]) -> Record | None:
    """Return the first result of a full search for nearly this job. Fields not in `wanted` match anything."""
    searched = (each for each in records if each.likeness and each.confirmed and each.near is None)
    return next(
        (each for each in searched if _is_near(each.workload, wanted) and each.likeness["code"] == likeness().code),
        None,
    )


def _is_near(stored: Workload, wanted: Mapping[str, Any]) -> bool:
    if not stored.has({name: value for name, value in wanted.items() if name not in ("data", "transform", "model")}):
        return False
    both = stored, replace(stored, **wanted)
    steps = [names_of([*each.transform, each.model or ""]) for each in both]
    rest = [{name: value for name, value in each.data.items() if name not in _STATISTICS} for each in both]
    counts = [each.data["count"] or 1 for each in both]
    sizes = [each.data.get("bytes", count) / count for each, count in zip(both, counts, strict=True)]
    return steps[0] == steps[1] and rest[0] == rest[1] and within(_COUNTS, *counts) and within(_SIZES, *sizes)


def within(times: float, *values: float) -> bool:
    return max(values) <= times * min(values)
