"""Limit the number of workers that a loader may be given under `tune_workers`."""

import resource
from contextlib import suppress

import psutil

from speedtune.system import machine
from speedtune.system.launch import ranks_on_this_node

_WORKERS_A_CORE = 4
"""Several workers can share a core, since those that wait for storage leave it free."""
_DESCRIPTORS_A_WORKER = 16
"""A worker's queue and process take file descriptors, and so does each tensor in flight."""
_BATCHES_A_WORKER = 3
"""Two batches wait in the queue while the worker makes a third."""


def most_workers(running: int, pids: list[int], batch_bytes: int) -> int:
    """Return the number at which new workers would take half of the free descriptors, /dev/shm or memory."""
    ranks, process = ranks_on_this_node(), psutil.Process()
    queued = max(1, _BATCHES_A_WORKER * batch_bytes)
    allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    more = [machine.free_memory() // ranks // (queued + _private_bytes(pids))]
    if allowed != resource.RLIM_INFINITY:
        more.append((allowed - process.num_fds()) // _DESCRIPTORS_A_WORKER)
    if shared := machine.shared_memory():
        more.append(shared[1] // ranks // queued)
    return min(running + max(0, min(more)) // 2, _WORKERS_A_CORE * machine.usable_cores(ranks=ranks))


def _private_bytes(pids: list[int]) -> int:
    """Return the memory of one worker. With none running, assume that it would copy a quarter of this process."""
    for pid in pids:
        with suppress(psutil.Error):
            return int(psutil.Process(pid).memory_full_info().uss)
    return int(psutil.Process().memory_info().rss // 4)
