"""Which libraries there are, whether each can be used, and what a setting means for it."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from importlib import metadata

from packaging.specifiers import SpecifierSet

from speedtune.config import REUSE, Config, Option
from speedtune.engines.registry import get_engine
from speedtune.errors import InputError, UnsupportedError, one_line, unknown
from speedtune.libraries.job import Job
from speedtune.libraries.protocol import Knobs, Library
from speedtune.reuse.findings import FIXED, MEANS, TRANSFORMS

ENTRY_POINTS = "speedtune.libraries"
ENGINE = "engine"
"""The one option that all libraries share."""
_REQUIRED = ("name", "module", "distributions", "install", "layouts", "format")
_NO_SAMPLER = "it reads shards from front to back, and cannot follow your sampler"


@cache
def _discover() -> dict[str, Library | str]:
    """Each entry point's library, or why it could not be loaded."""
    found: dict[str, Library | str] = {}
    for entry in metadata.entry_points(group=ENTRY_POINTS):
        try:
            library = entry.load()()
            found[entry.name] = _flaw(library, entry.value) or library
        except Exception as error:
            found[entry.name] = f"its plug-in {entry.value} fails to load ({one_line(error)})"
    return found


def _flaw(library: object, origin: str) -> str | None:
    if not isinstance(library, Library):
        return f"{origin} is not a Library"
    missing = [name for name in _REQUIRED if not hasattr(library, name)]
    if not missing and not hasattr(library.format, "name"):
        missing = ["format.name"]
    return f"its plug-in {origin} does not set {', '.join(missing)}" if missing else None


def library_names() -> list[str]:
    """Aliases aside."""
    return sorted({canonical_name(name) for name in _discover()})


def canonical_name(name: str) -> str:
    found = _discover().get(str(name).strip().lower())
    if found is None:
        raise unknown("library", name, library_names())
    return found.name if isinstance(found, Library) else name.strip().lower()


def get_library(name: str) -> Library:
    """An installed library of a version that works. It may still fail to import."""
    found = _discover()[canonical_name(name)]
    if isinstance(found, str):
        raise UnsupportedError(found)
    version = installed_version(found)
    if version is None:
        raise UnsupportedError(f"it is not installed. Run: {found.install}")
    if not SpecifierSet(found.versions).contains(version, prereleases=True):
        raise UnsupportedError(f"version {version} is installed, and {found.versions} is needed. Run: {found.install}")
    return found


def installed_version(library: Library) -> str | None:
    for name in library.distributions:
        try:
            return _version(name, tuple(sys.path))
        except metadata.PackageNotFoundError:
            continue
    return None


@cache
def _version(distribution: str, path: tuple[str, ...]) -> str:
    """Looking takes 4 ms, and a search asks hundreds of times."""
    return metadata.version(distribution)


def usable_versions(names: Sequence[str]) -> dict[str, str]:
    versions = {}
    for name in names:
        try:
            versions[name] = str(installed_version(get_library(name)))
        except (UnsupportedError, InputError):
            continue
    return versions


def load_library(name: str) -> Library:
    library = get_library(name)
    try:
        library.load()
    except Exception as error:
        raise UnsupportedError(f"it fails to import ({one_line(error)}). Run: {library.install}") from error
    return library


def refusal(library: Library, job: Job, layout: str) -> str | None:
    if layout not in library.layouts_for(job):
        return f"it has no {layout} layout, only {' and '.join(library.layouts)}"
    return refusal_in_any_layout(library, job) or job.why_not(layout) or library.refusal(job.at(layout), layout)


def refusal_in_any_layout(library: Library, job: Job) -> str | None:
    if job.source.is_stream and job.source.format not in library.native:
        return "only a DataLoader can read an IterableDataset"
    if job.loader_options.worker_init and not library.runs_worker_init:
        return "its workers cannot run your worker_init_fn"
    if job.loader_options.timeout and not library.honours_timeout:
        return "it cannot give up on a batch after your DataLoader's timeout"
    if job.start_method != "fork" and not library.honours_start_method:
        return job.why_not_forked()
    if job.loader_options.order is not None and library.format.sequential:
        return _NO_SAMPLER
    return None


def pixel_route(config: Config) -> tuple[str, str]:
    """The library, and its layout with the options that bear on pixels. One route gives one set of pixels."""
    knobs = [name for name in (*get_library(config.library).pixel_knobs, REUSE, ENGINE) if name in config.options]
    return config.library, " ".join([str(config.layout), *(f"{name}={config.options[name]}" for name in knobs)])


