"""Converted copies on disk: written whole or not at all, and never removed under a reader."""

import json
import os
import re
import shutil
import zipfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from speedtune.errors import InputError, SpeedtuneError, UnsupportedError
from speedtune.locks import Lock
from speedtune.places import PathLike, default_cache, nearest_existing, user_path
from speedtune.progress import say
from speedtune.units import show_bytes

# The cache may be a folder that holds other things, so all that is ours carries one of these endings.
_COPY, _PARTIAL, _NOTE = ".speedtune-copy", ".speedtune-partial", ".speedtune-note"
_ABOUT = "about.json"


@dataclass(frozen=True)
class Entry:
    name: str
    about: str
    size: int


class Held:
    """A copy that cannot be removed until this is released."""

    def __init__(self, path: Path, lock: Lock) -> None:
        self.path = path
        self.release = lock.release

    def __enter__(self) -> "Held":
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()


class Cache:
    def __init__(self, root: PathLike | None = None) -> None:
        self.root = default_cache() if root is None else user_path(root)
        if not nearest_existing(self.root).is_dir():
            raise InputError(f"cache_dir must be a folder, and {nearest_existing(self.root)} is a file.")

    def free_bytes(self) -> int:
        return shutil.disk_usage(nearest_existing(self.root)).free

    def entry(self, name: str) -> Entry | None:
        """The copy of this name, if it is there with all its bytes."""
        folder = self.root / (name + _COPY)
        with suppress(OSError, ValueError, KeyError):
            about = json.loads((folder / _ABOUT).read_text())
            if about["size"] == _size(folder / "data"):
                return Entry(name, about["about"], about["size"])
        return None

    def entries(self) -> list[Entry]:
        """Every copy, and what killed conversions left behind."""
        return [
            self.entry(name) or Entry(name, "unfinished", _size(self.root / (name + _PARTIAL)))
            for name in sorted({path.stem for ending in (_COPY, _PARTIAL) for path in self.root.glob("*" + ending)})
        ]

    def hold(self, name: str, write: Callable[[Path], None], *, about: str, expected_bytes: int) -> Held:
        """The copy of this name, which `write` first makes in an empty folder if it is missing."""
        try:
            reading = self._lock(name, "read")
            reading.acquire(shared=True)
            try:
                if self.entry(name) is None:
                    with self._lock(name, "write"):
                        if self.entry(name) is None:
                            self._write(name, write, about, expected_bytes)
            except BaseException:
                reading.release()
                raise
        except OSError as error:
            raise SpeedtuneError(f"Cannot write a copy in {self.root}: {error}. Choose another cache_dir.") from error
        return Held(self.root / (name + _COPY) / "data", reading)

    def _write(self, name: str, write: Callable[[Path], None], about: str, expected_bytes: int) -> None:
        partial, final = self.root / (name + _PARTIAL), self.root / (name + _COPY)
        for leftover in (partial, final):
            shutil.rmtree(leftover, ignore_errors=True)
        if expected_bytes > self.free_bytes():
            raise UnsupportedError(
                f"The copy needs about {show_bytes(expected_bytes)}, and {self.root} has "
                f"{show_bytes(self.free_bytes())} free. Free some disk, or choose another cache_dir."
            )
        try:
            (partial / "data").mkdir(parents=True)
            write(partial / "data")
            (partial / _ABOUT).write_text(json.dumps({"about": about, "size": _size(partial / "data")}))
            partial.rename(final)
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def remove(self, name: str) -> bool:
        """False if a loader or a conversion holds the copy."""
        lock = self._lock(name, "read")
        if not lock.acquire(wait=False):
            return False
        try:
            (self.root / (name + _COPY) / _ABOUT).unlink(missing_ok=True)
            for ending in (_COPY, _PARTIAL):
                with suppress(FileNotFoundError):
                    shutil.rmtree(self.root / (name + ending))
        finally:
            lock.release()
        return True

    def keep(self, name: str, content: bytes) -> None:
        """Keep a result that can be computed again, if the cache can be written."""
        path = self.root / (name + _NOTE)
        partial = path.with_name(f"{os.getpid()}-{path.name}")
        with suppress(OSError):
            self.root.mkdir(parents=True, exist_ok=True)
            try:
                partial.write_bytes(content)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)

    def recall_arrays(self, name: str) -> dict[str, Any] | None:
        import numpy as np

        with suppress(OSError, ValueError, EOFError, zipfile.BadZipFile), np.load(self.root / (name + _NOTE)) as saved:
            return dict(saved)
        return None

    def forget(self) -> None:
        for path in self.root.glob("*" + _NOTE):
            path.unlink(missing_ok=True)

    def _lock(self, name: str, purpose: str) -> Lock:
        if not re.fullmatch(r"[\w.-]+", name):
            raise InputError(f"{name!r} is not the name of a copy.")
        (self.root / ".locks").mkdir(parents=True, exist_ok=True)
        return Lock(self.root / ".locks" / f"{name}.{purpose}", on_wait=lambda: say(f"Waiting for the copy {name}"))


def _size(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                total += os.stat(os.path.join(parent, name)).st_size
    return total
