"""Every distinct setting that can run for a job, and the reason for each that cannot."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import chain, product

from speedtune.config import LAYOUTS, REUSE, Config
from speedtune.engines.registry import FALLBACK
from speedtune.errors import InputError, UnsupportedError
from speedtune.libraries.job import Job
from speedtune.libraries.protocol import Library
from speedtune.libraries.registry import (
    engine_of,
    get_library,
    in_each_way,
    library_names,
    live_knobs,
    normalize_config,
    pixel_route,
    refusal,
    with_default_options,
    with_engine,
)
from speedtune.libraries.shared.workers import usual_workers
from speedtune.libraries.torch import plain_loader
from speedtune.search.space import Space
from speedtune.system.log import logger
from speedtune.system.units import counted


@dataclass
class Candidates:
    settings: list[Config]
    baseline: Config
    probes: list[Config]
    """A sensible setting for each library, then for each of its other layouts."""
    left_out: dict[tuple[str, str | None], str]
    """By library and layout; no layout stands for all."""
    barred_workers: dict[int, str]
    """The worker counts that would change the samples, and how."""
    is_seen_through: bool = False
    skipped: dict[str, str] = field(default_factory=dict)
    """The kinds of setting that could not have won, and why."""

    def baseline_at(self, batch_size: int) -> Config:
        return replace(self.baseline, batch_size=batch_size)

    def is_baseline(self, config: Config) -> bool:
        return config == self.baseline_at(config.batch_size)

    def leave_out(self, config: Config, reason: str, *, on_any_engine: bool = True) -> None:
        """This setting, and all that get their pixels in the same way."""
        if (route := pixel_route(with_engine(config, None) if on_any_engine else config)) not in self.left_out:
            logger.info(f"Leaving out {config.library} ({route[1]}): {reason}")
        self.left_out[route] = reason

    def is_left_out(self, config: Config) -> bool:
        return pixel_route(config) in self.left_out or pixel_route(with_engine(config, None)) in self.left_out

    def fallback_for(self, config: Config) -> Config:
        """The setting itself, unless it is left out and has an engine to fall back from."""
        return with_engine(config, FALLBACK) if engine_of(config) and self.is_left_out(config) else config

    def reasons(self) -> dict[str, str]:
        """With the layouts of a library that share a reason named together."""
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


def enumerate_candidates(job: Job, space: Space, cores: int, barred_workers: Mapping[int, str] = {}) -> Candidates:
    own = job.loader_options.batch_size
    batch_size = own if own is not None and own in space.batch_size else space.batch_size[len(space.batch_size) // 2]
    barred = dict(barred_workers)
    if job.loader_options.worker_init and job.loader_options.num_workers and job.source.is_opaque:
        barred.setdefault(0, "your worker_init_fn, which the Dataset may rely on, would not run")
    usual = usual_workers(job, cores)
    candidates = Candidates(
        [], plain_loader(job, batch_size, usual if usual not in barred else 0 if 1 in barred else 1), [], {}, {}
    )
    candidates.is_seen_through = job.is_seen_through
    candidates.barred_workers = {
        count: barred[count] for count in sorted(barred) if count in (*space.num_workers, usual)
    }
    allowed = tuple(count for count in space.num_workers if count not in barred)
    if not allowed:
        reasons = "".join(f"\n  {what}: {why}" for what, why in candidates.reasons().items())
        raise InputError(f"None of the chosen worker counts leaves the samples as they are:{reasons}")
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
            probes.append(with_default_options(library, job, probe))
    if not candidates.settings:
        reasons = "".join(f"\n  {what}: {why}" for what, why in candidates.reasons().items())
        raise InputError(f"None of the chosen libraries can serve this job:{reasons}")
    # Workers cost more than they give where a batch is cheap, and some datasets fail in them.
    leader = rounds[0][0]
    alone = normalize_config(get_library(leader.library), job, replace(leader, num_workers=0))
    # Each means of reuse has a probe, and so has none at all.
    ways = [way for probe in chain(*rounds) for way in in_each_way(get_library(probe.library), job, probe)]
    means = {
        way.options.get(REUSE): way for way in reversed(ways) if job.may_reuse_in(way.layout) and job.ways_to_reuse
    }
    alone_first = [alone] if alone in candidates.settings else []
    candidates.probes = list(
        dict.fromkeys([*rounds[0], *alone_first, *rounds[1], *rounds[2], *[*means.values()][::-1]])
    )
    return candidates


def _worker_counts(library: Library, space: Space) -> list[int]:
    return [count for count in space.num_workers if library.workers(count) == count]


def _layouts(library: Library, job: Job, space: Space, candidates: Candidates) -> list[str]:
    """Those that it can serve, the likely fastest first."""
    wanted = [layout for layout in reversed(LAYOUTS) if layout in library.layouts_for(job) and layout in space.layouts]
    if not wanted:
        candidates.left_out[library.name, None] = f"it has only the layouts {' and '.join(library.layouts)}"
        return []
    if not _worker_counts(library, space):
        candidates.left_out[library.name, None] = f"it cannot run with num_workers in {list(space.num_workers)}"
        return []
    refusals = {layout: refusal(library, job, layout) for layout in wanted}
    if all(refusals.values()):
        candidates.left_out[library.name, None] = str(refusals["source" if "source" in wanted else wanted[0]])
        return []
    for layout, reason in refusals.items():
        # A layout that no library can have is no news, unless the user asked for copies.
        if reason and (not job.why_not(layout) or (job.source.key_options.get("convert") and layout == "decoded")):
            candidates.left_out[library.name, layout] = reason
    return [layout for layout in wanted if not refusals[layout]]


def _settings(library: Library, job: Job, layout: str, space: Space) -> list[Config]:
    """An engine that knows all the steps allows more, such as threads. Other engines then drop those choices."""
    settings, widest = [], job.updated(engine_name=next(iter(library.engines), None))
    allows_more = job.at(layout).runs_user_code and not widest.at(layout).runs_user_code
    for workers in _worker_counts(library, space):
        knobs = live_knobs(library, widest if allows_more else job, layout, workers)
        for batch_size, prefetch, *values in product(
            space.batch_size, space.prefetch if workers else [0], *knobs.values()
        ):
            options = dict(zip(knobs, values, strict=True))
            config = Config(
                library=library.name,
                layout=layout,
                batch_size=int(batch_size),
                num_workers=workers,
                prefetch=int(prefetch),
                options=options,
            )
            settings += in_each_way(library, job, config)
    return list(dict.fromkeys(normalize_config(library, job, each) for each in settings)) if allows_more else settings
