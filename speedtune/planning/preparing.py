"""Build a job from the user's arguments, and read as much of its data as planning needs."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from speedtune.cache.store import Cache
from speedtune.config import Config
from speedtune.copies.copy import Copy
from speedtune.copies.materialize import materialize
from speedtune.copies.snapshot import Snapshot
from speedtune.errors import InputError, SpeedtuneError, UnsupportedError
from speedtune.libraries.registry import get_library
from speedtune.libraries.shared.workers import START_METHOD
from speedtune.pipeline.boxes import joint
from speedtune.pipeline.default import DefaultPipeline
from speedtune.planning.defaults import default_transform
from speedtune.planning.job import Job
from speedtune.planning.plans import layouts_of, refusal, refusal_in_any_layout
from speedtune.sources.base import Source, Transform
from speedtune.sources.dataset.recognise import parent_of
from speedtune.system import deadline, vision
from speedtune.system.devices import device_name
from speedtune.system.log import logger
from speedtune.system.units import counted
from speedtune.system.user_code import load_object


def make_job(source: Source, transform: Transform | str | None, device: Any, cache: Cache) -> Job:
    return runnable(job_to_look_up(source, transform, device, cache))


def job_to_look_up(source: Source, transform: Transform | str | None, device: Any, cache: Cache) -> Job:
    """Return a job that is enough to look up a stored result. Its default transform is described, but not built."""
    transform = load_object(transform)
    if transform is not None and not callable(transform):
        given = repr(transform) if isinstance(transform, str) else f"a {type(transform).__name__}"
        raise InputError(f"transform must be a callable, such as a torchvision Compose, or file.py:name, not {given}.")
    if transform is not None and source.transform is not None:
        raise InputError(f"The {source.label} has a transform of its own, and transform= gives another. Keep one.")
    if transform is None:
        transform = default_transform(source, cache) if source.transform is None else source.transform
    if source.has_boxes and not isinstance(transform, DefaultPipeline):
        joint(transform)  # This raises for a step that boxes cannot follow.
    return Job(source, transform, device_name("cpu" if device is None else device), cache)


def runnable(job: Job) -> Job:
    if job.source.images:
        vision.load()
    return replace(job, transform=job.transform.build()) if isinstance(job.transform, DefaultPipeline) else job


def inherited_transform(tuned: Job, source: Source) -> Transform | None:
    """Return the tuned transform for other data, or None for a Dataset that transforms its own images."""
    takes_it = source.images is not None or tuned.source.images is None
    return tuned.transform if source.transform is None and takes_it else None


def for_other_data(config: Config, source: Source, checked: str | None) -> Config:
    """Adapt a setting to other data. A stream keeps its own worker count, unless its key is the `checked` one."""
    if source.stream_key in (None, checked):
        return config
    if (workers := source.loader_options.num_workers or 0) != config.num_workers:
        logger.info(f"This IterableDataset is not the tuned one, so it keeps its {counted(workers, 'worker')}.")
    return replace(config, num_workers=workers, prefetch=config.prefetch or 2)


def surveyed(job: Job) -> Job:
    """Return the job with the sizes of its images. Each new file is decoded once, and an unreadable one raises."""
    images = job.source.images
    return job if images is None or job.survey is not None else job.updated(survey=images.survey(job.cache))


def with_a_snapshot(job: Job) -> Job:
    """Return the job with a snapshot of the user's Dataset if `convert=True` allows one, or with why that failed."""
    if not _lacks_snapshot(job):
        return job
    try:
        with deadline.limited(deadline.left() / 3):
            snapshot = Snapshot.of(job.source, job.cache, job.max_disk).bounded(job.sample_bound)
            source = snapshot.open(materialize(snapshot))
        return job.updated(snapshot=surveyed(replace(job, source=source)))
    except deadline.OutOfTime:
        return job.updated(snapshot="copying the Dataset would take too much of the timeout")
    except UnsupportedError as error:
        return job.updated(snapshot=str(error))


