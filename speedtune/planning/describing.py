"""Describe a job, both for the key of its stored result and in words for reports."""

from typing import Any

from speedtune.identity.fingerprint import fingerprint, name_of
from speedtune.pipeline.default import describe
from speedtune.planning.job import Job
from speedtune.sources.dataset.stock import parts_of


def pipeline_identity(job: Job) -> list[str]:
    targets = job.source.target_transform
    labels = [f"labels: {name_of(targets)} {fingerprint(targets)}"] if targets else []
    return job.pipeline.identity() + labels + job.options.identity()


def pipeline_in_words(job: Job) -> str:
    return "inside your Dataset" if job.source.is_opaque and job.transform is None else describe(job.transform)


def own_objects(job: Job) -> tuple[list[type], dict[str, Any]]:
    """Return the classes in the user's Dataset, and the objects whose settings set this job apart from similar ones."""
    dataset = job.source.own_dataset if job.source.is_opaque else None
    steps = [job.transform if job.pipeline.unknown else None, job.options.collate, job.source.target_transform]
    return list(map(type, parts_of(dataset))), {"data": dataset, "transform": [step for step in steps if step]}


def forbids_reuse(job: Job) -> bool:
    return job.source.is_opaque and not job.source.allows_reuse


def is_detection(job: Job) -> bool:
    return job.source.has_boxes
