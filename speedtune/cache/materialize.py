"""The steps that read or copy a job's data. Everything else only asks the `Job` that they give back."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import partial

import numpy as np

from speedtune.cache.addition import Addition
from speedtune.cache.convert import Copy
from speedtune.cache.description import Writer
from speedtune.cache.held import HeldCopy
from speedtune.cache.snapshot import Snapshot
from speedtune.cache.team import in_a_team
from speedtune.config import Config
from speedtune.errors import DamagedCopy, InputError, SpeedtuneError, UnsupportedError
from speedtune.libraries.job import Job
from speedtune.libraries.protocol import Library
from speedtune.libraries.registry import refusal, refusal_in_any_layout
from speedtune.libraries.shared.workers import in_a_worker
from speedtune.reuse.dry_run import Outline
from speedtune.reuse.view import may_see_through, outline_of, view_from
from speedtune.sources.dataset.recognise import parent_of
from speedtune.system import deadline, vision
from speedtune.system.progress import Watch, progress
from speedtune.system.units import show_bytes

_LONGEST_LOOK = 3600.0
_most_bytes: ContextVar[int | None] = ContextVar("most_bytes", default=None)


@contextmanager
def copies_within(limit: int | None) -> Iterator[None]:
    """Within this, a local copy that would take more bytes is refused."""
    token = _most_bytes.set(limit)
    try:
        yield
    finally:
        _most_bytes.reset(token)


def materialize(copy: Copy | Snapshot, watch: Watch = progress, *, may_write: bool = True) -> HeldCopy:
    """The copy, written first if it is missing or damaged. Nothing else writes one."""
    cache = copy.job.cache
    if isinstance(copy, Snapshot):
        write, read_back = partial(copy.write, watch=watch), partial(copy.read_back, watch=watch)
        about = f"{copy.job.source.label}, {copy.count:,} samples"
        return cache.hold(copy.name, Writer(write, about, 0, read_back=read_back) if may_write else None)
    if not may_write:
        return cache.hold(entry.name if (entry := copy.entry) else copy.name, None, remote=copy.remote)
    with ExitStack() as holding:
        if (entry := copy.entry) is None and copy.keys is not None and not in_a_team():
            holding.enter_context(cache.alone(f"family-{copy.family}"))  # folds that start together take turns
            entry = copy.entry
        if entry:
            with suppress(DamagedCopy):
                return cache.hold(entry.name, None, remote=copy.remote)
        addition = Addition.for_copy(copy, holding)
        if (
            not copy.remote
            and (limit := _most_bytes.get()) is not None
            and (needed := addition.new.expected_bytes) > limit
        ):
            raise UnsupportedError(f"The copy needs about {show_bytes(needed)}, and max_disk is {show_bytes(limit)}.")
        if work := (shared := addition.new.shared()).work:
            work.help_until(lambda: cache.entry(copy.name, remote=copy.remote) is not None)
            holding.enter_context(work.leading())
        return cache.hold(copy.name, replace(addition, new=shared).writer(watch), remote=copy.remote)


def surveyed(job: Job) -> Job:
    """With its images' sizes known. Each new file is decoded once, and a bad one is an error."""
    if job.source.images is None or job.surveyed is not None:
        return job
    return job.updated(surveyed=job.images.survey(job.cache))


def frozen(job: Job) -> Job:
    """With a snapshot of its opaque dataset where `convert=True` allows one, or else the reason why that failed."""
    if not _lacks_snapshot(job):
        return job
    try:
        with deadline.limited(deadline.left() / 3):
            snapshot = Snapshot.of(job).bounded()
            source = snapshot.open(materialize(snapshot))
        return job.updated(frozen=surveyed(replace(job, source=source)))
    except deadline.OutOfTime:
        return job.updated(frozen="copying the Dataset would take too much of the timeout")
    except UnsupportedError as error:
        return job.updated(frozen=str(error))


def seen_through(job: Job, shrink: Callable[[Job], Job] = lambda job: job) -> Job:
    """With a view of the images that its opaque dataset reads, if that is all it does. `shrink` takes a sample."""
    if not _lacks_view(job):
        return job
    with suppress(SpeedtuneError, RuntimeError, deadline.OutOfTime), deadline.limited(deadline.left() / 3):
        if may_see_through(job.source):
            seconds = min(_LONGEST_LOOK, deadline.left())
            if outline := pickle.loads(in_a_worker(job, lambda: pickle.dumps(outline_of(job.source)), seconds)):
                return job.updated(frozen=surveyed(shrink(on_a_view(job, outline))))
    return job.updated(frozen="it does more than read images and transform them")


def on_a_view(job: Job, outline: Outline) -> Job:
    source = view_from(job.source, outline)
    steps = [step for step in (source.transform, job.transform) if step]
    transform = vision.v1.Compose(steps) if job.transform else source.transform
    return replace(job, source=source, transform=transform, full_count=None, sample_bound=None, findings=None)


def with_its_parent(job: Job, copy: Copy | None = None) -> Job:
    """For a surveyed `Subset` that is half of its dataset or more, or whose dataset has such a copy already."""
    if job.parent or job.scale > 1 or (found := parent_of(job.source)) is None:
        return job
    (source, rows), relatives = found, copy.relatives().values() if copy else ()
    if 2 * len(rows) < len(source) and not any(each.lineage.whole_of for each in relatives):
        return job
    with suppress(InputError):  # an image that the subset leaves out may be bad
        parent = surveyed(replace(job, source=source, surveyed=None))
        if np.array_equal(parent.output_sizes, job.output_sizes) and parent.applied_once == job.applied_once:
            return job.updated(parent=(parent, rows))
    return job


def ready_for(job: Job, library: Library, config: Config, *, prepare: bool = True) -> Job:
    """With all that it takes to tell whether the library can serve it with this setting."""
    images = job.source.images
    may_stream = images is not None and images.remote and images.is_large and library.reads_s3
    in_place = (config.layout or library.layouts_for(job)[0]) == "source"
    if in_place and (may_stream or images is None) and not refusal(library, job, "source"):
        return job
    if config.layout != "source" and _lacks_snapshot(job) and not refusal_in_any_layout(library, job):
        if not prepare and Snapshot.of(job).entry is None:
            raise no_copy(job, config)
        return frozen(job)
    if in_place or refusal_in_any_layout(library, job):
        return surveyed(job)
    job, config = surveyed(seen_through(job)), replace(config, layout=config.layout or library.layouts_for(job)[0])
    return with_its_parent(job, copy) if job.source.images and (copy := Copy.of(job, config)).may_be_a_parents else job


def no_copy(job: Job, config: Config) -> SpeedtuneError:
    return SpeedtuneError(
        f"There is no {config.layout or 'converted'} copy of this data for {config.library} in {job.cache}, or "
        "the data has changed since it was made. Run `speedtune prepare`, or build a loader with prepare=True."
    )


def _lacks_snapshot(job: Job) -> bool:
    return job.source.is_opaque and job.frozen is None and not job.source.why_no_copy and job.start_method == "fork"


def _lacks_view(job: Job) -> bool:
    may_copy = job.source.is_opaque and job.may_reuse and job.loader_options.batched and len(job.source) > 0
    return may_copy and not job.source.is_stream and job.frozen is None and not job.source.key_options.get("convert")
