"""Find out whether a node's ranks wait for each other's data. Each only leaves its waits in a file."""

import os
import struct
from contextlib import ExitStack, suppress

import numpy as np

from speedtune.cache.lanes import OpenFile
from speedtune.cache.opening import place_for_calls
from speedtune.cache.store import Cache
from speedtune.errors import SpeedtuneError
from speedtune.identity.keys import key_of
from speedtune.system.launch import rank_and_world

_WAIT, _MOST_STEPS = struct.Struct("<f"), 2**20
_OF_THE_JOB = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "SLURM_JOB_ID", "SLURM_STEP_ID")


class RankWaits:
    """One rank's wait for each of one loader's batches."""

    def __init__(self, cache_dir: str | None, loader: str, closing: ExitStack) -> None:
        (self._rank, world), self._steps = rank_and_world(), 0
        self._file: OpenFile | None = None
        with suppress(OSError, SpeedtuneError):
            if world > 1:
                name = f"ranks-{key_of([os.getuid(), os.uname().nodename, loader, *map(os.getenv, _OF_THE_JOB)])[:16]}"
                held = place_for_calls(Cache(cache_dir)).scratch(name, "How long each rank has waited")
                self._folder = closing.enter_context(held).path
                self._file = OpenFile(self._folder / str(self._rank), os.O_WRONLY | os.O_CREAT | os.O_TRUNC)

    def add(self, waited: float) -> None:
        if self._file and self._steps < _MOST_STEPS:
            with suppress(OSError):
                os.pwrite(self._file.descriptor, _WAIT.pack(waited), _WAIT.size * self._steps)
            self._steps += 1

    def for_others(self) -> tuple[float, int] | None:
        """Return how long this rank's steps were held up by later ranks, and the rank that caused most of it."""
        with suppress(OSError, ValueError):
            waits = {int(x.name): np.fromfile(x, "<f4") for x in self._folder.iterdir()} if self._file else {}
            ranks = [rank for rank in waits if len(waits[rank]) > 0.9 * self._steps]  # Only those step together.
            if len(ranks) > 1 and self._rank in ranks:
                table = np.stack([waits[rank][: min(len(waits[rank]) for rank in ranks)] for rank in ranks])
                late = table.max(axis=0) - table[ranks.index(self._rank)]
                return float(late.sum()), ranks[int(np.bincount(table.argmax(axis=0), late).argmax())]
        return None
