"""Converted copies: written whole or not at all, and on a disk never removed under a reader."""

import io
import json
import os
import re
import shutil
import time
import zipfile
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from speedtune.cache.remote import RemoteCopies
from speedtune.errors import InputError, SpeedtuneError, UnsupportedError
from speedtune.system.locks import Lock
from speedtune.system.log import logger
from speedtune.system.paths import PathLike, default_cache, nearest_existing, user_path
from speedtune.system.s3 import is_s3
from speedtune.system.units import show_bytes

# The cache may be a folder that holds other things, so all that is ours carries one of these endings.
_COPY, _PARTIAL, _NOTE = ".speedtune-copy", ".speedtune-partial", ".speedtune-note"
_SCRATCH, _LASTING = ".speedtune-scratch", ".speedtune-lasting"
_ABOUT, _WRITTEN = "about.json", "written"

Send = Callable[[Collection[str]], None]
"""For a copy in a bucket: moves the files written so far there, but for those of these names."""


@dataclass(frozen=True)
class Entry:
    name: str
    about: str
    size: int
    seconds: float = 0.0
    """What making it took."""


class Held:
    """A copy that cannot be removed from its disk until this is released."""

    def __init__(self, path: Any, release: Callable[[], None]) -> None:
        self.path = path
        self.release = release

    def __enter__(self) -> "Held":
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()


