"""The cache of converted copies. Each is published atomically, and on a disk is never removed under a reader."""

import json
import os
import re
import shutil
import socket
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from speedtune.cache.description import ABOUT, Entry, Published, Writer
from speedtune.cache.draft import Draft
from speedtune.cache.held import RESIZED, Held, HeldCopy, files_in, size_of
from speedtune.cache.kept import kept_bytes
from speedtune.cache.notes import Notes
from speedtune.cache.remote import RemoteCopies
from speedtune.errors import DamagedCopy, InputError, SpeedtuneError, UnsupportedError
from speedtune.identity.keys import key_of
from speedtune.system.locks import Lock
from speedtune.system.log import logger
from speedtune.system.paths import (
    PathLike,
    default_cache,
    follow_folder,
    make_cache_folder,
    nearest_existing,
    replace_whole,
    user_path,
)
from speedtune.system.s3 import S3Path, is_s3

# The cache may be a folder that holds other things, so all that is ours carries one of these endings.
_COPY, _PARTIAL = ".speedtune-copy", ".speedtune-partial"
_SCRATCH, _LASTING = ".speedtune-scratch", ".speedtune-lasting"
_HOST, _USED, _REPLACED, _EXEMPT = "host", "used", "replaced", "exempt"
_KNOWN = ".caches"
"""This folder of the default cache has a link to each other cache that the user has written in."""


