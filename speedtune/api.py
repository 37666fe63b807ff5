"""`tune`, `load_best` and `make_loader`."""

import os
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

from speedtune.best import Best
from speedtune.config import Config
from speedtune.data.cache import Cache
from speedtune.data.resolve import anchored, open_source
from speedtune.data.source import Transform
from speedtune.errors import InputError
from speedtune.libraries.job import Job
from speedtune.libraries.registry import library_names, usable_versions
from speedtune.loading.build import build_loader, make_job
from speedtune.loading.device import device_name
from speedtune.loading.loader import Loader
from speedtune.machine import usable_cores
from speedtune.measure.lab import Limits
from speedtune.measure.meter import Bound
from speedtune.measure.steps import Training
from speedtune.places import PathLike, user_path
from speedtune.progress import say
from speedtune.search.request import Request
from speedtune.search.space import load_space
from speedtune.search.tuning import search_and_store, stored_result
from speedtune.store.database import Store
from speedtune.store.lookup import find, where_and_what
from speedtune.store.record import Record
from speedtune.units import parse_bytes, positive, whole
from speedtune.workload import Workload

Numbers = int | Sequence[int]


def tune(
    data: Any,
    *,
    transform: Transform | None = None,
    split: str | None = None,
    data_dir: PathLike | None = None,
    model: Any = None,
    step_time: float | None = None,
    device: Any = None,
    libraries: str | Sequence[str] | None = None,
    batch_size: Numbers | None = None,
    num_workers: Numbers | None = None,
    prefetch: Numbers | None = None,
    space: PathLike | None = None,
    trials: int = 50,
    cutoff: float = 2.0,
    cutoff_batches: int | None = None,
    hang_timeout: float = 60.0,
    tolerance: float = 2.0,
    max_disk: int | str | None = None,
    seed: int | None = None,
    storage: PathLike | None = None,
    cache_dir: PathLike | None = None,
    name: str | None = None,
    fresh: bool = False,
) -> Best:
    """Find the fastest loader for `data` on this machine, and store it.

    `data` is "cifar10", "random", an image folder or a map-style `Dataset`. For `libraries`, `batch_size`,
    `num_workers` and `prefetch`, one value pins and a list is searched. The same call resumes an interrupted search,
    and returns a finished one's result without measuring. docs/reference.md describes every argument.
    """
    pins = {"libraries": libraries, "batch_size": batch_size, "num_workers": num_workers, "prefetch": prefetch}
    values = load_space(space, pins, usable_cores())
    training = Training.of(model, step_time)
    if step_time is not None and len(values.batch_size) > 1:
        raise InputError("step_time is seconds per batch, so it needs one batch size: add batch_size (--batch-size).")
    trials, seed = whole("trials", trials, 1), None if seed is None else whole("seed", seed, 0)
    limits = Limits(
        Bound(
            positive("cutoff", cutoff), None if cutoff_batches is None else whole("cutoff_batches", cutoff_batches, 1)
        ),
        positive("hang_timeout", hang_timeout),
        positive("tolerance", tolerance, or_zero=True),
        None if max_disk is None else parse_bytes("max_disk", max_disk),
    )
    store, cache = Store(storage), Cache(cache_dir)
    reopen = partial(open_source, anchored(data), cache, split=split, data_dir=data_dir and user_path(data_dir))
    device = device_name((training.device or "cpu") if device is None else device)
    job = make_job(reopen(), transform, device, cache)
    if job.source.stand_in:
        say(f"Using stand-in data: generated pixels, good for timing only. {job.source.stand_in}")
    arguments = _load_best_arguments(
        data,
        transform,
        split=split,
        data_dir=data_dir and str(user_path(data_dir)),
        model=model if isinstance(model, str) else None,
        step_time=step_time,
        batch_size=values.batch_size[0] if len(values.batch_size) == 1 else None,
        storage=storage and str(store.path),
        cache_dir=cache_dir and str(cache.root),
        name=name,
    )
    workload = Workload(**_workload_fields(job, training))
    request = Request(job, training, workload, values, limits, trials, seed, name, fresh, arguments)
    if record := stored_result(request, store):
        say(f"Using the result stored on {record.created[:10]}. To measure again: fresh=True (--fresh).")
        _warn_if_stale(record, values.libraries)
    else:
        record = search_and_store(request, store)
    return Best(record, job, partial(reopen, may_download=False))


