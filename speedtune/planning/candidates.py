"""List every distinct setting that can run for a job, and the reason for each one that cannot."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import chain, product

from speedtune.config import ENGINE, LAYOUTS, READS, REUSE, TRANSFORMS, Config, with_option
from speedtune.errors import InputError, UnsupportedError
from speedtune.identity.holdings import generators_in
from speedtune.libraries.protocol import Library
from speedtune.libraries.registry import get_library, library_names
from speedtune.planning import plans
from speedtune.planning.job import Job
from speedtune.planning.plans import build_plan, pixel_route
from speedtune.planning.space import Space
from speedtune.system.log import logger
from speedtune.system.units import counted

_MOVES_OWN_CODE = "would move your own code from its workers into the training process"


@dataclass
class Candidates:
    """The settings that a search may try, and the reasons why others are excluded."""

    settings: list[Config]
    baseline: Config
    probes: list[Config]
    """These are tried first: a sensible setting for each library, and then for each of its other layouts."""
    left_out: dict[tuple[str, str | None], str]
    """The reasons for exclusion are keyed by library and layout. A layout of None means all layouts."""
    barred_workers: dict[int, str]
    """These worker counts would change the samples. Each maps to the reason."""
    skipped: dict[str, str] = field(default_factory=dict)
    """These kinds of setting could not have won. Each maps to the reason."""

    def baseline_at(self, batch_size: int) -> Config:
        return replace(self.baseline, batch_size=batch_size)

    def is_baseline(self, config: Config) -> bool:
        return config == self.baseline_at(config.batch_size)

    def leave_out(self, config: Config, reason: str, *, on_any_engine: bool = True) -> None:
        """Exclude this setting, and every setting that produces its pixels with the same code."""
        if (route := pixel_route(_on_any_engine(config) if on_any_engine else config)) not in self.left_out:
            logger.info(f"Leaving out {config.library} ({route[1]}): {reason}")
        self.left_out[route] = reason

    def is_left_out(self, config: Config) -> bool:
        return bool(self.left_out) and any(
            pixel_route(each) in self.left_out for each in (config, _on_any_engine(config))
        )

    def reasons(self) -> dict[str, str]:
        """Return why each thing was excluded. A library's layouts that share a reason are listed together."""
        layouts: dict[tuple[str, str], list[str | None]] = {}
        for (library, layout), reason in self.left_out.items():
            layouts.setdefault((library, reason), []).append(layout)
        return (
            {
                library if None in some else f"{library} ({', '.join(map(str, some))})": reason
                for (library, reason), some in layouts.items()
            }
            | {counted(count, "worker"): reason for count, reason in self.barred_workers.items()}
            | self.skipped
        )


