"""The public functions `tune`, `load_best` and `make_loader`."""

import functools
import os
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from speedtune.best import Best
from speedtune.cache.store import Cache
from speedtune.config import REUSES, Config, load_config
from speedtune.errors import InputError, NotTunedError, SpeedtuneError, full_disk_explained
from speedtune.identity.workload import Workload
from speedtune.libraries.registry import library_names, usable_versions
from speedtune.loading.build import for_the_user
from speedtune.loading.loader import Loader
from speedtune.loading.sampler import samples_in_an_epoch
from speedtune.measure.limits import Limits
from speedtune.measure.training import Training
from speedtune.planning.job import Job
from speedtune.planning.plans import may_reuse
from speedtune.planning.preparing import for_other_data, job_to_look_up, make_job
from speedtune.planning.space import load_space
from speedtune.search.likeness import likeness_of, nearest, workload_fields
from speedtune.search.request import Request, check_job, check_step_time, ranks_of, space_for
from speedtune.sources.base import Source, Transform
from speedtune.sources.resolve import Opener, anchored
from speedtune.store.database import Store
from speedtune.store.lookup import find
from speedtune.store.record import Record
from speedtune.system import deadline
from speedtune.system.devices import device_name, stored_device
from speedtune.system.launch import from_rank_zero
from speedtune.system.log import logger
from speedtune.system.machine import usable_cores
from speedtune.system.paths import PathLike
from speedtune.system.units import parse_bytes, positive, whole
from speedtune.system.user_code import absolute_spec, as_in_its_file, is_spec

Numbers = int | Sequence[int]
Classes = str | int | Sequence[str | int]


