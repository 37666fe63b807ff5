"""The ranks of one `speedtune prepare` share its slow work, through the cache alone.

Each rank makes every n-th part and leaves it there. Rank 0 takes them in order, and writes the result. A part is the
same whoever makes it, so nobody has to wait for a rank that has died, or that sees another cache.
"""

import os
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from speedtune.cache.notes import arrays_in, note_of
from speedtune.cache.store import Cache
from speedtune.errors import SpeedtuneError
from speedtune.system.children import in_order
from speedtune.system.log import logger
from speedtune.system.machine import usable_cores
from speedtune.system.paths import follow_folder, make_cache_folder, replace_whole
from speedtune.system.s3 import Missing, S3Path

PATIENCE_SECONDS = 30.0
"""The others wait for a rank until it has sent no heartbeat for this long."""
_BEAT_SECONDS, _POLL_SECONDS = 1.0, 0.1
_TAKEN, _ENDED, _FIRST = b"taken", b"ended", "first"

Make = Callable[[int], dict[str, Any]]
"""A `Make` returns the arrays of the part with a given number."""

_team: ContextVar[tuple[int, int]] = ContextVar("team", default=(0, 1))


@contextmanager
def as_rank(rank: int, ranks: int) -> Iterator[None]:
    token = _team.set((rank, ranks))
    try:
        yield
    finally:
        _team.reset(token)


def in_a_team() -> bool:
    return _team.get()[1] > 1


class SharedWork:
    """Work that the ranks share in numbered parts. Outside a team, each part is simply made when it is taken."""

    def __init__(self, cache: Cache, name: str, count: int, make: Make) -> None:
        self._rank, self._ranks = _team.get() if count > 1 else (0, 1)
        self._cache, self._name, self._count, self._make = cache, f"parts-{name}", count, make
        self._folder = cache.unfinished_folder(self._name)
        self._heard: dict[int, tuple[bytes | None, float]] = {}
        self._began = time.monotonic()

    @property
    def is_shared(self) -> bool:
        return self._ranks > 1

    @property
    def cores(self) -> int | None:
        """Each rank may use this many cores in `in_order`. None means that the work is not shared."""
        if not self.is_shared:
            return None
        from speedtune.system.launch import ranks_on_this_node  # This imports torch.

        return usable_cores(ranks=ranks_on_this_node(self._ranks))

    def help_until(self, is_done: Callable[[], bool]) -> None:
        """On every rank but 0, make this rank's parts, then wait until rank 0 finishes or its heartbeat stops."""
        if not self._rank or is_done():
            return
        own, made = range(self._rank, self._count, self._ranks), 0
        with self._alive(), closing(in_order(self._leave, own, worth_it=True, cores=self.cores)) as parts:
            for is_new in parts:
                made += is_new
                if is_done():
                    break
        self._write(f"rank-{self._rank}", _ENDED)
        logger.info(f"Rank {self._rank} has made {made:,} of {self._count:,} parts")
        while not (done := is_done()) and self._is_alive(0):
            time.sleep(5 * _POLL_SECONDS)
        if done:
            self._remove()
        else:
            logger.warning(f"Rank 0 gives no sign of life in {self._cache}, so rank {self._rank} goes on alone.")

    @contextmanager
    def leading(self) -> Iterator[None]:
        """Wrap the work that other ranks wait for in rank 0's heartbeat. The parts survive an error or a kill."""
        with self._alive() if self.is_shared and not self._rank else nullcontext():
            yield
        if self.is_shared:
            self._remove()

    def resume_at(self, number: int) -> None:
        """Tell the other ranks that the parts before `number` are not needed."""
        if self.is_shared:
            self._write(_FIRST, b"%d" % number)

    def take(self, number: int) -> dict[str, Any]:
        maker = number % self._ranks
        if not maker:
            return self._make(number)
        while True:
            is_coming = maker != self._rank and self._is_alive(maker)
            if (content := self._read(f"{number}")) is not None or not is_coming:
                self._write(f"{number}", _TAKEN)  # This frees its disk space, and stops it from being made again.
                return (content and arrays_in(content)) or self._make(number)
            time.sleep(_POLL_SECONDS)

    def _leave(self, number: int) -> bool:
        first = self._read(_FIRST) or b""
        if is_wanted := number >= (int(first) if first.isdigit() else 0) and not self._has(f"{number}"):
            self._write(f"{number}", note_of(self._make(number)))
        return is_wanted

    @contextmanager
    def _alive(self) -> Iterator[None]:
        ended = threading.Event()

        def beat() -> None:
            while True:
                with suppress(SpeedtuneError):
                    self._write(f"rank-{self._rank}", uuid.uuid4().bytes)
                if ended.wait(_BEAT_SECONDS):
                    return

        (beating := threading.Thread(target=beat, daemon=True)).start()
        try:
            yield
        finally:
            ended.set()
            beating.join()

    def _is_alive(self, rank: int) -> bool:
        """Return whether a rank's heartbeat has changed lately. Timestamps would not do: nodes' clocks may differ."""
        sign = self._read(f"rank-{rank}")
        if sign != self._heard.setdefault(rank, (None, self._began))[0]:
            self._heard[rank] = sign, time.monotonic()
        return sign != _ENDED and time.monotonic() - self._heard[rank][1] < PATIENCE_SECONDS

    def _has(self, name: str) -> bool:
        if isinstance(place := self._folder / name, S3Path):
            return any(each.key == place.key for each in place.walk(""))
        return os.path.exists(place)

    def _read(self, name: str) -> bytes | None:
        with suppress(OSError, Missing):
            return (self._folder / name).read_bytes()
        return None

    def _write(self, name: str, content: bytes) -> None:
        if isinstance(place := self._folder / name, S3Path):
            return place.write_bytes(content)
        try:
            make_cache_folder(self._cache.root)
            place.parent.mkdir(exist_ok=True)
            follow_folder(self._cache.root, place.parent)
            replace_whole(place, content)
            follow_folder(self._cache.root, place)
        except FileNotFoundError:  # The work has ended, and its folder has just been removed.
            pass
        except OSError as error:
            raise SpeedtuneError(f"Cannot write in {self._cache}: {error}. Choose another cache_dir.") from None

    def _remove(self) -> None:
        if isinstance(self._folder, Path):
            shutil.rmtree(self._folder, ignore_errors=True)
        elif self._cache.bucket:
            self._cache.bucket.remove(self._name)
