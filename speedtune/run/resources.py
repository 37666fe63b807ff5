"""What a process's loaders share: the call cache, the compiled kernels, and the memory for handing batches over."""

import subprocess
import sys
import uuid
from contextlib import ExitStack, suppress
from functools import cached_property

from speedtune.cache.calls import CallCache
from speedtune.cache.opening import open_call_cache
from speedtune.cache.store import Cache
from speedtune.engines import kit
from speedtune.errors import SpeedtuneError
from speedtune.fetching.arena import Arena, new_arena
from speedtune.run.messages import say
from speedtune.run.settings import Settings

_SPARE_ARENAS = 2


class Resources:
    """The resources that loaders share. Each is set up when a loader first needs it."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._arenas: list[Arena] = []
        self._preparing: subprocess.Popen[bytes] | None = None
        self.closing = ExitStack()

    @cached_property
    def cache(self) -> CallCache | None:
        settings = self._settings
        if not settings.reuse or settings.max_disk == 0:
            return None
        try:
            if settings.profile:
                held = Cache(settings.cache_dir).scratch(f"profile-{uuid.uuid4().hex}", "Decoded files, for a profile")
                return CallCache(self.closing.enter_context(held).path, None)
            return open_call_cache(Cache(settings.cache_dir), settings.data_version, settings.max_disk, self.closing)
        except (SpeedtuneError, OSError) as error:
            say(f"decoded files are not cached. {error}")
            return None

    def load_kit(self) -> bool:
        """Load the kernels, or start compiling them, and return whether they are available."""
        if "PIL.Image" not in sys.modules or not kit.is_exact_here():
            return False
        if not kit.available() and self._preparing is None:
            with suppress(OSError):
                self._preparing = kit.start_compiling()
                waits = self._settings.check or self._settings.profile
                beside = "first" if waits else "beside the job, which gets faster then"
                say(f"compiling its kernels {beside}. That takes about half a minute, once after an install.")
                if waits:
                    self._preparing.wait()
        if self._preparing is not None:
            self._preparing.poll()
        return kit.available(looks_now=True) is not None

    def arena(self, workers: int) -> Arena | None:
        """Return shared memory for new workers, reusing that of earlier workers if they have exited."""
        self._arenas = [arena for arena in self._arenas if not arena.is_closed]
        idle = [arena for arena in self._arenas if arena.is_idle()]
        arena = next((each for each in reversed(idle) if each.workers == workers), None)
        unwanted = [each for each in idle if each is not arena][:-_SPARE_ARENAS]
        self._arenas = [each for each in self._arenas if each.pids is not None and each not in (*unwanted, arena)]
        if arena := arena or new_arena(workers):
            arena.lend()
            self._arenas.append(arena)
        return arena

    def release(self) -> None:
        self._arenas.clear()
        with suppress(OSError):
            self.closing.close()
