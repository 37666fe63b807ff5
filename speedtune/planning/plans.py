"""Build the plan of a setting for a job. This module decides which route a batch takes."""

from dataclasses import replace
from functools import partial

from speedtune.batches.plan import Plan, Route
from speedtune.config import COMPILED, ENGINE, ENGINES, PYTHON, READS, REUSE, REUSES, Config, Option, with_option
from speedtune.errors import UnsupportedError, unknown
from speedtune.identity.holdings import generators_in
from speedtune.libraries.protocol import Knobs, Library
from speedtune.libraries.registry import get_library
from speedtune.libraries.shared.workers import START_METHOD
from speedtune.libraries.torch import Torch
from speedtune.planning.job import Job
from speedtune.system import vision
from speedtune.system.launch import ranks_on_this_node
from speedtune.system.machine import usable_cores
from speedtune.system.seeding import Seeder

_USUAL_WORKERS = 4
_RENAMED = {(ENGINE, "numpy"): COMPILED, (REUSE, "fixed"): READS}
_NO_SAMPLER = "it reads shards from front to back, and cannot follow your sampler"


def route_for(library: Library, job: Job, config: Config) -> tuple[Route, bool]:
    """Return the route of a setting's batches, and whether it uses speedtune's optimisations (`Plan.is_fast`)."""
    source, engine = job.source, config.options.get(ENGINE, library.engines[0])
    is_the_users = config.options.get("transform") == "sample"
    if source.reads_batches and job.transform is None and job.options.collate is None:
        return Route.TENSORS, not is_the_users
    if source.is_opaque:
        return Route.STREAM if source.is_stream else Route.DATASET, REUSE in config.options
    if source.records:
        return Route.RECORDS, not is_the_users
    if is_the_users or engine == PYTHON:
        return Route.STEPS, False
    if job.pipeline.rest or job.pipeline.first.gives == "pil" or (source.has_boxes and job.options.collate):
        return Route.STEPS, True
    return Route.NATIVE if engine is None else Route.KERNELS, True


def build_plan(job: Job, config: Config) -> Plan:
    """Return a setting's plan. Its `config` has defaults filled in, and options that do not apply removed.

    Raises:
        InputError: An option or its value is unknown.
        UnsupportedError: The library cannot serve the job with this setting.
    """
    library = get_library((config := _nearest(job, config)).library)
    _check_options(library, config)
    layouts = [config.layout] if config.layout else layouts_of(library, job)
    layout = next((layout for layout in layouts if not refusal(library, job, layout)), None)
    if layout is None:
        raise UnsupportedError(refusal(library, job, layouts[0]))
    if job.options.order is not None and _in_a_bucket(job, layout) and library.format_for(config).sequential:
        raise UnsupportedError(_NO_SAMPLER)
    workers = library.workers(max(config.num_workers, 1 if job.options.timeout else 0))  # A timeout needs a worker.
    given = replace(config, library=library.name, layout=layout, num_workers=workers, prefetch=config.prefetch or 2)
    options = {
        name: given.options[name] if given.options.get(name) in choices else choices[0]
        for name, choices in live_knobs(library, job, given).items()
    }
    config = replace(given, options=options)
    if job.at(layout).source.images and library.uses_engine(config):
        config = with_option(config, ENGINE, given.options.get(ENGINE, library.engines[0]))
    elif may_reuse(job, layout):
        config = with_option(config, REUSE, given.options.get(REUSE))
    return _draft(library, job, config)


def _nearest(job: Job, config: Config) -> Config:
    """Map a stored setting that is no longer supported to the nearest one that is. Return any other unchanged."""
    options = {name: _RENAMED.get((name, str(value)), value) for name, value in config.options.items()}
    source, layout = job.source, config.layout or layouts_of(get_library(config.library), job)[0]
    is_indexed = not source.is_stream and job.options.batched and len(source) > 0
    if layout != "source" and is_indexed and may_reuse(job, "source") and not source.key_options.get("convert"):
        return replace(without_a_copy(job, config.batch_size), num_workers=config.num_workers)
    return config if options == config.options else replace(config, options=options)


