"""Measure and kill a process together with all its descendants."""

import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from speedtune.system import machine

_MOST_SHARE = 0.02


def family(process: psutil.Process) -> list[psutil.Process]:
    try:
        return [process, *process.children(recursive=True)]
    except psutil.Error:
        return []


def kill(processes: Iterable[psutil.Process]) -> None:
    """Send SIGKILL, which cannot be ignored. psutil checks that each pid still belongs to the same process."""
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
        # Shared memory and semaphores are named after their creator, which may die before it unlinks them.
        shared = Path("/dev/shm")
        for leftover in [*shared.glob(f"torch_{process.pid}_*"), *shared.glob(f"sem.st{process.pid}-*")]:
            with suppress(OSError):
                leftover.unlink()


@dataclass(frozen=True)
class Usage:
    memory: int = 0
    """This is the peak PSS in bytes, with shared memory. Mapped files are left out, as the OS can drop them."""
    shared_memory: int = 0
    cores: float = 0.0


def _proportional(process: psutil.Process) -> tuple[int, int]:
    """Return the process's proportional share of anonymous memory and of shared memory, in bytes."""
    with suppress(OSError, KeyError):
        lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()[1:]
        sizes = {line.split()[0]: 1024 * int(line.split()[1]) for line in lines}
        return sizes["Pss_Anon:"], sizes["Pss_Shmem:"]
    info = process.memory_full_info() if sys.platform == "linux" else process.memory_info()  # macOS allows no more.
    return getattr(info, "pss", info.rss), 0


class Gauge:
    """A monitor that samples the memory and CPU use of a process tree from outside."""

    def __init__(self, process: psutil.Process) -> None:
        self._process = process
        self._began = time.monotonic()
        self._shared_before = self._shared_now()
        self._memory = self._shared = 0
        self._cpu = self._spent = 0.0

    @staticmethod
    def _shared_now() -> int:
        return (machine.shared_memory() or (0, 0))[0]

    @property
    def is_due(self) -> bool:
        """Return whether to sample now. Reading a large memory map takes a core from the trial, so it is rationed."""
        return self._spent <= _MOST_SHARE * (time.monotonic() - self._began)

    def sample(self) -> Usage:
        began = time.monotonic()
        private, mapped, cpu = 0, 0, 0.0
        for process in family(self._process):
            with suppress(psutil.Error):
                cpu += sum(process.cpu_times()[:4])  # This includes its children that have exited.
                own, shared = _proportional(process)
                private, mapped = private + own, mapped + shared
        # A queued batch is in shared memory, but no process maps it.
        queued = self._shared_now() - self._shared_before
        self._memory, self._cpu = max(self._memory, private + max(mapped, queued)), max(self._cpu, cpu)
        self._shared = max(self._shared, queued)
        self._spent += time.monotonic() - began
        return Usage(self._memory, self._shared, self._cpu / (time.monotonic() - self._began))
