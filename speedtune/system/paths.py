"""Locate speedtune's files, and write files atomically."""

import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

from speedtune.errors import InputError

PathLike = str | os.PathLike[str]
_SCRATCHES = ["$SLURM_TMPDIR", "$TMPDIR", "/tmp", "/var/tmp"]


def shipped(folder: str) -> Path:
    """Return a folder that is installed inside the package. In a checkout, it lies beside the package."""
    package = Path(__file__).parents[1]
    return package / folder if (package / folder).is_dir() else package.parent / folder


def user_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"A path was expected, not {path!r}.")
    return Path(os.path.abspath(os.path.expanduser(path)))


def write_whole(target: PathLike, text: str) -> None:
    """Write text atomically: the file gets all of it, or stays as it was."""
    path = user_path(target).resolve()
    try:
        if path.exists() and not path.is_file():  # A special file such as /dev/stdout must not be replaced.
            path.write_bytes(text.encode())
        else:
            replace_whole(path, text.encode())
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None


def replace_whole(path: Path, content: bytes) -> None:
    """Replace a file atomically, so that readers see either the old content or the new."""
    with replacing(path) as partial:
        partial.write_bytes(content)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a file to write. It replaces `path` when the block ends, or is removed if the block fails."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


def _home(usual: Path) -> Path:
    moved = os.environ.get("SPEEDTUNE_HOME")
    return user_path(moved) if moved else usual


def default_store() -> Path:
    return _home(platformdirs.user_data_path("speedtune")) / "speedtune.db"


def default_data_dir() -> Path:
    return _home(platformdirs.user_data_path("speedtune")) / "datasets"


def default_cache() -> Path:
    return _home(platformdirs.user_cache_path("speedtune")) / "cache"


def make_cache_folder(root: Path) -> None:
    """Make a cache's folder, closed to others. One that the user has made and named keeps its permissions."""
    root.mkdir(0o700, parents=True, exist_ok=True)
    if root == default_cache() and (status := root.stat()).st_uid == os.getuid() and status.st_mode & 0o077:
        with suppress(OSError):  # Some file systems have no permissions.
            root.chmod(0o700)


def follow_folder(root: Path, *paths: Path) -> None:
    """Give files and folders the permissions of their cache's folder. Where that is sticky, others may only read."""
    mode = root.stat().st_mode
    mode &= 0o2755 if mode & stat.S_ISVTX else 0o2777
    for path in paths:
        with suppress(OSError):  # It may be another user's, and some file systems have no permissions.
            path.chmod(mode if path.is_dir() else mode & 0o666)


def nodes_scratch() -> Iterator[Path]:
    """Yield a private folder in each usual place for this node's temporary files. None is made until it is reached."""
    for place in filter(os.path.isabs, map(os.path.expandvars, _SCRATCHES)):
        with suppress(OSError):
            (folder := user_path(place) / f"speedtune-{os.getuid()}").mkdir(0o700, exist_ok=True)
            if (status := folder.lstat()).st_uid == os.getuid() and status.st_mode & 0o170077 == stat.S_IFDIR:
                yield folder


def nearest_existing(path: Path) -> Path:
    return next(place for place in (path, *path.parents) if place.exists())


def file_version(status: os.stat_result) -> int:
    """Return an int64 that changes with a file's content. A program can restore the mtime, but not ctime or inode."""
    return hash((status.st_mtime_ns, status.st_ctime_ns, status.st_ino))
