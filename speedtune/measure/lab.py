"""Runs trials for one job, each in a process of its own.

Imports and compilation cost far more than a trial. So one process imports torch and receives the job; from it, one
process a library imports and compiles that library; and from that, each trial is forked, and killed when it is done.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import cloudpickle

from speedtune.config import Config
from speedtune.data.files import FileSource
from speedtune.data.opaque import OpaqueSource, StreamSource
from speedtune.data.source import ImageSource
from speedtune.data.tars import TarSource
from speedtune.errors import InputError, SpeedtuneError, UnsupportedError, one_line
from speedtune.libraries.job import Job
from speedtune.libraries.registry import get_library, pixel_route
from speedtune.libraries.torch import is_per_sample
from speedtune.loading.copies import Copy
from speedtune.loading.footprint import known_sample_bytes, why_too_big
from speedtune.measure import inside
from speedtune.measure.meter import Bound, Reading
from speedtune.measure.page_cache import PageCache
from speedtune.measure.process import Fault, Host
from speedtune.measure.splitting import Pass
from speedtune.measure.steps import Training
from speedtune.measure.tree import Gauge, Usage
from speedtune.progress import progress
from speedtune.units import show_bytes

SETUP_SECONDS = 600.0
"""The allowance for an import, a compilation or a stretch of conversion, which `hang_timeout` does not cover."""


@dataclass(frozen=True)
class Limits:
    bound: Bound
    hang_timeout: float
    tolerance: float
    max_disk: int | None
    max_memory: int | None = None


class OverBudget(Fault):
    """A trial was ended for using more than `max_memory`."""


def pack_setup(job: Job, training: Training) -> bytes:
    """The job by value, so that lambdas and classes from a script or a notebook cell reach the trials."""
    served = job.at("decoded") if job.is_frozen else job
    if isinstance(served.source, ImageSource):
        _ = served.survey, served.digest, served.decoded_sizes, served.output_sizes  # once, not in every trial
    try:
        return cloudpickle.dumps(inside.Setup(job, training.portable()))
    except Exception as error:
        raise InputError(
            f"The data, transform or model cannot be copied to a trial's process ({one_line(error)}). "
            "Open files and connections on first use, not in __init__."
        ) from error


def start_host() -> Host:
    with _closed_on_error(Host.start()) as host:
        try:
            host.call(inside.ready, patience=SETUP_SECONDS)
        except Fault as fault:
            raise SpeedtuneError(f"Cannot start a process for trials: {fault}") from None
    return host


def host_for_library(root: Host, name: str) -> Host:
    install = get_library(name).install
    with _closed_on_error(root.fork()) as host:
        try:
            host.call(inside.load, name, patience=SETUP_SECONDS)
        except Fault as fault:
            raise UnsupportedError(
                str(fault) if install in str(fault) else f"on import {fault}. Run: {install}"
            ) from None
    return host


class Lab:
    def __init__(self, job: Job, setup: bytes, limits: Limits) -> None:
        self._job, self._setup, self._limits = job, setup, limits
        self._disk = job.cache.free_bytes() // 2 if limits.max_disk is None else limits.max_disk
        if job.is_frozen and limits.max_disk is not None:
            self._disk -= job.at("decoded").source.stored_bytes  # type: ignore[attr-defined]
        self._root: Host | None = None
        self._hosts: dict[str, tuple[Host, set[str]]] = {}
        self._held = ExitStack()
        self._paths: dict[str, Path] = {}
        self._differences: dict[object, float] = {}
        self.copies: dict[str, int] = {}
        """The bytes of each copy used so far, by name."""
        self._count = 0
        self._page_cache = PageCache()

    def __enter__(self) -> "Lab":
        return self

    def __exit__(self, *exception: object) -> None:
        with self._held:
            if self._root:
                self._root.close()

    def admit(self, config: Config) -> float | None:
        """Get a library and layout ready; give its pixel difference. Raises `UnsupportedError` to leave it out."""
        try:
            host = self._warm_host(config)
            key = pixel_route(config)
            if isinstance(self._job.at(config.layout).source, OpaqueSource) or is_per_sample(config):
                return None  # the user's own code, run as it is
            if key not in self._differences:
                small = replace(config, num_workers=min(config.num_workers, 1), prefetch=1)
                arguments = small, self._copy_path(config), self._limits.tolerance
                with host.fork() as trial:
                    self._differences[key] = trial.call(inside.check, *arguments, patience=self._limits.hang_timeout)
            return self._differences[key]
        except Fault as fault:
            raise UnsupportedError(str(fault)) from None

    def measure(self, config: Config, floor: float = 0.0) -> tuple[Reading, Usage]:
        """Raises `Fault` if the trial fails, hangs or crashes."""
        self._count += 1
        host = self._warm_host(config)
        self._warm_files(config)
        with host.fork() as trial:
            gauge = Gauge(trial.process)
            budget = self._limits.max_memory

            def watch() -> Usage:
                usage = gauge.sample()
                if budget is not None and usage.memory > budget:
                    raise OverBudget(f"it reached {show_bytes(usage.memory)} of the {show_bytes(budget)} allowed")
                return usage

            arguments = config, self._limits.bound, floor, self._count
            tick = 0.5 if budget is None else 0.15
            reading = trial.call(
                inside.measure, *arguments, patience=self._limits.hang_timeout, on_tick=watch, tick=tick
            )
            return reading, watch()

    def why_too_big(self, config: Config) -> str | None:
        return why_too_big(self._job, config, self.sample_bytes, self._limits.max_memory)

    def read_stream(self, workers: int, seed: int, known: int | None) -> Pass:
        with self._first_host().fork() as trial:
            return trial.call(inside.read_stream, workers, seed, known, patience=self._limits.hang_timeout)

    @cached_property
    def sample_bytes(self) -> int:
        """0 if it cannot be told."""
        if self._job.runs_user_code and not isinstance(self._job.source, StreamSource):
            with suppress(Fault), self._first_host().fork() as trial:
                return trial.call(inside.weigh, patience=self._limits.hang_timeout)
        return known_sample_bytes(self._job)

    def copy_of(self, config: Config) -> Copy | None:
        if config.layout in (None, "source"):
            return None
        return Copy(self._job.at(config.layout), get_library(config.library).format, str(config.layout))

    def _warm_files(self, config: Config) -> None:
        source = self._job.source
        if copy := self.copy_of(config):
            files = (path for path in self._paths[copy.name].rglob("*") if path.is_file())
            self._page_cache.warm(copy.name, files, self.copies[copy.name])
        elif isinstance(source, FileSource):
            self._page_cache.warm("source", map(source.path, range(len(source))), int(source.file_sizes.sum()))
        elif isinstance(source, TarSource):
            self._page_cache.warm(
                "source", (each.path for each in source.shards), sum(each.size for each in source.shards)
            )

    def _first_host(self) -> Host:
        if self._root is None or not self._root.alive:
            if self._root:
                self._root.close()
            self._hosts.clear()
            self._root = start_host()
            try:
                self._root.call(inside.install, self._setup, patience=SETUP_SECONDS)
            except Fault as fault:
                raise SpeedtuneError(f"The job cannot be loaded in a trial's process: {fault}") from None
        return self._root

    def _library_host(self, name: str) -> tuple[Host, set[str]]:
        root = self._first_host()
        if name in self._hosts and not self._hosts[name][0].alive:
            self._hosts.pop(name)[0].close()
        if name not in self._hosts:
            self._hosts[name] = host_for_library(root, name), set()
        return self._hosts[name]

    def _warm_host(self, config: Config) -> Host:
        host, warm = self._library_host(config.library)
        if config.layout not in warm:
            path = self._copy_path(config)
            with _closed_on_error(host):
                host.call(inside.warm, config.library, config.layout, path, patience=SETUP_SECONDS)
            warm.add(str(config.layout))
        return host

    def _copy_path(self, config: Config) -> Path | None:
        copy = self.copy_of(config)
        if copy is None:
            return None
        if copy.name not in self._paths:
            size = copy.size
            if size is not None and self._limits.max_disk is None:
                self._disk += size  # it is not taken from the free space again
            needed, left = size or copy.expected_bytes, self._disk - sum(self.copies.values())
            if needed > left:
                raise UnsupportedError(
                    f"its copy needs {show_bytes(needed)}, and {show_bytes(max(left, 0))} of the disk budget "
                    f"(max_disk, {show_bytes(self._disk)}) is left"
                )
            if size is None:
                self._convert(config, copy)
            self._paths[copy.name] = self._held.enter_context(copy.hold()).path
            self.copies[copy.name] = copy.size or 0
        return self._paths[copy.name]

    def _convert(self, config: Config, copy: Copy) -> None:
        try:
            with (
                self._library_host(config.library)[0].fork() as writer,
                progress(copy.title, len(self._job.source)) as advance,
            ):
                writer.call(inside.convert, config.library, config.layout, patience=SETUP_SECONDS, on_beat=advance)
        except BaseException as error:
            self._job.cache.remove(copy.name)
            if isinstance(error, Fault) and error.bad_input:
                raise InputError(str(error)) from None
            raise


@contextmanager
def _closed_on_error(host: Host) -> Iterator[Host]:
    try:
        yield host
    except BaseException:
        host.close()
        raise