def _check_options(library: Library, config: Config) -> None:
    known: Knobs = {**library.knobs, ENGINE: ENGINES, REUSE: REUSES}
    for name, value in config.options.items():
        if name not in known:
            raise unknown(f"option of {library.name}:", name, known)
        if value not in known[name]:
            raise unknown(ENGINE if name == ENGINE else f"value of {name}:", value, map(str, known[name]))


def _draft(library: Library, job: Job, config: Config) -> Plan:
    served = job.at(layout := str(config.layout))
    source, contents = served.source, served.contents(layout)
    pipeline, transform = contents.rest if contents else served.pipeline, served.transform
    if contents and contents.fixed.ops:
        transform = vision.v1.Compose(pipeline.steps)
    route, is_fast = route_for(library, served, config)
    return Plan(
        config=config,
        route=route,
        is_fast=is_fast,
        source=source,
        transform=transform,
        stage=pipeline.first,
        stored=contents,
        reads_pixels=source.images is not None and (layout == "decoded" or source.files is None),
        device=job.device,
        start_method=_start_method(job),
        in_workers=library.uses_processes(config),
        own_code=own_code(served),
        why_not_native=_why_not_native(served, layout),
    )


def own_code(job: Job) -> tuple[object, ...]:
    """Return the user's objects whose code runs for each batch, including the classes that records may contain."""
    source = job.source
    steps = job.transform if source.images is None or job.pipeline.rest else None
    samples = source.records.containers if source.records else None
    samples = source.own_dataset if source.is_opaque and not source.reads_batches else samples
    code = samples, steps, job.options.collate, source.target_transform, job.options.worker_init
    return tuple(each for each in code if each is not None)


def _start_method(job: Job) -> str:
    """Return the workers' start method: fork, unless they run user code for which the user chose another method."""
    return job.options.start_method if own_code(job) else START_METHOD


def _why_not_native(job: Job, layout: str) -> str | None:
    if job.source.images is None:
        return f"it cannot run the Dataset's code: {job.source.why}" if job.source.is_opaque else job.source.why
    if unknown := [*job.pipeline.unknown, *(["your collate_fn"] if job.options.collate else [])]:
        return f"it cannot run {', '.join(unknown)}, which only your own Python can"
    if job.options.batch_sampler is not None:
        return "its batches have one size, and your batch_sampler's may not"
    if job.pipeline.first.gives == "pil":
        return "the transform does not end in a tensor"
    if (contents := job.contents(layout)) and len(contents.output_sizes) > 1:
        return "it stacks a batch, and the transform does not give images of one size"
    return None


def may_reuse(job: Job, layout: str | None) -> bool:
    """Return whether the option `reuse` applies."""
    return layout == "source" and job.source.is_opaque and job.source.allows_reuse and not job.source.reads_batches


def layouts_of(library: Library, job: Job) -> tuple[str, ...]:
    """Return the layouts that a library offers for a job, with its default first."""
    is_native = job.source.format in library.native and "source" not in library.layouts
    return ("source", *library.layouts) if is_native else library.layouts


def live_knobs(library: Library, job: Job, config: Config) -> Knobs:
    """Return the library's options that have an effect on this setting, each with its choices."""
    dead = [] if job.device.startswith("cuda") else [*library.cuda_knobs]
    dead += library.bucket_options if not _in_a_bucket(job, str(config.layout)) else []
    return {name: each for name, each in library.knobs_for(_draft(library, job, config)).items() if name not in dead}


def _in_a_bucket(job: Job, layout: str) -> bool:
    return job.cache.bucket is not None and layout != "source"


