"""Keep the processes that a job's trials are forked from.

Imports and compilation cost far more than a trial. So a root host imports torch and receives the job. It forks one
host per library, which imports and compiles that library. Each trial is forked from there, and killed when it is done.
"""

import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

from speedtune.errors import InputError, SpeedtuneError, UnsupportedError, one_line
from speedtune.libraries.registry import get_library
from speedtune.measure.process import entry
from speedtune.measure.process.client import Fault, Host
from speedtune.measure.process.setup import Packed, pack
from speedtune.measure.training import Training
from speedtune.planning.job import Job
from speedtune.system import deadline
from speedtune.system.launch import rank_and_world
from speedtune.system.machine import cpus_of_ranks

SETUP_SECONDS = 600.0
"""An import, a compilation or a conversion may go this long with no progress. `hang_timeout` does not cover those."""


class EngineRefused(UnsupportedError):
    """A setting is excluded for a reason that may not apply with another engine."""


def pack_setup(job: Job, training: Training, ranks: int = 1) -> tuple[entry.Setup, Packed]:
    served = job.snapshot if isinstance(job.snapshot, Job) else job
    for each in (served, *(job.parent or ())[:1]):  # Compute these once, and not in every trial.
        for contents in filter(None, map(each.contents, ("encoded", "decoded"))):
            _ = contents.digest, contents.sample_keys
    setup = entry.Setup(job.device, training != Training(), training.step is not None, cpus_of_ranks(ranks))
    if ranks > 1 and rank_and_world()[1] == 1 and "OMP_NUM_THREADS" not in os.environ:
        setup = replace(setup, settings=replace(setup.settings, threads=1))  # torchrun would set this.
    try:
        return setup, pack((job, training.portable()))
    except Exception as error:
        raise InputError(
            f"The data, transform or model cannot be copied to a trial's process ({one_line(error)}). "
            "Open connections on first use, not in __init__."
        ) from error


def start_host() -> Host:
    with closed_on_error(Host.start()) as host:
        try:
            host.call(entry.ready, timeout=SETUP_SECONDS)
        except Fault as fault:
            raise SpeedtuneError(f"Cannot start a process for trials: {fault}") from None
    return host


def host_for_library(root: Host, name: str) -> Host:
    install = get_library(name).install
    with closed_on_error(root.fork()) as host:
        try:
            host.call(entry.load, name, timeout=SETUP_SECONDS)
        except Fault as fault:
            raise UnsupportedError(
                str(fault) if install in str(fault) else f"on import {fault}. Run: {install}"
            ) from None
    return host


class Hosts:
    """The root host of a job and those of its libraries. Each is started when it is needed, and again if it dies."""

    def __init__(self, job: Job, setup: tuple[entry.Setup, Packed]) -> None:
        self._job, self._setup, self._may_unpickle = job, setup, True
        self._root: Host | None = None
        self._hosts: dict[str, tuple[Host, set[str]]] = {}
        self._why_no_kernels: str | None = None
        self.starts: dict[object, float] = {}  # This maps each one-off start to its seconds.

    def close(self) -> None:
        if self._root:
            self._root.close()

    @contextmanager
    def starting(self, what: object) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        finally:
            self.starts[what] = time.monotonic() - began

    def first(self) -> Host:
        if self._root is None or not self._root.alive:
            if self._root:
                self._root.close()
            self._hosts.clear()
            with self.starting("the first process"):
                self._root = start_host()
                try:
                    with closed_on_error(self._root):  # A host without the job must not live on, as after a timeout.
                        self._install(self._root)
                        can_fork = not self._may_unpickle or self._root.call(entry.unpickle, timeout=SETUP_SECONDS)
                except Fault as fault:
                    raise SpeedtuneError(f"The job cannot be loaded in a trial's process: {fault}") from None
            if not can_fork:  # Each trial then imports the user's modules for itself.
                self._may_unpickle = False
                self._root.close()
                return self.first()
        return self._root

    def _install(self, host: Host) -> None:
        """Send the job to a host. The file of large arrays is removed at once, since its mapping stays valid."""
        setup, packed = self._setup
        pickled, on_gpu = packed.pickled, packed.has_gpu_tensors
        if not packed.buffers:
            return host.call(entry.install, setup, pickled, None, [], on_gpu, timeout=SETUP_SECONDS)
        with self._job.cache.scratch(f"arrays-{uuid.uuid4().hex}", "a job's arrays, for its trials") as held:
            places = packed.write_buffers(path := held.path / "arrays")
            return host.call(entry.install, setup, pickled, path, places, on_gpu, timeout=SETUP_SECONDS)

    def of_library(self, name: str) -> tuple[Host, set[str]]:
        """Return a library's host, and the names of what the caller has warmed up in it."""
        root = self.first()
        if name in self._hosts and not self._hosts[name][0].alive:
            self._hosts.pop(name)[0].close()
        if name not in self._hosts:
            with self.starting(name):
                self._hosts[name] = host_for_library(root, name), set()
        return self._hosts[name]

    def load_kernels(self, host: Host) -> None:
        """Load the kernels in a library's host, compiling if needed. Time a job's cost of loading them in the root."""
        if self._why_no_kernels is None:
            try:
                with self.starting("compiling") if "kernels" not in self.starts else nullcontext():
                    host.call(entry.load_engine, timeout=SETUP_SECONDS)
            except Fault as fault:
                self._why_no_kernels = str(fault)
            except deadline.OutOfTime:
                self._why_no_kernels = "compiling the engine would take too much of the timeout"
        if self._why_no_kernels:
            raise EngineRefused(self._why_no_kernels)
        if "kernels" not in self.starts:
            with self.starting("kernels"):
                self.first().call(entry.load_engine, timeout=SETUP_SECONDS)


@contextmanager
def closed_on_error(host: Host) -> Iterator[Host]:
    try:
        yield host
    except BaseException:
        host.close()
        raise
