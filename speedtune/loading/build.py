"""The one way that a loader is built, for trials and for training alike."""

import warnings
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from speedtune.cache.convert import Copy
from speedtune.cache.materialize import no_copy, ready_for
from speedtune.cache.store import Cache
from speedtune.config import REUSE, Config
from speedtune.engines.boxes import joint
from speedtune.engines.registry import FALLBACK, load_engine
from speedtune.engines.verification import verify
from speedtune.errors import InputError, UnsupportedError
from speedtune.libraries.job import Job
from speedtune.libraries.registry import engine_of, load_library, normalize_config, with_engine
from speedtune.libraries.shared.reusing import Reuse
from speedtune.loading.copies import CheckedCopy
from speedtune.loading.device import device_name
from speedtune.loading.loader import Loader
from speedtune.loading.plan import Plan
from speedtune.loading.probing import probed
from speedtune.loading.readers import Readers
from speedtune.loading.stream_loader import StreamLoader
from speedtune.pipeline.default import DefaultPipeline, default_transform
from speedtune.sources.base import SORTED, Source, Transform
from speedtune.system import vision
from speedtune.system.log import logger
from speedtune.system.units import counted, whole
from speedtune.system.user_code import load_object


def make_job(source: Source, transform: Transform | str | None, device: Any, cache: Cache) -> Job:
    return runnable(job_to_look_up(source, transform, device, cache))


def job_to_look_up(source: Source, transform: Transform | str | None, device: Any, cache: Cache) -> Job:
    """A usual pipeline is only described, which is enough to find a stored result."""
    transform = load_object(transform)
    if transform is not None and not callable(transform):
        given = repr(transform) if isinstance(transform, str) else f"a {type(transform).__name__}"
        raise InputError(f"transform must be a callable, such as a torchvision Compose, or file.py:name, not {given}.")
    if transform is not None and source.transform is not None:
        raise InputError(f"The {source.label} has a transform of its own, and transform= gives another. Keep one.")
    if transform is None:
        transform = default_transform(source, cache) if source.transform is None else source.transform
    job = Job(source, transform, device_name("cpu" if device is None else device), cache)
    if job.has_boxes and not isinstance(transform, DefaultPipeline):
        joint(transform)  # which refuses a step that boxes cannot follow
    return job


def runnable(job: Job) -> Job:
    if job.source.images:
        vision.load()
    return replace(job, transform=job.transform.build()) if isinstance(job.transform, DefaultPipeline) else job


def build_loader(
    job: Job,
    config: Config,
    *,
    shuffle: bool | None = None,
    drop_last: bool | None = None,
    seed: int | None = None,
    shard: bool = True,
    pad: bool = True,
    prepare: bool = True,
    for_timing: bool = False,
) -> Loader:
    loader_options = job.loader_options
    if job.source.stand_in and not for_timing:
        raise InputError(job.source.stand_in)
    if shuffle is not None and loader_options.order is not None:
        raise InputError(f"Your {type(loader_options.order).__name__} sets the order, so shuffle does not apply.")
    if shuffle and job.source.is_stream:
        raise InputError("An IterableDataset sets its own order, so shuffle does not apply.")
    if loader_options.sets_own_batches:
        if drop_last:
            raise InputError("Your DataLoader makes its own batches, so drop_last does not apply.")
        config = replace(config, batch_size=loader_options.batch_size or 1)
    plan = Plan(
        len(job.source),
        config.batch_size,
        loader_options.shuffle if shuffle is None else bool(shuffle),
        loader_options.drop_last if drop_last is None else bool(drop_last),
        _drawn_seed(loader_options.generator) if seed is None else whole("seed", seed, 0),
        pad=bool(pad),
    )
    kind = StreamLoader if job.source.is_stream else Loader
    open_readers = partial(_open_readers, shuffle=plan.shuffle, prepare=prepare, for_timing=for_timing)
    return kind(job, config, plan, shard=shard, seeded=seed is not None, open_readers=open_readers)