def _lacks_snapshot(job: Job) -> bool:
    is_forked = job.options.start_method == START_METHOD
    return job.source.is_opaque and job.snapshot is None and not job.source.why_no_copy and is_forked


def with_its_parent(job: Job, copy: Copy | None = None) -> Job:
    """Link a `Subset` to its parent dataset, if it covers at least half of it or the parent already has such a copy."""
    if job.parent is not None or job.scale > 1 or (found := parent_of(job.source)) is None:
        return job
    (source, rows), relatives = found, copy.relatives().values() if copy else ()
    if 2 * len(rows) < len(source) and not any(each.lineage.whole_of for each in relatives):
        return job
    with suppress(InputError):  # An image outside the subset may be unreadable.
        parent = surveyed(replace(job, source=source, survey=None))
        whole, own = parent.contents("decoded"), job.contents("decoded")
        if whole and own and np.array_equal(whole.output_sizes, own.output_sizes) and whole.fixed == own.fixed:
            return job.updated(parent=(parent, rows))
    return job


def ready_for(job: Job, config: Config, *, prepare: bool = True) -> Job:
    """Return the job with the survey, snapshot or parent that this setting's plan needs."""
    images, library = job.source.images, get_library(config.library)
    may_stream = images is not None and images.remote and images.is_large and library.reads_s3
    layout = config.layout or layouts_of(library, job)[0]
    if layout == "source" and (may_stream or images is None) and not refusal(library, job, "source"):
        return job
    if config.layout != "source" and _lacks_snapshot(job) and not refusal_in_any_layout(library, job):
        if not prepare and Snapshot.of(job.source, job.cache, job.max_disk).entry is None:
            raise no_copy(job, config)
        return with_a_snapshot(job)
    job = surveyed(job)
    copy = copy_for(job, replace(config, layout=layout)) if images and not refusal_in_any_layout(library, job) else None
    return with_its_parent(job, copy) if copy and copy.may_be_a_parents else job


def copy_for(job: Job, config: Config, for_shuffling: bool = True) -> Copy | None:
    """Return the copy that a setting reads, or None if it reads in place."""
    library, layout = get_library(config.library), config.layout or "source"
    if layout == "source" or (contents := job.at(layout).contents(layout)) is None:
        return None
    is_remote = job.cache.bucket is not None and library.reads_s3
    copy = Copy(contents, library.format_for(config), for_shuffling, is_remote, max_disk=job.max_disk)
    if not (job.parent and copy.may_be_a_parents):
        return copy
    parent, rows = job.parent
    # A small subset needs its own shards, since sequential reads of the parent's include every other sample too.
    if (copy.format.sequential and 2 * len(rows) < len(parent.source)) or refusal(library, parent, layout):
        return copy
    return replace(copy, contents=parent.contents(layout) or contents, rows=rows)


def no_copy(job: Job, config: Config) -> SpeedtuneError:
    return SpeedtuneError(
        f"There is no {config.layout or 'converted'} copy of this data for {config.library} in {job.cache}, or "
        "the data has changed since it was made. Run `speedtune prepare`, or build a loader with prepare=True."
    )


def check_batchable(job: Job, batch_size: int) -> None:
    """Raise `InputError` for a mistake that would break batching and can be found without running the user's code."""
    if job.has_unknown_steps or (contents := job.contents("source")) is None:
        return
    if job.pipeline.first.gives == "pil":
        raise InputError("The transform gives PIL images, which cannot be batched. End it with ToTensor().")
    if len(contents.output_sizes) > 1 and batch_size > 1 and job.source.stacks and job.options.order is None:
        sizes = " and ".join(f"{height}x{width}" for height, width in contents.output_sizes[:2])
        raise InputError(
            f"The transform gives images of {sizes}, which cannot be batched. Add a crop or Resize((h, w))."
        )
