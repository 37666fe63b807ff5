"""Build loaders. Trials and training both get theirs from here."""

import warnings
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from speedtune.batches.plan import Plan, Route
from speedtune.config import Config
from speedtune.copies.checked import CheckedCopy
from speedtune.engines import kit
from speedtune.engines.draws import Draws
from speedtune.errors import InputError, UnsupportedError
from speedtune.libraries.registry import get_library, load_library
from speedtune.loading.loader import Loader
from speedtune.loading.readers import Readers
from speedtune.loading.schedule import Schedule
from speedtune.loading.stream_loader import StreamLoader
from speedtune.loading.warm_cache import WarmCache
from speedtune.planning.job import Job
from speedtune.planning.plans import build_plan, fallback_for, seeder_for
from speedtune.planning.preparing import check_batchable, copy_for, no_copy, ready_for
from speedtune.sources.base import SORTED
from speedtune.system.units import whole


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
    warm: WarmCache | None = None,
) -> Loader:
    options = job.options
    if job.source.stand_in and not for_timing:
        raise InputError(job.source.stand_in)
    if shuffle is not None and options.order is not None:
        raise InputError(f"Your {type(options.order).__name__} sets the order, so shuffle does not apply.")
    if options.sets_own_batches:
        if drop_last:
            raise InputError("Your DataLoader makes its own batches, so drop_last does not apply.")
        config = replace(config, batch_size=options.batch_size or 1)
    schedule = Schedule(
        len(job.source),
        config.batch_size,
        options.shuffle if shuffle is None else bool(shuffle),
        options.drop_last if drop_last is None else bool(drop_last),
        _drawn_seed(options.generator) if seed is None else whole("seed", seed, 0),
        pad=bool(pad),
    )
    reopen = partial(open_readers, shuffle=schedule.shuffle, prepare=prepare, for_timing=for_timing, warm=warm)
    readers = reopen(job, config)
    if shuffle and readers.plan.route is Route.STREAM:
        readers.close()
        raise InputError("An IterableDataset sets its own order, so shuffle does not apply.")
    kind = StreamLoader if readers.plan.route is Route.STREAM else Loader
    return kind(readers, schedule, shard=shard, seeded=seed is not None, open_readers=reopen)


def for_the_user(job: Job, config: Config, *, shard: bool, **keywords: Any) -> Loader:
    """Build a loader, and wrap it again in the framework's wrapper if the user's loader came in one."""
    if unfollowed := job.options.unfollowed:
        message = f"A speedtune loader does not follow your DataLoader's {', '.join(unfollowed)}. `speedtune run` does."
        warnings.warn(message, stacklevel=3)
    if (wrapper := job.source.wrapper) is None:
        return build_loader(job, config, shard=shard, **keywords)
    return wrapper.around(build_loader(job, config, shard=shard and not wrapper.splits_among_ranks, **keywords))


def _drawn_seed(generator: torch.Generator | None) -> int:
    """Draw a seed from torch, as `DataLoader` does, so that `torch.manual_seed` makes a run reproducible."""
    return int(torch.randint(2**62, (), generator=generator, device=generator.device if generator else "cpu"))


def open_readers(
    job: Job, config: Config, *, shuffle: bool, prepare: bool, for_timing: bool, warm: WarmCache | None = None
) -> Readers:
    try:
        job = ready_for(job, config, prepare=prepare)  # This reports a bad image now, not hours into training.
        check_batchable(job, config.batch_size)
        plan = _with_kernels(job, build_plan(job, config))
        plan, library = replace(plan, seeder=seeder_for(plan, shuffle=shuffle)), load_library(plan.config.library)
    except UnsupportedError as error:
        raise UnsupportedError(f"{config.library} cannot be used: {error}") from error
    if plan.config.library != get_library(config.library).name or config.layout not in (None, plan.config.layout):
        warnings.warn(f"{config} becomes {plan.config}, since {job.source.why_no_copy}.", stacklevel=5)
    if (copy := copy_for(job, plan.config, shuffle)) is None:
        if shuffle and SORTED in job.source.notes and (library.format.sequential or job.source.chunks()):
            warnings.warn(SORTED, stacklevel=5)
        return Readers(job, plan, for_timing=for_timing, warm=warm)
    if not prepare and copy.entry is None and not copy.is_damaged:
        raise no_copy(job, plan.config)
    limit = job.max_disk if copy.remote and not for_timing else 0
    return Readers(job, plan, CheckedCopy(copy, may_write=prepare, may_bypass=not for_timing, download_limit=limit))


def load_kernels() -> None:
    """Load the kernels before workers are forked, or raise `UnsupportedError`."""
    if not Draws(kit.load()).holds_the_seed():
        raise UnsupportedError("the compiled engine does not know the generators of this version of torch")


def _with_kernels(job: Job, plan: Plan) -> Plan:
    """Load the plan's kernels and return it, or return its fallback if they cannot be loaded."""
    try:
        if plan.uses_kernels:
            load_kernels()
    except UnsupportedError as error:
        if (fallback := build_plan(job, fallback_for(plan.config))).uses_kernels:
            raise
        warnings.warn(f"Going on with your own steps, which are slower, since {error}", stacklevel=6)
        return fallback
    return plan