def for_the_user(job: Job, config: Config, *, shard: bool, **keywords: Any) -> Loader:
    """A loader that came in a framework's wrapper goes back in one."""
    if unfollowed := job.loader_options.unfollowed:
        message = f"A speedtune loader does not follow your DataLoader's {', '.join(unfollowed)}. `speedtune run` does."
        warnings.warn(message, stacklevel=3)
    if (wrapper := job.source.wrapper) is None:
        return build_loader(job, config, shard=shard, **keywords)
    return wrapper.around(build_loader(job, config, shard=shard and not wrapper.splits_among_ranks, **keywords))


def for_an_unchecked_stream(config: Config, source: Source) -> Config:
    """Only the tuned `IterableDataset` is known to give the same samples with the winner's workers."""
    workers = source.loader_options.num_workers or 0
    if workers != config.num_workers:
        logger.info(f"This IterableDataset is not the tuned one, so it keeps its {counted(workers, 'worker')}.")
    return replace(config, num_workers=workers, prefetch=config.prefetch or 2)


def check_batchable(job: Job, batch_size: int) -> None:
    """Mistakes that would fail a batch, and can be told without running the user's code."""
    if job.has_user_code or job.surveyed is None:
        return
    if job.pipeline.first.gives == "pil":
        raise InputError("The transform gives PIL images, which cannot be batched. End it with ToTensor().")
    if len(job.output_sizes) > 1 and batch_size > 1 and job.source.stacks and job.loader_options.order is None:
        sizes = " and ".join(f"{height}x{width}" for height, width in job.output_sizes[:2])
        raise InputError(
            f"The transform gives images of {sizes}, which cannot be batched. Add a crop or Resize((h, w))."
        )


def _drawn_seed(generator: torch.Generator | None) -> int:
    """From torch, as `DataLoader` does, so that `torch.manual_seed` makes a run repeat."""
    return int(torch.randint(2**62, (), generator=generator, device=generator.device if generator else "cpu"))


def _open_readers(job: Job, config: Config, *, shuffle: bool, prepare: bool, for_timing: bool) -> Readers:
    try:
        library = load_library(config.library)
        job = ready_for(job, library, config, prepare=prepare)  # so a bad image is named now, not hours into training
        check_batchable(job, config.batch_size)
        if REUSE in config.options and (job := probed(job)).findings and job.findings.is_refused:
            warnings.warn(
                f"Going on without reuse of your Dataset's work, since {job.findings.why_no_cut}.", stacklevel=5
            )
        config = normalize_config(library, job, config)
        config = normalize_config(library, job, _with_an_engine_that_fits(job, config, is_checked=for_timing))
    except UnsupportedError as error:
        raise UnsupportedError(f"{config.library} cannot be used: {error}") from error
    job = job.updated(engine_name=engine_of(config), reuse=None)
    if REUSE in config.options:
        return Readers(library, job.updated(reuse=Reuse(job, config)), config)
    if config.layout == "source":
        if shuffle and SORTED in job.source.notes and (library.format.sequential or job.source.chunks()):
            warnings.warn(SORTED, stacklevel=5)
        return Readers(library, job, config, keeps_downloads=not for_timing)
    copy = Copy.of(job, config, shuffle)
    if not prepare and copy.entry is None and not copy.is_damaged:
        raise no_copy(job, config)
    checked = CheckedCopy(copy, may_write=prepare, may_bypass=not for_timing, keeps_downloads=not for_timing)
    return Readers(library, job, config, checked)


def _with_an_engine_that_fits(job: Job, config: Config, *, is_checked: bool) -> Config:
    try:
        engine, served = load_engine(engine_of(config)), job.at(config.layout)
        if served.source.images and not (is_checked or REUSE in config.options or served.transforms_pairs):
            verify(engine.translate(served.pipeline))
    except UnsupportedError as error:
        warnings.warn(f"Going on with the slower {FALLBACK} engine, since {error}", stacklevel=6)
        return with_engine(config, FALLBACK)
    return config
