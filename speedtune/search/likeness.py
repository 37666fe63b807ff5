"""A job's workload, and what tells how like another job it is."""

from typing import Any

from speedtune.identity.fingerprint import essentials_only, fingerprint
from speedtune.identity.settings import named_settings
from speedtune.identity.workload import Likeness
from speedtune.libraries.job import Job
from speedtune.measure.training import Training
from speedtune.reuse.parts import parts_of
from speedtune.store.lookup import where_and_what


def workload_fields(job: Job, training: Training, ranks: int) -> dict[str, Any]:
    return {
        **where_and_what(job.source, job.cache),
        "transform": job.pipeline_identity(),
        "model": training.model_identity(),
        "step_time": training.step_time,
        "device": job.device.partition(":")[0],
        "ranks": ranks,
    }


def likeness_of(job: Job, training: Training) -> Likeness:
    dataset = job.source.own_dataset if job.source.is_opaque else None
    with essentials_only():
        fields = workload_fields(job, training, 1)
        code = fingerprint([type(part) for part in parts_of(dataset)])
    steps = [job.transform if job.pipeline.unknown else None, job.collate, job.source.target_transform]
    settings = {"data": dataset, "transform": [step for step in steps if step], "model": training.step}
    return Likeness(
        {name: fields[name] for name in settings},
        code,
        {
            name: {path.removeprefix("Compose."): text for path, text in named_settings(value).items()}
            for name, value in settings.items()
        },
    )
