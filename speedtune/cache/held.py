"""Handles on the cache folders that are in use."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from speedtune.cache.manifest import Manifest, damage_in

RESIZED = "its size has changed"
_WATCHED = 4
_SAMPLES = "samples."
"""The name of each part's memory-mapped file begins with this prefix."""


class Held:
    """A handle that stops a cache folder from being removed from its disk until it is released."""

    def __init__(self, path: Any, release: Callable[[], None]) -> None:
        self.path = path
        self.release = release

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()


class HeldCopy(Held):
    """A copy in use. After `mark_damaged(reason)`, the next process that wants it makes it again."""

    def __init__(self, path: Any, size: int, manifest: Manifest, mark_damaged: Callable[[str], None]) -> None:
        super().__init__(path, lambda: None)
        self._size, self._manifest, self.mark_damaged = size, manifest, mark_damaged
        self._stamps: dict[str, Any] = {}
        self._mapped: set[str] = set()

    def damage(self) -> str | None:
        """Return what is wrong with the files, payload aside, or None. Later changes are measured from this call."""
        self._stamps = _stamps(self._files())
        files = sorted(self._stamps, key=lambda file: self._stamps[file][0])
        self._mapped = {*files[-_WATCHED:], *(file for file in files if os.path.basename(file).startswith(_SAMPLES))}
        if isinstance(self.path, Path) and sum(stamp[0] for stamp in self._stamps.values()) != self._size:
            return RESIZED
        return damage_in(self.path, self._manifest)

    def has_changed(self) -> bool:
        """Return whether a file that may be mapped (the largest, or a part's) changed. It is cheap enough per batch."""
        return any(_stamp(file) != self._stamps[file] for file in self._mapped)

    def is_untouched(self) -> bool:
        """Return whether no file has changed. For a copy in a bucket that is never known, so return False."""
        return isinstance(self.path, Path) and _stamps(self._files()) == self._stamps

    def _files(self) -> list[str]:
        return files_in(self.path) if isinstance(self.path, Path) else []


def files_in(folder: Path) -> list[str]:
    return [os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names]


def size_of(folder: Path) -> int:
    return sum(_stamp(file)[0] for file in files_in(folder))


def _stamps(files: Iterable[str]) -> dict[str, tuple[int, ...]]:
    return {file: _stamp(file) for file in files}


def _stamp(file: str) -> tuple[int, ...]:
    with suppress(OSError):
        found = os.stat(file)
        return found.st_size, found.st_ino, found.st_mtime_ns, found.st_ctime_ns
    return (0,)