class Cache:
    """A folder or bucket of copies. With a bucket, the default folder holds unstreamable copies and pending uploads."""

    def __init__(self, root: PathLike | None = None) -> None:
        self.bucket = RemoteCopies(str(root)) if is_s3(root) else None
        if self.bucket is None and isinstance(root, str) and "://" in root:
            raise InputError("cache_dir must be a folder or s3://bucket/prefix.")
        self.root = default_cache() if root is None or self.bucket else user_path(root)
        if not nearest_existing(self.root).is_dir():
            raise InputError(f"cache_dir must be a folder, and {nearest_existing(self.root)} is a file.")
        self.notes = Notes(self.root, self.bucket.root if self.bucket else None)

    def __str__(self) -> str:
        return str(self.bucket.root if self.bucket else self.root)

    def free_bytes(self) -> int:
        return shutil.disk_usage(nearest_existing(self.root)).free

    def entry(self, name: str, *, remote: bool = False) -> Entry | None:
        """Return the copy of this name, or None if it is missing, incomplete or known to be damaged."""
        found = self._published(name, remote)
        return found.entry(name) if found and not found.damage else None

    def is_damaged(self, name: str, *, remote: bool = False) -> bool:
        """Return whether the copy is known to be damaged, without reading its data."""
        return bool((found := self._published(name, remote)) and found.damage)

    def is_begun(self, name: str) -> bool:
        return (self.root / (name + _PARTIAL)).exists()

    def _published(self, name: str, remote: bool) -> Published | None:
        folder, bucket = self.root / (name + _COPY), self.bucket if remote else None
        try:
            facts = json.loads(bucket.about(name) if bucket else (folder / ABOUT).read_bytes())
            found = Published.from_json(facts)
            is_resized = not (bucket or found.damage) and found.size != size_of(folder / "data")
            return replace(found, damage=RESIZED) if is_resized else found
        except OSError:
            return None
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
            return Published("", 0, 0.0, "", {}, "its description cannot be read")

    def entries(self) -> list[Entry]:
        """List the copies in the bucket, or on the disk without one, and what killed conversions left behind."""
        if self.bucket:
            sizes = self.bucket.sizes()
        else:
            names = {path.stem for ending in (_COPY, _PARTIAL) for path in self.root.glob("*" + ending)}
            sizes = {name: size_of(self.root / (name + _PARTIAL)) for name in names}
            sizes |= {name: size_of(self.root / (name + _COPY)) for name, size in sizes.items() if not size}
        remote = self.bucket is not None
        copies = [
            self.entry(name, remote=remote)
            or Entry(name, "damaged" if self.is_damaged(name, remote=remote) else "unfinished", sizes[name])
            for name in sorted(sizes)
        ]
        for folder in sorted(path for ending in (_SCRATCH, _LASTING) for path in self.root.glob("*" + ending)):
            with suppress(OSError):
                copies.append(
                    Entry(folder.stem, (folder / ABOUT).read_text(errors="replace"), size_of(folder / "data"))
                )
        return copies

    def used_bytes(self) -> int:
        """Return the total bytes of `entries`. A file that several copies share counts once."""
        if self.bucket:
            return sum(entry.size for entry in self.entries())
        sizes = {}
        for ending in (f"{_COPY}/data", _PARTIAL, f"{_SCRATCH}/data", f"{_LASTING}/data"):
            for file in (file for folder in self.root.glob("*" + ending) for file in files_in(folder)):
                with suppress(OSError):
                    found = os.stat(file)
                    sizes[found.st_ino] = min(found.st_size, 512 * found.st_blocks or found.st_size)
        return sum(sizes.values())

    def relatives(self, prefix: str, family: str) -> dict[str, Published]:
        """Return a family's local copies whose names start with `prefix`, newest first, damaged ones included."""
        found = {path.stem: self._published(path.stem, False) for path in self.root.glob(f"{prefix}*{_COPY}")}
        related = [(name, each) for name, each in found.items() if each and each.lineage.family == family]
        return dict(sorted(related, key=lambda pair: -(pair[1].made or 0)))

    def folder_of(self, name: str) -> Path:
        """Return a local copy's data folder, which may be removed at any time unless `hold` protects it."""
        return self.root / (name + _COPY) / "data"

    def last_used(self, name: str) -> float | None:
        """Return when a loader or a search last opened or closed a local copy, or None if that is unknown."""
        for path in (f"{name}{_COPY}/{_USED}", f"{name}{_LASTING}/{ABOUT}"):
            with suppress(OSError):
                return (self.root / path).stat().st_mtime
        return None

    def own_folders(self) -> Iterator[tuple[str, Path, bool]]:
        """Yield the name and folder of each local entry of this user's, and whether it is a call cache."""
        for folder in self.root.glob("*.speedtune-*"):
            with suppress(OSError):
                is_anothers = folder.stat().st_uid != os.getuid() or self._is_of_another_node(folder)
                if folder.suffix in (_COPY, _PARTIAL, _SCRATCH, _LASTING) and not is_anothers:
                    yield folder.stem, folder, folder.suffix == _LASTING

    def size_of(self, folder: Path) -> int:
        """Return about how many bytes an entry takes. Finished copies and downloads are not walked."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            if folder.suffix == _COPY:
                return int(json.loads((folder / ABOUT).read_bytes())["size"])
        return kept_bytes(folder / "data") or size_of(folder)

    def exempt(self, name: str) -> None:
        """Take a copy out of the default budget, since the user has given it room with `max_disk`."""
        self._mark(name, _EXEMPT)

    def is_exempt(self, name: str) -> bool:
        return (self.root / (name + _COPY) / _EXEMPT).exists()

    def _mark(self, name: str, mark: str) -> None:
        with suppress(OSError):  # The copy may be in a bucket, or another user's.
            (path := self.root / (name + _COPY) / mark).touch()
            follow_folder(self.root, path)

    def retire_replaced(self, name: str) -> None:
        """Remove the local copies that this one replaces, now or when their last user releases them."""
        for old, token in entry.lineage.replaces.items() if (entry := self.entry(name)) else ():
            if (found := self._published(old, False)) and found.folder == token:
                self.retire_replaced(old)
                with suppress(OSError, InputError):
                    self._mark(old, _REPLACED)
                    self.remove(old, only_if_sure=True)

    def unfinished_folder(self, name: str) -> Path | S3Path:
        """Return a work folder that all nodes see. It is listed as unfinished, and goes when the cache is cleared."""
        return self.bucket.folder(name, "parts") if self.bucket else self.root / (name + _PARTIAL)

    def scratch(self, name: str, about: str, *, lasting: bool = False) -> Held:
        """Open a local folder that its users fill as they go. Unless it is `lasting`, the last one removes it."""
        folder, owner = self.root / (name + (_LASTING if lasting else _SCRATCH)), os.getpid()

        def release() -> None:
            if os.getpid() == owner:
                with self.alone("scratch"):
                    reading.release()
                    self._remove_unheld_scratch()

        try:
            with self.alone("scratch"):
                self._remove_unheld_scratch()  # Killed processes may have left some.
                (reading := self._lock(name, "read")).acquire(shared=True)
                folder.mkdir(0o700, exist_ok=True)
                if lasting and folder.lstat().st_uid != os.getuid():  # It holds pickles.
                    raise PermissionError(f"{folder.name} belongs to another user")
                (folder / "data").mkdir(0o700, exist_ok=True)
                (folder / ABOUT).write_text(about)
                (folder / ABOUT).chmod(0o600)
                if reading.scope:
                    (folder / _HOST).write_text(socket.gethostname())
                self._register()
        except OSError as error:
            raise SpeedtuneError(f"Cannot write in {self.root}: {error}. Choose another cache_dir.") from error
        return Held(folder / "data", release)

    def _remove_unheld_scratch(self) -> None:
        for folder in self.root.glob("*" + _SCRATCH):
            with suppress(OSError):
                if not self._is_of_another_node(folder) and self.remove(folder.stem):
                    (self.root / ".locks" / f"{folder.stem}.read").unlink()

    def _is_of_another_node(self, folder: Path) -> bool:
        return (folder / _HOST).exists() and (folder / _HOST).read_text() != socket.gethostname()

    def _register(self) -> None:
        """Let the user's other jobs count this cache against their budget."""
        with suppress(OSError):
            if self.root != (default := default_cache()):
                make_cache_folder(default)
                (default / _KNOWN).mkdir(0o700, exist_ok=True)
                (default / _KNOWN / key_of(str(self.root))[:16]).symlink_to(self.root)

    def hold(self, name: str, writer: Writer | None, *, remote: bool = False) -> HeldCopy:
        """Open a copy, first making it if missing or damaged. Raise `DamagedCopy` if no writer can repair it."""
        with ExitStack() as locks:
            locks.callback(self._let_go, name, os.getpid())
            with suppress(OSError):  # Nothing is removed from a cache that cannot be written.
                (reading := self._lock(name, "read")).acquire(shared=True)
                locks.callback(reading.release)
            found = self._checked(name, remote)
            if not isinstance(found, HeldCopy):
                found = self._make(name, writer, remote, found) if writer else found or "it has been removed"
            if not isinstance(found, HeldCopy):
                raise DamagedCopy(found)
            self._mark(name, _USED)
            found.release = locks.pop_all().close
            return found

    def _let_go(self, name: str, owner: int) -> None:
        self._mark(name, _USED)
        with suppress(OSError):
            if os.getpid() == owner and (self.root / (name + _COPY) / _REPLACED).exists():
                self.remove(name, only_if_sure=True)

    def _checked(self, name: str, remote: bool) -> HeldCopy | str | None:
        """Return the verified copy, the reason why it is damaged, or None if there is none."""
        if (found := self._published(name, remote)) is None or found.damage:
            return found.damage if found else None
        bucket = self.bucket if remote else None
        path = bucket.folder(name, found.folder) if bucket else self.folder_of(name)
        held = HeldCopy(path, found.size, found.files, partial(self._mark_damaged, name, remote, found))
        if damage := held.damage():
            held.mark_damaged(damage)
        return damage or held

    def _mark_damaged(self, name: str, remote: bool, copy: Published, reason: str) -> None:
        with suppress(OSError, SpeedtuneError):
            if (now := self._published(name, remote)) and now.folder == copy.folder:  # If not, it has been remade.
                content = json.dumps(asdict(copy) | {"damage": reason}).encode()
                if self.bucket and remote:
                    self.bucket.describe(name, content)
                else:
                    replace_whole(path := self.root / (name + _COPY) / ABOUT, content)
                    follow_folder(self.root, path)

    def _make(self, name: str, writer: Writer, remote: bool, damage: str | None) -> HeldCopy | str:
        if damage:
            warnings.warn(f"The copy {name} in {self} is damaged: {damage}. Making it again.", stacklevel=1)
        try:
            with self._lock(name, "write") as lock:
                if not isinstance(self._checked(name, remote), HeldCopy):
                    self._write(name, writer, remote, self.root / (name + lock.scope + _PARTIAL))
        except (OSError, UnsupportedError) as error:
            if damage:
                return f"{damage}, and it cannot be made again ({error})"
            if isinstance(error, OSError):
                message = f"Cannot write a copy in {self.root}: {error}. Choose another cache_dir."
                raise SpeedtuneError(message) from error
            raise
        return self._checked(name, remote) or "it was removed as soon as it was made"

    def _write(self, name: str, writer: Writer, remote: bool, unfinished: Path) -> None:
        shutil.rmtree(folder := self.root / (name + _COPY), ignore_errors=True)
        self._register()
        target = self.bucket if remote and self.bucket else folder
        Draft(name, writer, unfinished, target, partial(self._published, name, remote)).publish()

    def remove(self, name: str, *, remote: bool = False, only_if_sure: bool = False) -> bool:
        """Remove a copy, or return False if this machine uses it or, with `only_if_sure`, locks miss other nodes."""
        lock = self._lock(name, "read")
        if not lock.acquire(wait=False):
            return False
        try:
            if only_if_sure and lock.scope:
                return False
            if self.bucket and remote:
                self.bucket.remove(name)
            (self.root / (name + _COPY) / ABOUT).unlink(missing_ok=True)
            for ending in (_COPY, _PARTIAL, _SCRATCH, _LASTING):
                with suppress(FileNotFoundError):
                    shutil.rmtree(self.root / (name + ending))
        finally:
            lock.release()
        return True

    @contextmanager
    def alone(self, name: str) -> Iterator[None]:
        """Lock work that one process does for all on this machine. An unwritable cache takes no lock."""
        with ExitStack() as held:
            with suppress(OSError):
                held.enter_context(self._lock(name, "work"))
            yield

    def _lock(self, name: str, purpose: str) -> Lock:
        if not re.fullmatch(r"[\w.-]+", name):
            raise InputError(f"{name!r} is not the name of a copy.")
        make_cache_folder(self.root)
        with suppress(FileExistsError):
            (self.root / ".locks").mkdir()
            with suppress(PermissionError):  # Some file systems have no permissions.
                shutil.copymode(self.root, self.root / ".locks")
        return Lock(
            self.root / ".locks" / f"{name}.{purpose}",
            on_wait=lambda: logger.info(f"Waiting for another process, which is making {name}"),
        )


def known_caches() -> list[Cache]:
    """Return the user's default cache, and the others on this machine that they have written in."""
    links = (default_cache() / _KNOWN).glob("*")
    return [Cache(root) for root in (default_cache(), *map(Path.readlink, links)) if os.path.isdir(root)]
