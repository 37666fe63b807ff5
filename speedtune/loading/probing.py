"""Probe an opaque dataset in a worker, so that none of its code runs in the user's process."""

import pickle
import time
import uuid
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from speedtune.errors import one_line
from speedtune.libraries.job import Job
from speedtune.libraries.protocol import Task
from speedtune.libraries.shared.batches import collate_samples, collated
from speedtune.libraries.shared.workers import in_a_worker
from speedtune.loading.plan import Plan
from speedtune.loading.sampler import SamplerPlan
from speedtune.pipeline.readers import with_augmentations
from speedtune.reuse.findings import Findings
from speedtune.reuse.probe import Probe
from speedtune.reuse.stock import begins_fixed
from speedtune.reuse.stream import probe_stream
from speedtune.reuse.values import is_container
from speedtune.samples.classes import find_classes
from speedtune.system import deadline, pickling

_INDICES = 512
"""Among these, the probe looks for a few samples of each kind of dataset."""
_LONGEST_SECONDS = 300.0


def first_tasks(job: Job, batch_size: int) -> list[Task]:
    """Of some epoch. It reads the user's sampler, and so is not for their process."""
    options, plan = job.loader_options, Plan(len(job.source), batch_size, shuffle=True, drop_last=False, seed=0)
    return plan.tasks(0) if options.order is None else next(SamplerPlan(options, plan).segments(0))[0]


def probed(job: Job, seconds: float = _LONGEST_SECONDS) -> Job:
    """With the findings on its dataset, where that may be reused."""
    if job.findings is not None or not job.may_reuse:
        return job
    began = time.monotonic()
    return with_findings(job, probe(job, seconds), time.monotonic() - began)


def probe(job: Job, seconds: float = _LONGEST_SECONDS) -> bytes | str:
    """The findings in a form that can be sent to another process, or why there are none."""
    try:
        with job.cache.scratch(f"probe-{uuid.uuid4().hex}", "a look at a Dataset") as held:
            return in_a_worker(job, partial(_probe, job, held.path), min(seconds, deadline.left() / 4))
    except Exception as error:
        return one_line(error)


def with_findings(job: Job, answer: bytes | str, seconds: float = 0.0) -> Job:
    if isinstance(answer, bytes):
        try:
            findings, wanted = pickle.loads(answer)
            classes = find_classes(wanted.items(), is_container)
            return job.updated(findings=replace(findings, classes=classes, seconds=seconds))
        except Exception as error:
            answer = one_line(error)
    return job.updated(findings=Findings(why_no_cut=f"it could not be examined ({answer})", is_refused=True))


def _probe(job: Job, folder: Path) -> bytes:
    if job.source.is_stream:
        return pickling.dumps((probe_stream(job.source.own_dataset, partial(collate_samples, job), folder), {}))
    if job.source.images and not begins_fixed(job.source.images, with_augmentations(job.pipeline)):
        return pickling.dumps((Findings(), {}))
    options, size = job.loader_options, job.loader_options.batch_size or 2
    indices = np.concatenate([task.indices for task in first_tasks(job, size)[: -(-_INDICES // size)]]).tolist()
    size = len(first_tasks(job, size)[0].indices) if options.sets_own_batches else size
    is_trusted = "data_version" in job.source.key_options
    collate = partial(collate_samples if job.source.is_opaque else collated, job)
    return pickling.dumps(
        Probe(job.reused_dataset, indices, size, options.batched, collate, folder, is_trusted, job.user_code).run()
    )