def candidates_for(job: Job, space: Space, cores: int, barred_workers: Mapping[int, str] = {}) -> Candidates:
    own = job.options.batch_size
    batch_size = own if own is not None and own in space.batch_size else space.batch_size[len(space.batch_size) // 2]
    barred = dict(barred_workers)
    if job.options.worker_init and job.options.num_workers:
        barred.setdefault(0, "your worker_init_fn would not run")
    elif _stays_in_workers(job) and "num_workers" not in space.chosen:
        barred.setdefault(0, f"it {_MOVES_OWN_CODE}. Name 0 in num_workers to allow that")
    usual = plans.usual_workers(job, cores)
    candidates = Candidates(
        [], plans.plain_loader(job, batch_size, usual if usual not in barred else 0 if 1 in barred else 1), [], {}, {}
    )
    candidates.barred_workers = {
        count: barred[count] for count in sorted(barred) if count in (*space.num_workers, usual)
    }
    allowed = tuple(count for count in space.num_workers if count not in barred)
    if not allowed:
        raise InputError(f"None of the chosen worker counts leaves the samples as they are:{_listed(candidates)}")
    space = replace(space, num_workers=allowed)
    libraries = []
    for name in space.libraries or library_names():
        try:
            libraries.append(get_library(name))
        except UnsupportedError as error:
            candidates.left_out[name, None] = str(error)
    # Copies in the baseline's format serve several libraries, so they have the first claim on the disk budget.
    shared = get_library(candidates.baseline.library)
    libraries.sort(key=lambda each: (each is not shared, each.format.name != shared.format.name))
    rounds: list[list[Config]] = [[] for _ in LAYOUTS]
    for library in libraries:
        for probes, layout in zip(rounds, _layouts(library, job, space, candidates), strict=False):
            candidates.settings += _settings(library, job, layout, space)
            counts = _worker_counts(library, space)
            workers = max((count for count in counts if count <= cores), default=counts[0])
            prefetch = min(space.prefetch, key=lambda depth: abs(depth - 2))
            probe = Config(
                library=library.name, layout=layout, batch_size=batch_size, num_workers=workers, prefetch=prefetch
            )
            probes.append(with_default_options(job, probe))
    if not candidates.settings:
        raise InputError(f"None of the chosen libraries can serve this job:{_listed(candidates)}")
    # Try no workers early: workers cost more than they save on cheap batches, and some datasets fail in them.
    leader = rounds[0][0]
    alone = build_plan(job, replace(leader, num_workers=0)).config
    alone_first = [alone] if alone in candidates.settings else []
    in_place = next((probe for probe in chain(*rounds) if REUSE in probe.options), None)
    reuses = _variants(job, in_place) if in_place else []
    candidates.probes = list(dict.fromkeys([*rounds[0], *alone_first, *rounds[1], *rounds[2], *reuses]))
    return candidates


def _listed(candidates: Candidates) -> str:
    return "".join(f"\n  {what}: {why}" for what, why in candidates.reasons().items())


def with_default_options(job: Job, config: Config) -> Config:
    """Return the setting with its library's default options, or its bucket defaults if the copy is in a bucket."""
    defaults = replace(config, options=get_library(config.library).bucket_options)
    is_in_a_bucket = job.cache.bucket is not None and config.layout != "source" and job.options.order is None
    return _variants(job, build_plan(job, defaults if is_in_a_bucket else replace(config, options={})).config)[0]


def _variants(job: Job, config: Config) -> list[Config]:
    """Return a variant of the setting for each engine or reuse mode worth searching, the likely fastest first."""
    library = get_library(config.library)
    if plans.may_reuse(job, config.layout):  # A stream may turn out to be too long to cache.
        kinds = (READS, TRANSFORMS, None) if job.source.is_stream else (READS, None)
        return [with_option(config, REUSE, kind) for kind in kinds]
    has_engines = job.at(config.layout).source.images and library.uses_engine(config)
    return [with_option(config, ENGINE, engine) for engine in library.engines] if has_engines else [config]


def _settings(library: Library, job: Job, layout: str, space: Space) -> list[Config]:
    settings = []
    for workers in _worker_counts(library, space):
        usual = Config(library=library.name, layout=layout, batch_size=1, num_workers=workers)
        knobs, depths = plans.live_knobs(library, job, usual), space.prefetch if workers else [0]
        for batch_size, prefetch, *values in product(space.batch_size, depths, *knobs.values()):
            options = dict(zip(knobs, values, strict=True))
            settings += _variants(
                job, replace(usual, batch_size=int(batch_size), prefetch=int(prefetch), options=options)
            )
    return settings


def _on_any_engine(config: Config) -> Config:
    return with_option(config, ENGINE, None)


def _stays_in_workers(job: Job) -> bool:
    """Return whether the user's own code runs in workers now, where its side effects miss the training process."""
    return bool(job.options.num_workers and plans.own_code(job))


def barred_for_a_stream(job: Job) -> str | None:
    """Return why an `IterableDataset` that runs without workers cannot be given any, or None if it can."""
    has_generators = not job.options.num_workers and generators_in(plans.own_code(job))
    return (
        "each would start every epoch with the same copy of the dataset's own random generator"
        if has_generators
        else None
    )


def _worker_counts(library: Library, space: Space) -> list[int]:
    return [count for count in space.num_workers if library.workers(count) == count]


def _layouts(library: Library, job: Job, space: Space, candidates: Candidates) -> list[str]:
    """Return the layouts that the library can serve, the likely fastest first, and record why others are excluded."""
    wanted = [
        layout for layout in reversed(LAYOUTS) if layout in plans.layouts_of(library, job) and layout in space.layouts
    ]
    if not wanted:
        candidates.left_out[library.name, None] = f"it has only the layouts {' and '.join(library.layouts)}"
        return []
    if not _worker_counts(library, space):
        candidates.left_out[library.name, None] = f"it cannot run with num_workers in {list(space.num_workers)}"
        return []
    in_threads = not library.uses_processes(
        Config(library=library.name, batch_size=1, num_workers=1, options={"method": "process"})
    )
    if in_threads and _stays_in_workers(job) and "libraries" not in space.chosen:
        candidates.left_out[library.name, None] = f"it {_MOVES_OWN_CODE}"
        return []
    refusals = {layout: plans.refusal(library, job, layout) for layout in wanted}
    if all(refusals.values()):
        candidates.left_out[library.name, None] = str(refusals["source" if "source" in wanted else wanted[0]])
        return []
    for layout, reason in refusals.items():
        # Do not report a layout that no library can use, unless the user asked for copies.
        if reason and (
            not plans.refusal_by_any_library(job, layout)
            or (job.source.key_options.get("convert") and layout == "decoded")
        ):
            candidates.left_out[library.name, layout] = reason
    return [layout for layout in wanted if not refusals[layout]]
