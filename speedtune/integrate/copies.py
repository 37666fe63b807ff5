"""Make a decoded copy of a loader's images in a forked process, and open it in the job."""

from contextlib import closing
from dataclasses import dataclass
from typing import Any

from speedtune.cache.convert import Copy
from speedtune.cache.materialize import on_a_view, surveyed
from speedtune.config import Config
from speedtune.engines.registry import SEARCHED, load_engine
from speedtune.errors import SpeedtuneError, UnsupportedError
from speedtune.integrate.examination import check_alike, sample_of
from speedtune.integrate.pools import Order
from speedtune.integrate.ways import Way, own_fetch, route_of
from speedtune.libraries.job import Job
from speedtune.libraries.registry import normalize_config, with_engine
from speedtune.libraries.torch import Torch
from speedtune.loading.copies import CheckedCopy
from speedtune.measure.equivalence import checked_difference
from speedtune.reuse.dry_run import Outline
from speedtune.reuse.view import may_see_through, outline_of
from speedtune.system.units import show_bytes


@dataclass(frozen=True)
class Copied:
    config: Config
    outline: Outline | None
    """For a dataset that is seen through."""
    name: str
    family: str
    size: int
    seconds: float
    is_new: bool
    difference: float


def may_copy(job: Job) -> bool:
    source = job.source
    if source.is_opaque:
        return job.may_reuse and job.loader_options.batched and not source.is_stream and len(source) > 0
    return source.format == "files" and job.cache.bucket is None


def make_copy(job: Job, collate: Any, index: Any, room: int, tolerance: float) -> Copied:
    outline = outline_of(job.source) if job.source.is_opaque and may_see_through(job.source) else None
    if job.source.is_opaque and outline is None:
        raise UnsupportedError("the Dataset does more than read images and transform them")
    engine = SEARCHED[0] if load_engine(SEARCHED[0]).loads_quickly() else SEARCHED[1]
    config = Config(library=Torch.name, layout="decoded", batch_size=job.loader_options.batch_size or 1)
    images = on_a_view(job, outline) if outline else job
    some = sample_of(images)
    _check_room(Copy.of(some, config).expected_bytes * len(job.source) // len(some.source), room)
    job = job.updated(frozen=surveyed(images)) if outline else surveyed(job)
    config = route_of(normalize_config(Torch(), job, with_engine(config, engine)))
    copy = Copy.of(job, config)
    _check_room(copy.expected_bytes, room)
    is_new = copy.entry is None
    try:
        with closing(CheckedCopy(copy, may_write=True, may_bypass=False)) as checked:
            difference = checked_difference(Torch(), checked, config, tolerance)
            ours = Way(job, config, collate, copy=checked).fetcher(1)(Order(0, index, 0))
            check_alike(ours, own_fetch(job, collate)(index), exactly=False)
    except SpeedtuneError:
        if is_new:
            copy.remove()
        raise
    entry = copy.entry
    assert entry is not None
    return Copied(config, outline, copy.name, copy.family, entry.size, entry.seconds, is_new, difference)


def _check_room(needed: int, room: int) -> None:
    if needed > room:
        raise UnsupportedError(f"it needs about {show_bytes(needed)}, and max_disk leaves {show_bytes(room)}")


def open_copy(job: Job, copied: Copied) -> tuple[Job, CheckedCopy]:
    """It decodes nothing, since the images' sizes are in the cache by now."""
    if copied.outline:
        job = job.updated(frozen=surveyed(on_a_view(job, copied.outline)))
    copy = Copy.of(job := surveyed(job), copied.config)
    if copy.name != copied.name or copy.entry is None:
        raise UnsupportedError("the files changed while they were being copied")
    return job, CheckedCopy(copy, may_write=False, may_bypass=False)