def _in_a_bucket(job: Job, layout: str) -> bool:
    return job.cache.bucket is not None and layout != "source"


def live_knobs(library: Library, job: Job, layout: str, workers: int) -> Knobs:
    knobs = library.knobs_for(job.at(layout), layout, workers)
    dead = [] if job.on_cuda else [*library.cuda_knobs]
    dead += library.bucket_options if not _in_a_bucket(job, layout) else []
    return {name: choices for name, choices in knobs.items() if name not in dead}


def engine_of(config: Config) -> str | None:
    return str(config.options[ENGINE]) if ENGINE in config.options else None


def with_engine(config: Config, engine: str | None) -> Config:
    return _with_option(config, ENGINE, engine)


def with_reuse(config: Config, means: Option | None) -> Config:
    return _with_option(config, REUSE, means)


def _with_option(config: Config, name: str, value: Option | None) -> Config:
    others = {each: config.options[each] for each in config.options if each != name}
    return replace(config, options=others | ({name: value} if value else {}))


def _takes_an_engine(library: Library, job: Job, config: Config) -> bool:
    job = job.at(config.layout)
    if REUSE in config.options:
        return job.findings is None or bool(job.findings.swaps)
    return job.source.images is not None and library.uses_engine(config)


def in_each_way(library: Library, job: Job, config: Config) -> list[Config]:
    """The setting with each means of reuse and each engine that is worth searching, the likely fastest first."""
    ways = []
    for means in [*(job.ways_to_reuse if library.reuses and job.may_reuse_in(config.layout) else ()), None]:
        if means and not library.uses_engine(config):
            continue
        way = with_reuse(config, means)
        engines = library.engines if _takes_an_engine(library, job, way) else ()
        # With reuse, an engine takes over only some steps. That competes with leaving them as they are.
        engines = (engines[0], *[None] * (means != TRANSFORMS)) if engines and means else engines
        ways += [with_engine(way, engine) for engine in engines or [None]]
    return ways


def normalize_config(library: Library, job: Job, config: Config) -> Config:
    """The one form of all settings that mean the same: defaults filled in, and what does not apply dropped."""
    get_engine(engine := engine_of(config))
    job = job.updated(engine_name=engine)
    if (means := config.options.get(REUSE) if library.reuses else None) not in (None, *MEANS):
        raise unknown(f"value of {REUSE}:", means, MEANS)
    for name, value in with_engine(with_reuse(config, None) if means else config, None).options.items():
        if name not in library.knobs:
            raise unknown(f"option of {library.name}:", name, [*library.knobs, ENGINE, *[REUSE] * library.reuses])
        if value not in library.knobs[name]:
            raise unknown(f"value of {name}:", value, map(str, library.knobs[name]))
    layouts = [config.layout] if config.layout else library.layouts_for(job)
    layout = next((layout for layout in layouts if not refusal(library, job, layout)), None)
    if layout is None:
        raise UnsupportedError(refusal(library, job, layouts[0]))
    if job.loader_options.order is not None and _in_a_bucket(job, layout) and library.format_for(config).sequential:
        raise UnsupportedError(_NO_SAMPLER)
    fewest = 1 if job.loader_options.timeout else 0  # only a worker can be timed out
    workers = library.workers(max(config.num_workers, fewest))
    options = {
        name: config.options[name] if config.options.get(name) in choices else choices[0]
        for name, choices in live_knobs(library, job, layout, workers).items()
    }
    prefetch = config.prefetch or 2
    config = replace(
        config, library=library.name, layout=layout, num_workers=workers, prefetch=prefetch, options=options
    )
    means = TRANSFORMS if means == FIXED and job.source.is_stream else means
    config = with_reuse(config, means if job.may_reuse_in(layout) else None)
    return with_engine(config, engine) if _takes_an_engine(library, job, config) else config


def with_default_options(library: Library, job: Job, config: Config) -> Config:
    """The library's defaults and first engine, and for a copy in a bucket what it prefers there."""
    live = live_knobs(library, job, str(config.layout), config.num_workers)
    options = {name: value for name, value in library.bucket_options.items() if name in live}
    first = in_each_way(library, job, normalize_config(library, job, replace(config, options=options)))[0]
    # The defaults may depend on the engine, which can leave none of the user's code to run.
    kept = {name: first.options[name] for name in (ENGINE, REUSE) if name in first.options}
    return normalize_config(library, job, replace(first, options=options | kept))
