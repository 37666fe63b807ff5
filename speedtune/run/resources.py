"""What a process's loaders share: the call cache, the compiled kernels, and the memory for handing batches over."""

import os
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

from speedtune.cache.calls import CallCache
from speedtune.cache.store import Cache
from speedtune.errors import SpeedtuneError
from speedtune.fastpath import kit
from speedtune.identity.keys import key_of
from speedtune.run.arena import Arena
from speedtune.run.helpers import start_helper
from speedtune.run.messages import say
from speedtune.run.settings import Settings
from speedtune.system.launch import ranks_on_this_node
from speedtune.system.machine import free_memory

_SEGMENT_BYTES = 2**30
_MEMORY_SHARE = 0.25
"""A loader's batches may fill this share of the free memory. More of them go torch's way."""
_SPARE_ARENAS = 2


class Resources:
    """Each is set up when a loader first needs it."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._arenas: list[Arena] = []
        self._preparing: subprocess.Popen[bytes] | None = None
        self._releases: list[Callable[[], None]] = []

    @cached_property
    def cache(self) -> CallCache | None:
        """All of a user's jobs on one machine share it, and the last one removes it, unless it has a version."""
        settings = self._settings
        if not settings.reuse or settings.max_disk == 0:
            return None
        name = f"calls-{key_of([os.getuid(), socket.gethostname(), settings.data_version])[:16]}"
        about = "Decoded files of `speedtune run`" + (
            f", version {settings.data_version}" * bool(settings.data_version)
        )
        try:
            held = Cache(settings.cache_dir).scratch(name, about, lasting=settings.data_version is not None)
            self._releases.append(held.release)
            held.path.chmod(0o700)
        except (SpeedtuneError, OSError) as error:
            say(f"decoded files are not cached. {error}")
            return None
        self._releases.append((cache := CallCache(held.path, settings.max_disk)).close)
        return cache

    def load_kit(self) -> bool:
        """Load the kernels, or have them compiled, and return whether they are there."""
        if "PIL.Image" not in sys.modules or not kit.is_supported():
            return False
        if not kit.available() and self._preparing is None:
            with suppress(OSError):
                self._preparing = start_helper("prepare")
                beside = "before the check" if self._settings.check else "beside the job, which gets faster then"
                say(f"compiling its kernels {beside}. That takes about half a minute, once after an install.")
                if self._settings.check:
                    self._preparing.wait()
        if self._preparing is not None:
            self._preparing.poll()
        return kit.available(looks_now=True) is not None

    def arena(self, workers: int) -> Arena | None:
        """Return memory for new workers, which is that of earlier ones if they have ended."""
        self._arenas = [arena for arena in self._arenas if not arena.is_closed]
        idle = [arena for arena in self._arenas if arena.is_idle()]
        arena = next((each for each in reversed(idle) if each.workers == workers), None)
        unwanted = [each for each in idle if each is not arena][:-_SPARE_ARENAS]
        self._arenas = [each for each in self._arenas if each.pids is not None and each not in (*unwanted, arena)]
        if arena is None and sys.platform == "linux":
            segment = min(_SEGMENT_BYTES, int(free_memory() * _MEMORY_SHARE / ranks_on_this_node() / workers))
            with suppress(OSError):  # A limit on address space or file size may forbid it.
                arena = Arena(workers, segment) if segment >= 2**20 else None
        if arena:
            arena.lend()
            self._arenas.append(arena)
        return arena

    def release(self) -> None:
        self._arenas.clear()
        while self._releases:
            with suppress(OSError):
                self._releases.pop()()
