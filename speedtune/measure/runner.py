"""Check and measure the settings of one job, each in a process of its own."""

import math
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

from speedtune.config import READS, REUSE, Config
from speedtune.copies.copy import Copy
from speedtune.errors import InputError, UnsupportedError
from speedtune.libraries.protocol import Folder
from speedtune.loading.sampler import samples_in_an_epoch
from speedtune.loading.warm_cache import WarmCache
from speedtune.measure.budget import CopyBudget
from speedtune.measure.equivalence import has_pixels_to_check
from speedtune.measure.filling import Filled
from speedtune.measure.hosts import SETUP_SECONDS, EngineRefused, Hosts, closed_on_error
from speedtune.measure.limits import Limits
from speedtune.measure.meter import Bound, Reading
from speedtune.measure.process import entry
from speedtune.measure.process.client import Fault, Host
from speedtune.measure.process.family import Gauge, Usage
from speedtune.measure.process.setup import Packed
from speedtune.measure.splitting import Pass
from speedtune.measure.stage_time import StageTime
from speedtune.planning.footprint import known_sample_bytes, why_too_big
from speedtune.planning.job import Job
from speedtune.planning.plans import build_plan, pixel_route, usual_workers
from speedtune.system import deadline
from speedtune.system.machine import node_cores
from speedtune.system.progress import progress, sign_of_life
from speedtune.system.units import show_bytes

_PROJECTION_SECONDS = 3.0
_BREAKDOWN_SECONDS = 0.5
_FASTER_DECODER = 2.0  # A library may decode only the part of an image that a crop keeps.
_BRIEF_SECONDS = 1.0
_CUTOFFS_TO_FILL = 10

T = TypeVar("T")


class OverBudget(Fault):
    """A trial was killed for using more than `max_memory`."""


def decodes_on_the_cpu(config: Config) -> bool:
    """Return whether the setting decodes every sample on the CPU in every epoch."""
    return not (config.layout == "decoded" or REUSE in config.options or config.options.get("run_on") == "gpu")