def load_best(
    data: Any,
    *,
    transform: Transform | None = None,
    split: str | None = None,
    data_dir: PathLike | None = None,
    model: Any = None,
    step_time: float | None = None,
    device: Any = None,
    batch_size: int | None = None,
    storage: PathLike | None = None,
    cache_dir: PathLike | None = None,
    name: str | None = None,
) -> Best:
    """The newest stored result for this job on this kind of machine. It never measures or downloads.

    A model, step time, device, batch size or name that is left out matches any. Raises `NotTunedError`.
    """
    training, store, cache = Training.of(model, step_time), Store(storage), Cache(cache_dir)
    folder = data_dir and user_path(data_dir)
    reopen = partial(open_source, anchored(data), cache, split=split, data_dir=folder, may_download=False)
    device = training.device if device is None else device
    job = make_job(reopen(), transform, device, cache)
    wanted = {field: value for field, value in _workload_fields(job, training).items() if value is not None}
    if device is None:
        del wanted["device"]
    size = None if batch_size is None else whole("batch_size", batch_size, 1)
    record = find(store, wanted, batch_size=size, name=name)
    _warn_if_stale(record, ())
    if device is None:
        job.device = record.workload.device
    return Best(record, job, reopen)


def make_loader(
    data: Any,
    config: Config,
    *,
    transform: Transform | None = None,
    split: str | None = None,
    data_dir: PathLike | None = None,
    cache_dir: PathLike | None = None,
    shuffle: bool = True,
    drop_last: bool = False,
    seed: int | None = None,
    device: Any = None,
    shard: bool = True,
    pad: bool = True,
    prepare: bool = True,
) -> Loader:
    """A loader with the given setting, with no store involved. Raises `UnsupportedError` if it cannot serve the job."""
    if not isinstance(config, Config):
        raise InputError(f"config must be a speedtune.Config, such as best.config, not a {type(config).__name__}.")
    cache = Cache(cache_dir)
    job = make_job(open_source(data, cache, split=split, data_dir=data_dir), transform, device, cache)
    return build_loader(
        job, config, shuffle=shuffle, drop_last=drop_last, seed=seed, shard=shard, pad=pad, prepare=prepare
    )


def _workload_fields(job: Job, training: Training) -> dict[str, Any]:
    return {
        **where_and_what(job.source),
        "transform": job.pipeline_identity(),
        "model": training.model_identity(),
        "step_time": training.step_time,
        "device": job.device.partition(":")[0],
    }


def _load_best_arguments(data: Any, transform: Transform | None, **plain: object) -> dict[str, str]:
    arguments = {"": repr(anchored(data)) if isinstance(data, str | os.PathLike) else "dataset"}
    if transform is not None:
        arguments["transform"] = "transform"
    return arguments | {name: repr(value) for name, value in plain.items() if value is not None}


def _warn_if_stale(record: Record, searched: Sequence[str] | None) -> None:
    """`searched` are the libraries that the caller would have tuned; None is all."""
    then, winner = record.versions, record.winner.config.library
    now = usable_versions([winner, *(library_names() if searched is None else searched)])
    if winner in now and now[winner] != then.get(winner):
        change = f"{winner} {then.get(winner)}, and {now[winner]} is installed now"
        warnings.warn(f"This result may be stale: it was measured with {change}. Tune with fresh=True.", stacklevel=3)
    if new := sorted(now.keys() - then.keys()):
        say(f"Installed since this result was measured: {', '.join(new)}. To include them: fresh=True (--fresh).")
