"""Measure how much other programs use our cores during a trial."""

import time
from contextlib import suppress

import psutil

from speedtune.measure.process.family import family
from speedtune.system import machine

_SHORTEST_SECONDS = 2.0  # The OS counts CPU time in ticks, which are too coarse for shorter spans.


class Neighbours:
    def __init__(self) -> None:
        self._began, self._before = time.monotonic(), _used_by_others()

    def cores(self) -> float:
        """Return the mean cores that others used since this was created, less those beyond our CPU quota."""
        seconds = time.monotonic() - self._began
        spare = len(machine.allowed_cpus()) - machine.node_cores()
        return max(0.0, (_used_by_others() - self._before) / seconds - spare) if seconds >= _SHORTEST_SECONDS else 0.0


def _used_by_others() -> float:
    allowed, seconds = set(machine.allowed_cpus()), 0.0
    for cpu, times in enumerate(psutil.cpu_times(percpu=True)):
        if cpu in allowed:
            seconds += times.user + times.nice + times.system + getattr(times, "steal", 0.0)
    for process in family(psutil.Process()):
        with suppress(psutil.Error):
            seconds -= sum(process.cpu_times()[:4])  # This includes its children that have exited.
    return seconds