def tune(
    data: Any,
    *,
    transform: Transform | str | None = None,
    classes: Classes | None = None,
    split: str | None = None,
    data_dir: PathLike | None = None,
    columns: str | Sequence[str] | None = None,
    collate_fn: Callable[[Any], Any] | str | None = None,
    skip_bad: bool = False,
    convert: bool = False,
    data_version: str | int | None = None,
    reuse: bool = True,
    model: Any = None,
    step: Callable[[Any], object] | str | None = None,
    step_time: float | None = None,
    device: Any = None,
    ranks: int | None = None,
    epochs: int | None = None,
    libraries: str | Sequence[str] | None = None,
    batch_size: Numbers | None = None,
    num_workers: Numbers | None = None,
    prefetch: Numbers | None = None,
    space: PathLike | None = None,
    trials: int = 50,
    cutoff: float = 2.0,
    cutoff_batches: int | None = None,
    timeout: float | None = None,
    hang_timeout: float = 60.0,
    tolerance: float = 2.0,
    max_memory: int | str | None = None,
    max_disk: int | str | None = None,
    seed: int | None = None,
    storage: PathLike | None = None,
    cache_dir: PathLike | None = None,
    name: str | None = None,
    fresh: bool = False,
) -> Best:
    """Find the fastest loader for `data` on this machine, and store it.

    Repeating the call resumes an interrupted search, or returns a finished one's result without measuring. For a job
    very similar to a tuned one, such as another fold, a short check of that job's winner replaces the search.

    Args:
        data: "cifar10", "random", an image folder, a COCO file, WebDataset shards, Parquet or Arrow, a table of
            labels, Zarr or N5, a Deep Lake dataset, an s3:// URL, a `Dataset` or a `DataLoader`. This, `transform`,
            `collate_fn`, `model` and `step` may also be "file.py:name".
        transform: A torchvision transform, v1 or v2, or any callable. The default depends on the dataset.
        classes: The classes to keep, by name or number.
        split: The split to use, for a named dataset or a folder that has several.
        data_dir: Where CIFAR-10 is or is downloaded to, or where the images of COCO or of a table of labels are.
        columns: The fields of a sample, in order, for data that has columns or keys.
        collate_fn: The function that turns a list of samples into a batch, as in a `DataLoader`.
        skip_bad: Leave out images and rows that cannot be read.
        convert: Allow copies of your own `Dataset`. That freezes any augmentation inside it.
        data_version: Your label for the data's state. Copies of a `Dataset` persist until it changes.
        reuse: Let your own `Dataset` use the fast path, which caches decoding. Its code still runs for every sample.
        model: An `nn.Module` or a torchvision name. A copy of it trains on each batch.
        step: Your own `step(batch)`, in place of `model`.
        step_time: Seconds of simulated accelerator time per batch, in place of either. It needs a single batch size.
        device: Where batches are delivered. By default the model's device, or else the CPU.
        ranks: The number of ranks on one node. By default it is the launcher's.
        epochs: The number of epochs. The winner is then the setting that finishes them soonest, conversion included.
        libraries: The loader libraries to try. For this and the next three, one value pins and a list is searched.
        batch_size: Samples per batch. By default a `DataLoader` keeps its own.
        num_workers: Worker processes or threads, for each rank.
        prefetch: Batches that each worker prepares in advance.
        space: The name of a preset search space, or a TOML file.
        trials: The total number of trials in the study. A larger number continues the same study.
        cutoff: Seconds that a trial is timed for.
        cutoff_batches: Batches to time, in place of `cutoff`.
        timeout: Seconds for the whole call, which then returns the best so far.
        hang_timeout: Seconds without progress after which a trial is killed.
        tolerance: The mean pixel difference, out of 255, that a library or engine may have from your transform.
        max_memory: The memory limit for a trial's process and its workers together: bytes, or text such as "8GB".
        max_disk: The disk limit for all local copies or the call cache. By default all jobs share a quarter.
        seed: The random seed of the search.
        storage: The store's path, or a sqlite:/// or postgresql:// URL.
        cache_dir: Where converted copies go: a folder or an s3:// URL.
        name: A name to find the result by.
        fresh: Measure again even if a result is stored.

    Returns:
        The result. Printing it gives the summary, and `loader()` builds the winner.

    Raises:
        InputError: An argument, file or dataset cannot be used.
        SpeedtuneError: No setting could be measured, or the timeout ran out before one was.

    Example:
        >>> best = speedtune.tune(ImageFolder("photos/train", transform), batch_size=64)
        >>> for images, labels in best.loader():
        ...     ...
    """
    began = time.monotonic()
    pins = {"libraries": libraries, "batch_size": batch_size, "num_workers": num_workers, "prefetch": prefetch}
    ranks = ranks_of(ranks)
    values = load_space(space, pins, usable_cores(ranks=ranks))
    training = Training.of(model, step_time, step)
    if isinstance(data, str | os.PathLike) and not is_spec(data):
        check_step_time(training, values)  # Fail early. An object may bring its own batch size.
    trials, seed = whole("trials", trials, 1), None if seed is None else whole("seed", seed, 0)
    epochs = None if epochs is None else whole("epochs", epochs, 1)
    timeout = None if timeout is None else positive("timeout", timeout)
    limits = Limits.of(cutoff, cutoff_batches, hang_timeout, tolerance, max_disk, max_memory)
    device = device_name((training.device or "cpu") if device is None else device, ranks)

    @functools.cache
    def opened() -> tuple[Job, Opener]:
        cache = Cache(cache_dir)
        opener = Opener.of(
            data, cache, classes, split, data_dir, skip_bad, convert, data_version, reuse, columns, collate_fn
        )
        return replace(job_to_look_up(opener.open(), transform, device, cache), max_disk=limits.max_disk), opener

    def find_or_search() -> dict[str, Any]:
        store = Store(storage)
        job, opener = opened()
        settings = space_for(values, job, pinned=batch_size is not None)
        check_job(job, training, settings, ranks)
        if epochs and not samples_in_an_epoch(job.source):
            raise InputError("epochs needs a dataset, and any sampler, with a length.")
        arguments = _load_best_arguments(
            job.source,
            data,
            {"transform": transform, "collate_fn": collate_fn},
            **opener.keywords(),
            model=(absolute_spec(model) if is_spec(model) else model) if isinstance(model, str) else None,
            step_time=step_time,
            ranks=ranks if ranks > 1 else None,
            batch_size=settings.batch_size[0] if len(settings.batch_size) == 1 else None,
            storage=storage and store.name,
            cache_dir=cache_dir and str(job.cache),
            name=name,
        )
        workload = Workload(**workload_fields(job, training, ranks))
        request = Request(
            job, training, workload, settings, limits, trials, seed, name, fresh, arguments, epochs, timeout, began
        )
        if record := request.stored_result(store):
            logger.info(f"Using the result stored on {record.created[:10]}. To measure again: fresh=True (--fresh).")
            _warn_if_stale(record, settings.libraries)
            if may_reuse(job, "source") and record.reuse is None:
                logger.info("It was measured without reuse of your Dataset's work, which may be much faster.")
        return (record or _search(request, store)).to_json()

    def in_time() -> dict[str, Any]:
        try:
            with full_disk_explained(), deadline.limited(deadline.for_work(timeout, began)):
                return find_or_search()
        except deadline.OutOfTime as error:
            doing = error.doing or "starting the trials"
            raise SpeedtuneError(f"The timeout of {timeout:g} s ran out while {doing}. Allow more time.") from None

    # The other ranks open the data only afterwards, and so find it downloaded and indexed.
    return Best(Record.from_json(from_rank_zero(in_time)), *opened())