class TrialRunner:
    """The owner of a search's host processes, copies and call cache, which checks and measures each setting."""

    def __init__(self, job: Job, setup: tuple[entry.Setup, Packed], limits: Limits, ranks: int = 1) -> None:
        self.job = job  # The trials read this job, which may be a sample of the user's.
        self._hosts, self._limits, self._ranks = Hosts(job, setup), limits, ranks
        self.budget = CopyBudget(job)
        self.filled: Filled | None = None  # This describes the trials' call cache, once one has needed it.
        self._held = ExitStack()
        self._differences: dict[object, float] = {}
        self._count = 0
        self._too_slow: set[str] = set()
        self.converted: dict[str, float] = {}  # This maps each copy made here to its conversion seconds.
        self.loading_seconds = 0.0
        self.notes: list[str] = []  # These are shown in the summary.

    @property
    def setup_seconds(self) -> float:
        """Return the seconds spent so far on conversion and on one-off starts, such as imports and compilation."""
        return sum(self._hosts.starts.values()) + sum(self.converted.values())

    def library_seconds(self, config: Config) -> float:
        """Return the seconds that importing and compiling took for this setting."""
        parts = config.library, (config.library, config.layout), "kernels" * build_plan(self.job, config).uses_kernels
        return sum(self._hosts.starts.get(part, 0.0) for part in parts)

    def job_setup(self, config: Config, rate: float) -> float:
        """Return a job's seconds beyond running at `rate`: startup, conversion, and the epoch that fills the cache."""
        cost = self.budget.cost(config)
        filled, samples = self.filled_for(config), samples_in_an_epoch(self.job.source) or 0
        filling = max(0.0, samples / filled.rate - samples / rate) if filled and filled.size else 0.0
        return self.library_seconds(config) + (cost[1] if cost else 0.0) + filling

    def filled_for(self, config: Config) -> Filled | None:
        return self.filled if config.options.get(REUSE) == READS else None

    def _warm_cache(self, config: Config, host: Host) -> WarmCache | None:
        """Return the filled call cache if the setting uses one, or else None. Filling it may raise `Fault`."""
        if config.options.get(REUSE) != READS:
            return None
        if self.filled is None:
            job = self.job
            held = self._held.enter_context(job.cache.scratch(f"trial-{uuid.uuid4().hex}", "decoded files, for trials"))
            held.path.chmod(0o700)
            empty = WarmCache(
                held.path, min(job.disk_budget(), 2 * job.sample_bound.size if job.sample_bound else 2**62)
            )
            seconds = min(max(_BRIEF_SECONDS, _CUTOFFS_TO_FILL * self._limits.bound.seconds), deadline.left() / 8)
            usual = config if job.source.stream_key else replace(config, num_workers=usual_workers(job), prefetch=1)
            with self._hosts.starting("filling"):
                self.filled = self._in_a_fork(host, entry.fill, usual, empty, seconds)
        return self.filled.warm

    def __enter__(self) -> "TrialRunner":
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self._hosts.close()
        finally:
            self.budget.release()
            self._held.close()

    def _in_a_fork(self, host: Host, function: Callable[..., T], *arguments: Any) -> T:
        """Run a function in a new fork of the host, raising `Fault` if it fails, hangs or crashes."""
        with host.fork() as trial:
            return trial.call(function, *arguments, timeout=self._limits.hang_timeout)

    def admit(self, config: Config) -> None:
        """Prepare a setting and check its pixels. Raise `UnsupportedError` to exclude it."""
        try:
            self._again_if_damaged(config, lambda: self._admit(config))
        except Fault as fault:
            raise UnsupportedError(str(fault)) from None

    def _again_if_damaged(self, config: Config, work: Callable[[], T]) -> T:
        try:
            return work()
        except (Fault, UnsupportedError):
            if not self.budget.has_lost(config):
                raise
        self._copy_path(config)
        return work()

    def _admit(self, config: Config) -> None:
        self._warm_cache(config, host := self._warm_host(config))
        if has_pixels_to_check(build_plan(self.job, config)) and (key := pixel_route(config)) not in self._differences:
            small = replace(config, num_workers=min(config.num_workers, 1), prefetch=1)
            try:
                self._differences[key] = self._in_a_fork(host, entry.check, small, self._limits.tolerance)
            except Fault as fault:
                raise EngineRefused(str(fault)) from None

    def measure(
        self,
        config: Config,
        floor: float = 0.0,
        ranks: int | None = None,
        part: entry.Part = "both",
        brief: bool = False,
    ) -> tuple[Reading, Usage]:
        """Run a trial, raising `Fault` if it fails, hangs or crashes. `brief` halves the cutoff, down to a second."""
        bound = self._limits.bound
        if brief:
            bound = replace(bound, seconds=max(bound.seconds / 2, min(bound.seconds, _BRIEF_SECONDS)))
        return self._again_if_damaged(config, lambda: self._measure(config, bound, floor, ranks, part))

    def _measure(
        self, config: Config, bound: Bound, floor: float, ranks: int | None, part: entry.Part
    ) -> tuple[Reading, Usage]:
        self._count += 1
        host = self._warm_host(config)
        warm = self._warm_cache(config, host)
        cold = None if part == "step" else self.budget.stage(config)
        with host.fork() as trial:
            gauge = Gauge(trial.process)
            most = self._limits.max_memory
            still_running = sign_of_life(f"measuring {config}", self._limits.bound.seconds)

            def watch() -> Usage:
                usage = gauge.sample()
                if most is not None and usage.memory > most:
                    raise OverBudget(f"it reached {show_bytes(usage.memory)} of the {show_bytes(most)} allowed")
                return usage

            def on_tick() -> None:
                still_running()
                if most is not None or gauge.is_due:
                    watch()

            arguments = config, bound, floor, self._count, ranks or self._ranks, cold, part, warm
            tick = 0.5 if most is None else 0.15
            reading = trial.call(
                entry.measure, *arguments, timeout=self._limits.hang_timeout, on_tick=on_tick, tick=tick
            )
            self.loading_seconds += reading.seconds
            return reading, watch()

    def break_down(self, config: Config, *, is_plain: bool) -> list[StageTime]:
        """Return the stage times of the user's pipeline if `is_plain`, or else the setting's. Return [] on failure."""
        seconds = min(_BREAKDOWN_SECONDS, self._limits.bound.seconds)
        with suppress(Fault, deadline.OutOfTime), deadline.limited(deadline.left() / 5):
            host = self._hosts.first() if is_plain else self._warm_host(config)
            warm = self._warm_cache(config, host)
            self.budget.stage(config)
            if is_plain:
                return self._in_a_fork(host, entry.break_down, config, seconds)
            return self._in_a_fork(host, entry.break_down_a_setting, config, seconds, warm)
        return []

    def best_possible(self, config: Config) -> float:
        """Return an upper bound on the setting's rate, from the time that it must spend decoding each sample."""
        if not decodes_on_the_cpu(config):
            return math.inf
        has_files = (contents := self.job.contents("source")) and contents.survey.checksums is not None
        return _FASTER_DECODER * node_cores() / self._decoding if has_files and self._decoding else math.inf

    @cached_property
    def _decoding(self) -> float:
        with suppress(Fault):
            return self._in_a_fork(self._hosts.first(), entry.time_decoding)
        return 0.0

    def checked_difference(self, config: Config) -> float | None:
        """Return the pixel difference that `admit` found, without running a check."""
        return self._differences.get(pixel_route(config))

    def why_too_big(self, config: Config) -> str | None:
        return why_too_big(self.job, config, self.sample_bytes, self._limits.max_memory, self._ranks)

    def read_stream(self, workers: int, seed: int, known: int | None) -> Pass:
        return self._in_a_fork(self._hosts.first(), entry.read_stream, workers, seed, known)

    @cached_property
    def sample_bytes(self) -> int:
        """Return the bytes of one sample, or 0 if that is unknown."""
        if self.job.has_unknown_steps:
            with suppress(Fault, deadline.OutOfTime):
                return self._in_a_fork(self._hosts.first(), entry.weigh)
        return known_sample_bytes(self.job)

    def _warm_host(self, config: Config) -> Host:
        host, warm = self._hosts.of_library(config.library)
        if "kernels" not in warm and build_plan(self.job, config).uses_kernels:
            self._hosts.load_kernels(host)
            warm.add("kernels")
        path = self._copy_path(config)
        if config.layout not in warm:
            with closed_on_error(host), self._hosts.starting((config.library, config.layout)):
                host.call(entry.warm, config, path, timeout=SETUP_SECONDS)
            warm.add(str(config.layout))
        return host

    def _copy_path(self, config: Config) -> Folder | None:
        return self.budget.folder(config, self._convert)

    def _convert(self, config: Config, copy: Copy) -> None:
        if copy.name in self._too_slow:
            raise deadline.OutOfTime
        host, count = self._hosts.of_library(config.library)[0], len(copy.contents)
        began, first = time.monotonic(), None

        def on_beat(done: int) -> None:
            """Show progress, and raise `OutOfTime` as soon as the rest clearly cannot finish before the deadline."""
            nonlocal first
            advance(done)
            first = first or (time.monotonic(), done)
            seconds, since = time.monotonic() - first[0], done - first[1]
            if seconds > _PROJECTION_SECONDS and seconds * (count - done) > since * deadline.left() > 0:
                raise deadline.OutOfTime

        try:
            with host.fork() as writer, progress(copy.title, count) as advance:
                writer.call(entry.convert, config, timeout=SETUP_SECONDS, on_beat=on_beat)
        except BaseException as error:
            if copy.name in self.budget.made:
                self.job.cache.remove(copy.name)
            if isinstance(error, deadline.OutOfTime):
                self._too_slow.add(copy.name)
            if isinstance(error, Fault) and error.bad_input:
                raise InputError(str(error)) from None
            raise
        finally:
            self.converted[copy.name] = time.monotonic() - began