def refusal(library: Library, job: Job, layout: str) -> str | None:
    """Return why a library cannot serve a job from a layout, or None if it can."""
    if layout not in layouts_of(library, job):
        return f"it has no {layout} layout, only {' and '.join(library.layouts)}"
    if reason := refusal_in_any_layout(library, job) or refusal_by_any_library(job, layout):
        return reason
    return library.refusal(_draft(library, job, Config(library=library.name, layout=layout, batch_size=1)))


def refusal_in_any_layout(library: Library, job: Job) -> str | None:
    if job.source.is_stream and job.source.format not in library.native:
        return "only a DataLoader can read an IterableDataset"
    if job.options.worker_init and not library.runs_worker_init:
        return "its workers cannot run your worker_init_fn"
    if job.options.timeout and not library.honours_timeout:
        return "it cannot give up on a batch after your DataLoader's timeout"
    if not library.honours_start_method and (reason := _why_not_forked(job)):
        return reason
    return _NO_SAMPLER if job.options.order is not None and library.format.sequential else None


def refusal_by_any_library(job: Job, layout: str) -> str | None:
    if layout != "source" and (reason := _why_not_forked(job)):
        return reason
    try:
        job.at(layout)
    except UnsupportedError as error:
        return str(error)
    if layout == "encoded" and job.source.files is None:
        return "the source is arrays or samples, with no files to keep encoded"
    return None


def _why_not_forked(job: Job) -> str | None:
    method = _start_method(job)
    reason = f"it forks its workers, and your DataLoader's multiprocessing_context is {method!r}"
    return None if method == START_METHOD else reason


def usual_workers(job: Job, cores: int | None = None) -> int:
    """Return the worker count of the user's `DataLoader`, or a typical count if there is none."""
    if job.options.num_workers is not None:
        return job.options.num_workers
    return min(_USUAL_WORKERS, cores or usable_cores(ranks=ranks_on_this_node()))


def plain_loader(job: Job, batch_size: int, workers: int) -> Config:
    """Return the setting of the user's `DataLoader`, or of a typical one if there is none."""
    options: dict[str, str | bool] = {"transform": "sample", "persistent": job.options.persistent}
    options |= {"pin_memory": job.options.pin_memory} if job.options.given else {}
    plain = Config(library=Torch.name, layout="source", batch_size=batch_size, num_workers=workers, options=options)
    return build_plan(job, replace(plain, prefetch=job.options.prefetch)).config


def without_a_copy(job: Job, batch_size: int) -> Config:
    """Return a fast setting that reads the data in place."""
    options: dict[str, Option] = {REUSE: READS, "persistent": job.options.persistent}
    in_place = Config(library=Torch.name, layout="source", batch_size=batch_size, options=options)
    return replace(in_place, num_workers=usual_workers(job), prefetch=job.options.prefetch)


def fallback_for(config: Config) -> Config:
    """Return the setting's only fallback, which runs the user's own steps and library calls instead of the kernels."""
    return with_option(config, ENGINE, PYTHON) if ENGINE in config.options else with_option(config, REUSE, None)


def pixel_route(config: Config) -> tuple[str, str]:
    """Return the library, and its layout with the options that affect pixels. Equal pairs give equal pixels."""
    knobs = [name for name in (*get_library(config.library).pixel_knobs, REUSE, ENGINE) if name in config.options]
    return config.library, " ".join([str(config.layout), *(f"{name}={config.options[name]}" for name in knobs)])


def seeder_for(plan: Plan, *, shuffle: bool) -> Seeder:
    """Return the seeder of the global generators, and of those in the user's own objects.

    Streams are exempt, since shuffling and then sharding needs the same draws in every worker. So are the workers of an
    unshuffled loader, which start each epoch in the same state: some programs pin their validation noise that way.
    """
    is_exempt = plan.route is Route.STREAM or (plan.options.num_workers and not shuffle)
    return Seeder(partial(generators_in, () if is_exempt else plan.own_code), not plan.options.num_workers)
