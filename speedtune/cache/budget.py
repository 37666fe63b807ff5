"""The one disk budget that all of a user's jobs on a file system share: a quarter of the space that is free for it."""

import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from speedtune.cache import lanes
from speedtune.cache.index import INDEX
from speedtune.cache.store import Cache, known_caches
from speedtune.errors import InputError, UnsupportedError
from speedtune.system.paths import nearest_existing
from speedtune.system.units import show_bytes

FREE_SHARE = 0.25
_MOST_OF_THE_FREE = 0.9
"""Even `max_disk` allows no more than this share."""
_DAY = 86_400
_UNUSED_SECONDS, _LIFE_SECONDS = 7 * _DAY, 30 * _DAY
"""A lane is stale after this long without use, or at this age, since entries that are read may lie among dead ones."""
_WRITERS, _MOST_CREDIT = 16, 32 * 2**20
"""Between two looks, a process writes only its share of the room among this many, and at most this many bytes."""
_OVERSHOOT = 1.05
_LOOK_SECONDS = 1.0
_CEILING, _CEILING_SECONDS = "ceiling", 3600


class Holding(NamedTuple):
    """Something on the disk that counts against the budget. `remove` returns whether it has gone."""

    used: float
    size: int
    remove: Callable[[], bool]
    segment: lanes.Segment | None = None
    is_in_use: bool = False
    is_stale: bool = False
    name: str = ""


def _unlink(path: str) -> bool:
    Path(path).unlink(missing_ok=True)
    return True


def _segments(folder: Path) -> list[Holding]:
    segments, in_use, now = lanes.segments_in(folder), lanes.lanes_in_use(folder), time.time()
    used = {each.lane: each.used for each in sorted(segments, key=lambda each: each.used)}
    return [
        Holding(
            used[each.lane],
            each.size,
            partial(_unlink, lanes.segment_path(folder, each.name)),
            each,
            each.lane in in_use,
            now - used[each.lane] > _UNUSED_SECONDS or now - each.born > _LIFE_SECONDS,
        )
        for each in segments
    ]


def _changed(path: Path) -> float:
    with suppress(OSError):
        return path.stat().st_mtime
    return 0.0


def _index_bytes(folder: Path) -> int:
    with suppress(OSError):
        return 512 * (folder / INDEX).stat().st_blocks
    return 0


def _holdings(cache: Cache) -> Iterator[Holding]:
    """Yield what this user has in a cache, except for the copies that they have allowed beyond the budget."""
    for name, folder, is_calls in cache.own_folders():
        remove, used = partial(cache.remove, name, only_if_sure=True), cache.last_used(name) or _changed(folder)
        if is_calls:
            yield from (segments := _segments(folder / "data"))
            last = max([used, *(each.used for each in segments)])
            yield Holding(last + 1, _index_bytes(folder / "data"), remove, is_stale=all(x.is_stale for x in segments))
        elif not cache.is_exempt(name):
            yield Holding(used, cache.size_of(folder), remove, name=name)
    yield from (Holding(used, size, partial(_unlink, path)) for path, size, used in cache.notes.listed())


def _on_the_file_system(cache: Cache) -> list[Holding]:
    device, found = nearest_existing(cache.root).stat().st_dev, list[Holding]()
    for each in {each.root.resolve(): each for each in [*known_caches(), cache]}.values():
        with suppress(OSError):
            found += _holdings(each) if each.root.stat().st_dev == device else []
    return found


def _evict(holdings: list[Holding], excess: float) -> int:
    """Remove what is stale, and then what was used least recently until `excess` bytes are free. Return the bytes."""
    freed = 0
    for each in sorted(holdings, key=lambda each: (not each.is_stale, each.used, each.size)):
        with suppress(OSError, InputError):
            if not each.is_in_use and (each.is_stale or freed < excess) and each.remove():
                freed += each.size
    return freed


def default_limit(cache: Cache) -> int:
    """Return the most that this user's caches on the file system may hold together."""
    return int(FREE_SHARE * (cache.free_bytes() + sum(each.size for each in _on_the_file_system(cache))))