def load_best(
    data: Any,
    *,
    transform: Transform | str | None = None,
    classes: Classes | None = None,
    split: str | None = None,
    data_dir: PathLike | None = None,
    columns: str | Sequence[str] | None = None,
    collate_fn: Callable[[Any], Any] | str | None = None,
    skip_bad: bool = False,
    convert: bool = False,
    data_version: str | int | None = None,
    reuse: bool = True,
    model: Any = None,
    step: Callable[[Any], object] | str | None = None,
    step_time: float | None = None,
    device: Any = None,
    ranks: int | None = None,
    batch_size: int | None = None,
    storage: PathLike | None = None,
    cache_dir: PathLike | None = None,
    name: str | None = None,
    near: bool = False,
) -> Best:
    """Return the newest stored result for this job on this kind of machine, without measuring or downloading.

    Args:
        data: The same as was given to `tune`. So are `transform`, `classes`, `split`, `data_dir`, `columns`,
            `collate_fn`, `skip_bad`, `convert`, `data_version`, `ranks`, `storage` and `cache_dir`.
        model: A filter on results, as are `step`, `step_time`, `device` and `name`. If omitted, each matches any.
        batch_size: Also a filter. For a `DataLoader`, the default is its own batch size.
        reuse: If false, use a result whose winner caches none of your `Dataset`'s work, or else a result's baseline.
        near: If none matches, use a very similar job's, such as another fold's. Its pixels and speed go unchecked.

    Returns:
        The result, as `tune` returned it.

    Raises:
        NotTunedError: No stored result applies. The message names the nearest one, and what differs.
        InputError: An argument, file or dataset cannot be used.

    Example:
        >>> loader = speedtune.load_best("photos/train", transform=transform).loader()
    """
    training, store, cache = Training.of(model, step_time, step), Store(storage), Cache(cache_dir)
    opener = Opener.of(
        data, cache, classes, split, data_dir, skip_bad, convert, data_version, reuse, columns, collate_fn
    )
    device = training.device if device is None else device
    job = job_to_look_up(opener.open(may_download=False), transform, device, cache)
    wanted = {
        field: value for field, value in workload_fields(job, training, ranks_of(ranks)).items() if value is not None
    }
    if device is None:
        del wanted["device"]
    size = job.options.batch_size if batch_size is None else whole("batch_size", batch_size, 1)
    likeness = functools.cache(lambda: likeness_of(job, training))
    try:
        record = find(store, wanted, batch_size=size, name=name, reuse=opener.reuse, likeness=likeness)
    except NotTunedError:
        stored = store.results() if near and job.source.stream_key is None else []
        usable = filter(None, stored if opener.reuse else map(Record.without_reuse, stored))
        fitting = (
            each for each in usable if size in (None, each.winner.config.batch_size) and name in (None, each.name)
        )
        if (found := nearest(fitting, wanted, likeness)) is None:
            raise
        record = found
        logger.info(f"Using the result of {record.study!r}, which is for nearly this job.")
    _warn_if_stale(record, ())
    if device is None:
        job = job.updated(device=stored_device(record.device or record.workload.device))
    return Best(record, job.updated(max_disk=record.reuse["max_disk"] if record.reuse else record.max_disk), opener)


