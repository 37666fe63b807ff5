"""The cores, memory and disk that all of a job's loaders share."""

from functools import cached_property

import psutil

from speedtune.cache.store import Cache
from speedtune.integrate.settings import Settings
from speedtune.system.launch import ranks_on_this_node
from speedtune.system.machine import free_memory, usable_cores

_WORKERS_A_CORE = 4
"""Data that waits on a disk or a network gains from more workers than cores."""
_LEAST_WORKER_BYTES = 100 << 20


class Budget:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._disk: dict[str, int] = {}

    @cached_property
    def _all_disk(self) -> int:
        given = self._settings.max_disk
        return Cache(self._settings.cache_dir).free_bytes() // 2 if given is None else given

    def disk_left(self, claimant: str) -> int:
        return max(0, self._all_disk - sum(size for name, size in self._disk.items() if name != claimant))

    def claim_disk(self, claimant: str, size: int) -> None:
        self._disk[claimant] = size

    def release(self, owner: str) -> None:
        self._disk = {name: size for name, size in self._disk.items() if not name.startswith(owner)}

    @property
    def cores(self) -> int:
        return usable_cores(ranks=ranks_on_this_node())

    def most_workers(self, running: int, of_others: int, bytes_in_flight: int) -> int:
        """`of_others` serve the loaders that are read at the same time. New ones may take half of the free memory."""
        each = max(_LEAST_WORKER_BYTES, _private_bytes_of_a_worker()) + bytes_in_flight
        fit = running + free_memory() // 2 // ranks_on_this_node() // each
        return max(running, min(fit, _WORKERS_A_CORE * self.cores - of_others))


def _private_bytes_of_a_worker() -> int:
    try:
        return next((child.memory_full_info().uss for child in psutil.Process().children()[-1:]), 0)
    except psutil.Error:
        return 0