def make_room(cache: Cache, size: int, name: str) -> None:
    """Evict until a copy of this size fits in the default budget, or raise `UnsupportedError`.

    What has been written under its name so far is part of that size.
    """
    holdings = _on_the_file_system(cache)
    limit = int(FREE_SHARE * (cache.free_bytes() + sum(each.size for each in holdings)))
    holdings = [each for each in holdings if each.name != name]
    used = sum(each.size for each in holdings)
    if size > limit or (used := used - _evict(holdings, used + size - limit)) + size > limit:
        taken = f", of which running jobs hold {show_bytes(used)}" * (size <= limit)
        raise UnsupportedError(
            f"The copy needs about {show_bytes(size)}. speedtune takes at most a quarter of the free space in "
            f"{cache.root}, which is {show_bytes(limit)}{taken}. Allow more with max_disk, or choose another cache_dir."
        )


@dataclass
class Allowance:
    """One process's view of the room for a folder that fills as a job runs. It looks again as it writes.

    With `max_bytes`, the folder's own values count against that. Otherwise all that shares `cache`'s file system counts
    against the default budget. Without `cache`, the folder stands alone, and nothing is ever removed from it.
    """

    folder: Path
    max_bytes: int | None
    cache: Cache | None = None
    job: bytes = b""
    limit: int = 0
    own_bytes: int = 0
    """The job's lanes took this much at the last look, with what this process has written since."""
    _credit: int = 0
    _is_full: bool = False
    _due: float = 0.0

    def take(self, size: int) -> bool:
        """Return whether this many more bytes may be written, and count them if so."""
        if (size > self._credit and not self._is_full) or time.monotonic() > self._due:
            self.look(size)
        if size > self._credit:
            return False
        self._credit, self.own_bytes = self._credit - size, self.own_bytes + size
        return True

    def look_if_due(self) -> None:
        if self.cache and time.monotonic() > self._due:
            self.look()

    def forget_the_credit(self) -> None:
        """Call this after a fork, since the parent may spend the same credit."""
        self._credit, self._is_full = 0, False

    def look(self, wanted: int = 0) -> None:
        """Work out the room afresh. Evict for `wanted` bytes, and give room back if others have taken the disk."""
        began, self._credit, self._is_full = time.monotonic(), 0, True
        with suppress(OSError):
            room = self._room(wanted)
            self._credit = max(0, min(room, max(wanted, min(_MOST_CREDIT, room // _WRITERS))))
            self._is_full = wanted > room
        self._due = (now := time.monotonic()) + max(_LOOK_SECONDS, 100 * (now - began))

    def _room(self, wanted: int) -> int:
        if self.cache and self.max_bytes is None:
            holdings = _on_the_file_system(self.cache)
        else:
            holdings = [*_segments(self.folder), Holding(0, _index_bytes(self.folder), bool, is_in_use=True)]
        used, own = sum(each.size for each in holdings), lanes.lanes_of(self.folder, self.job)
        free = shutil.disk_usage(self.folder).free + used
        limit = free * FREE_SHARE if self.max_bytes is None else min(self.max_bytes, free * _MOST_OF_THE_FREE)
        self.limit = int(min(limit, self._ceiling()))
        mine = [each for each in holdings if each.segment and each.segment.lane in own]
        self.own_bytes = sum(each.size for each in mine)
        if self.cache:
            used -= _evict(holdings, used + wanted * (wanted <= self.limit) - self.limit)
            if used > _OVERSHOOT * self.limit:
                largest_first = [each._replace(is_in_use=False, is_stale=False, used=-each.size) for each in mine]
                used -= _evict(largest_first, used - self.limit)
        return self.limit - used

    def ran_out(self) -> None:
        """Take note that a write found no space, as under a quota. For an hour, jobs keep a quarter of what was had."""
        self._credit, self._is_full, self._due = 0, True, time.monotonic() + _LOOK_SECONDS
        with suppress(OSError):
            if self.cache and self._ceiling() == float("inf"):
                had = sum(each.size for each in lanes.segments_in(self.folder))
                _evict(
                    [each._replace(is_in_use=False, used=-each.size) for each in _segments(self.folder)],
                    had * (1 - FREE_SHARE),
                )
                file = lanes.OpenFile(self.folder / _CEILING, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
                os.write(file.descriptor, b"%d" % (had * FREE_SHARE))

    def _ceiling(self) -> float:
        with suppress(OSError, ValueError):
            if time.time() - _changed(path := self.folder / _CEILING) < _CEILING_SECONDS:
                return int(path.read_bytes())
        return float("inf")