def make_loader(
    data: Any,
    config: Config | PathLike,
    *,
    transform: Transform | str | None = None,
    classes: Classes | None = None,
    split: str | None = None,
    data_dir: PathLike | None = None,
    columns: str | Sequence[str] | None = None,
    collate_fn: Callable[[Any], Any] | str | None = None,
    skip_bad: bool = False,
    convert: bool = False,
    data_version: str | int | None = None,
    reuse: bool = True,
    cache_dir: PathLike | None = None,
    max_disk: int | str | None = None,
    shuffle: bool | None = None,
    drop_last: bool | None = None,
    seed: int | None = None,
    device: Any = None,
    shard: bool = True,
    pad: bool = True,
    prepare: bool = True,
) -> Loader:
    """Build a loader with a setting of your choice. This needs no store, and skips the pixel check of `tune`.

    Args:
        data: The same as in `tune`, as are the keywords from `transform` to `max_disk`.
        config: A `Config`, or the path of a file from `Best.save`.
        shuffle: The same as in `Best.loader`, as are the keywords after it.

    Returns:
        The loader, as `Best.loader` gives it.

    Raises:
        UnsupportedError: The setting's library or layout cannot serve this job.
        InputError: An argument, file or dataset cannot be used.
        SpeedtuneError: `prepare` is false, and the copy is missing.

    Example:
        >>> config = speedtune.Config(library="torchdata", layout="decoded", batch_size=64, num_workers=4)
        >>> loader = speedtune.make_loader("photos/train", config, transform=transform)
    """
    from_file, stream = isinstance(config, str | os.PathLike), None
    if isinstance(config, str | os.PathLike):
        config, tuned_on, stream = load_config(config)
        device = stored_device(tuned_on) if device is None else device
    if not isinstance(config, Config):
        raise InputError(f"config must be a speedtune.Config or a file's path, not a {type(config).__name__}.")
    cache, limit = Cache(cache_dir), None if max_disk is None else parse_bytes("max_disk", max_disk)
    source = Opener.of(
        data, cache, classes, split, data_dir, skip_bad, convert, data_version, reuse, columns, collate_fn
    ).open()
    config = for_other_data(config, source, stream) if from_file else config
    job = make_job(source, transform, device, cache).updated(max_disk=limit)
    return for_the_user(
        job, config, shuffle=shuffle, drop_last=drop_last, seed=seed, shard=shard, pad=pad, prepare=prepare
    )


def _search(request: Request, store: Store) -> Record:
    # These imports are lazy, so that finding a stored result does not wait for Optuna or torchvision.
    from speedtune.report.dashboard_note import annotate
    from speedtune.search.history import read_history
    from speedtune.search.tuning import search_and_store

    record = search_and_store(request, store)
    try:
        if (history := read_history(store, token=record.token)).entries:
            annotate(store, history)
    except SpeedtuneError as error:
        logger.warning(f"the result is stored, but not its note for the dashboard. {error}")
    return record


def _load_best_arguments(source: Source, data: Any, code: dict[str, object], **plain: object) -> dict[str, str]:
    """Return the source of the `load_best` arguments. The data's script is not named, or it would import itself."""
    variable = "dataloader" if source.loader_options.given else "dataset"
    script = absolute_spec(data).rpartition(":")[0] if is_spec(data) else None

    def written(spec: str) -> str:
        is_in_the_script = absolute_spec(spec).rpartition(":")[0] == script
        return as_in_its_file(spec) if is_in_the_script else repr(absolute_spec(spec))

    arguments = {
        "": written(data) if script else repr(anchored(data)) if isinstance(data, str | os.PathLike) else variable
    }
    for name, given in code.items():
        if given is not None:
            arguments[name] = written(given) if isinstance(given, str) else name
    return arguments | {name: repr(value) for name, value in plain.items() if value is not None}


def _warn_if_stale(record: Record, searched: Sequence[str] | None) -> None:
    """Warn if a stored result is out of date. `searched` lists the libraries the caller would tune, or None for all."""
    then, winner = record.versions, record.winner.config.library
    now = usable_versions([winner, *(library_names() if searched is None else searched)])
    if winner in now and now[winner] != then.get(winner):
        change = f"{winner} {then.get(winner)}, and {now[winner]} is installed now"
        warnings.warn(f"This result may be stale: it was measured with {change}. Tune with fresh=True.", stacklevel=3)
    if record.reuse and record.reuse["means"] not in (None, *REUSES):
        change = "work of your own code was skipped, and now runs in every epoch"
        warnings.warn(f"This result is stale: when it was measured, {change}. Tune with fresh=True.", stacklevel=3)
    if new := sorted(now.keys() - then.keys()):
        logger.info(
            f"Installed since this result was measured: {', '.join(new)}. To include them: fresh=True (--fresh)."
        )