class Cache:
    """With a bucket, the usual folder still holds what cannot be streamed, and files on their way there."""

    def __init__(self, root: PathLike | None = None) -> None:
        self.bucket = RemoteCopies(str(root)) if is_s3(root) else None
        if self.bucket is None and isinstance(root, str) and "://" in root:
            raise InputError("cache_dir must be a folder or s3://bucket/prefix.")
        self.root = default_cache() if root is None or self.bucket else user_path(root)
        if not nearest_existing(self.root).is_dir():
            raise InputError(f"cache_dir must be a folder, and {nearest_existing(self.root)} is a file.")

    def __str__(self) -> str:
        return str(self.bucket.root if self.bucket else self.root)

    def free_bytes(self) -> int:
        return shutil.disk_usage(nearest_existing(self.root)).free

    def entry(self, name: str, *, remote: bool = False) -> Entry | None:
        """The copy of this name, if it is there with all its bytes."""
        folder = self.root / (name + _COPY)
        with suppress(OSError, ValueError, KeyError):
            about = self.bucket.about(name) if self.bucket and remote else json.loads((folder / _ABOUT).read_text())
            if about and (remote or about["size"] == _size(folder / "data")):
                return Entry(name, about["about"], about["size"], about["seconds"])
        return None

    def entries(self) -> list[Entry]:
        """Every copy in the bucket, or if there is none on the disk, and what killed conversions left behind."""
        if self.bucket:
            sizes = self.bucket.sizes()
        else:
            names = {path.stem for ending in (_COPY, _PARTIAL) for path in self.root.glob("*" + ending)}
            sizes = {name: _size(self.root / (name + _PARTIAL)) for name in names}
        remote = self.bucket is not None
        copies = [self.entry(name, remote=remote) or Entry(name, "unfinished", sizes[name]) for name in sorted(sizes)]
        for folder in sorted(path for ending in (_SCRATCH, _LASTING) for path in self.root.glob("*" + ending)):
            with suppress(OSError):
                copies.append(Entry(folder.stem, (folder / _ABOUT).read_text(), _size(folder / "data")))
        return copies

    def scratch(self, name: str, about: str, *, lasting: bool = False) -> Held:
        """A folder on the disk that its holders fill as they go. Unless it is `lasting`, the last one removes it."""
        folder, owner = self.root / (name + (_LASTING if lasting else _SCRATCH)), os.getpid()

        def release() -> None:
            if os.getpid() == owner:
                with self.alone("scratch"):
                    reading.release()
                    self._remove_unheld_scratch()

        try:
            with self.alone("scratch"):
                self._remove_unheld_scratch()  # that of killed processes
                (reading := self._lock(name, "read")).acquire(shared=True)
                (folder / "data").mkdir(parents=True, exist_ok=True)
                (folder / _ABOUT).write_text(about)
        except OSError as error:
            raise SpeedtuneError(f"Cannot write in {self.root}: {error}. Choose another cache_dir.") from error
        return Held(folder / "data", release)

    def _remove_unheld_scratch(self) -> None:
        for folder in self.root.glob("*" + _SCRATCH):
            with suppress(OSError):
                if self.remove(folder.stem):
                    (self.root / ".locks" / f"{folder.stem}.read").unlink()

    def hold(
        self,
        name: str,
        write: Callable[[Path, Send], None],
        *,
        about: str,
        expected_bytes: int,
        resumable: bool = False,
        remote: bool = False,
    ) -> Held:
        """The copy of this name, which `write` first makes if it is missing.

        It is given an empty folder or, if `resumable`, the one that an interrupted call left.
        """
        try:
            reading = self._lock(name, "read")
            reading.acquire(shared=True)
            try:
                if self.entry(name, remote=remote) is None:
                    with self._lock(name, "write"):
                        if self.entry(name, remote=remote) is None:
                            self._write(name, write, about, expected_bytes, resumable, remote)
            except BaseException:
                reading.release()
                raise
        except OSError as error:
            raise SpeedtuneError(f"Cannot write a copy in {self.root}: {error}. Choose another cache_dir.") from error
        if self.bucket and remote:
            return Held(self.bucket.folder(name, (self.bucket.about(name) or {})["folder"]), reading.release)
        return Held(self.root / (name + _COPY) / "data", reading.release)

    def _write(
        self, name: str, write: Callable[[Path, Send], None], about: str, expected: int, resumable: bool, remote: bool
    ) -> None:
        partial, final = self.root / (name + _PARTIAL), self.root / (name + _COPY)
        for leftover in [final] if resumable else [final, partial]:
            shutil.rmtree(leftover, ignore_errors=True)
        if expected - _size(partial) > self.free_bytes():
            raise UnsupportedError(
                f"The copy needs about {show_bytes(expected)}, and {self.root} has "
                f"{show_bytes(self.free_bytes())} free. Free some disk, or choose another cache_dir."
            )
        began, keep = time.monotonic(), False
        try:
            (partial / "data").mkdir(parents=True, exist_ok=True)
            token, send = self.bucket.sender(name, partial) if self.bucket and remote else ("", lambda but: None)
            if not (partial / _WRITTEN).exists():
                write(partial / "data", send)
                (partial / _WRITTEN).touch()  # what is left may be a long upload
            send(())
            facts = {"about": about, "size": _size(partial / "data"), "seconds": time.monotonic() - began}
            if self.bucket and remote:
                self.bucket.publish(name, token, facts)
            else:
                (partial / _ABOUT).write_text(json.dumps(facts))
                partial.rename(final)
        except BaseException as error:
            keep = resumable and not isinstance(error, OSError)  # a full disk gets its space back
            raise
        finally:
            if not keep:
                shutil.rmtree(partial, ignore_errors=True)

    def remove(self, name: str, *, remote: bool = False) -> bool:
        """False if a loader or a conversion on this machine holds the copy."""
        lock = self._lock(name, "read")
        if not lock.acquire(wait=False):
            return False
        try:
            if self.bucket and remote:
                self.bucket.remove(name)
            (self.root / (name + _COPY) / _ABOUT).unlink(missing_ok=True)
            for ending in (_COPY, _PARTIAL, _SCRATCH, _LASTING):
                with suppress(FileNotFoundError):
                    shutil.rmtree(self.root / (name + ending))
        finally:
            lock.release()
        return True

    @contextmanager
    def alone(self, name: str) -> Iterator[None]:
        """For work that one process does for all on this machine. A cache that cannot be written has no lock."""
        with ExitStack() as held:
            with suppress(OSError):
                held.enter_context(self._lock(name, "work"))
            yield

    def keep_arrays(self, name: str, **arrays: Any) -> None:
        """Keep a result that can be computed again, wherever the cache can be written."""
        import numpy as np

        np.savez(content := io.BytesIO(), **arrays)
        self._keep(name, content.getvalue())
        if self.bucket:
            with suppress(InputError):
                (self.bucket.root / (name + _NOTE)).write_bytes(content.getvalue())

    def _keep(self, name: str, content: bytes) -> None:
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

        if self.bucket and not os.path.exists(self.root / (name + _NOTE)):
            with suppress(InputError):
                self._keep(name, (self.bucket.root / (name + _NOTE)).read_bytes())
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
        return Lock(
            self.root / ".locks" / f"{name}.{purpose}",
            on_wait=lambda: logger.info(f"Waiting for another process, which is making {name}"),
        )


def _size(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                total += os.stat(os.path.join(parent, name)).st_size
    return total
