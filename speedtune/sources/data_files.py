"""The files of a table, on a disk or in a bucket."""

import fnmatch
import glob
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO

from speedtune.errors import InputError
from speedtune.sources.folder import is_image, is_junk
from speedtune.system.paths import file_version
from speedtune.system.s3 import S3Path

MOST_FILES = 1_000_000

Place = Path | S3Path


@dataclass(frozen=True)
class DataFile:
    """A local file or S3 object, with a `version` that changes with its content."""

    place: Place
    size: int
    version: object

    @classmethod
    def on_disk(cls, path: Path, noun: str = "file") -> "DataFile":
        try:
            status = os.stat(path)
        except OSError as error:
            raise InputError(f"Cannot read the {noun} {path}: {error.strerror}.") from None
        return cls(path, status.st_size, file_version(status))

    def __str__(self) -> str:
        return str(self.place)

    def open(self, *, seekable: bool = False) -> IO[bytes]:
        if isinstance(self.place, S3Path):
            return self.place.open_ranges(self.size) if seekable else self.place.open()
        if DataFile.on_disk(self.place) != self:
            raise InputError(f"{self} has changed since this loader was built. Build a new one.")
        return open(self.place, "rb")

    def read(self, offset: int, size: int) -> bytes:
        if isinstance(self.place, S3Path):
            return self.place.read_bytes(offset, size)
        with open(self.place, "rb", buffering=0) as file:
            return os.pread(file.fileno(), size, offset)


def contents(place: Place) -> tuple[list[str], list[str]]:
    """Return the names of the files and of the folders directly in a place. Both are empty unless it is a folder."""
    if isinstance(place, S3Path):
        objects, folders = place.children()
        return [each.key.rpartition("/")[2] for each in objects], folders
    with suppress(OSError, ValueError):
        for _, folders, files in os.walk(place):
            return sorted(files), sorted(folders)
    return [], []


def all_files(place: Place) -> list[DataFile]:
    """Return the files below a place, at any depth."""
    if isinstance(place, S3Path):
        return [DataFile(S3Path(place.bucket, each.key), each.size, each.etag) for each in place.walk()]
    return [DataFile.on_disk(path) for path in sorted(place.rglob("*")) if path.is_file()]


def has_ending(name: str, endings: tuple[str, ...]) -> bool:
    return name.lower().endswith(endings) and not os.path.basename(name).startswith(".")


def holds_only(place: Place, is_ours: Callable[[str], bool]) -> bool:
    """Return whether a place names files that `is_ours` accepts, or is a folder of them and not of class folders."""
    if isinstance(place, S3Path):
        start = [] if is_ours(place.name) else [each.key for each in islice(place.walk(), 100)]
        return any(map(is_ours, start)) and not any(map(is_image, start)) if start else is_ours(place.name)
    if not os.path.isdir(place):
        return is_ours(place.name)
    files, folders = contents(place)
    below = (path.name for name in folders if not is_junk(name) for path in islice((place / name).rglob("*"), 100))
    return any(map(is_ours, files)) and not any(map(is_image, below))


def files_at(place: Place, is_ours: Callable[[str], bool], noun: str) -> list[DataFile]:
    """Return the files that a place names: one file, a folder of them, or a pattern with braces or stars."""
    if isinstance(place, S3Path):
        is_a_folder = not is_ours(place.name) or next(place.walk(), None)
        return _objects(place / "*" if is_a_folder else place, is_ours, noun)
    if place.is_dir():
        paths = [path for path in sorted(place.iterdir()) if is_ours(path.name)]
    elif place.exists():
        paths = [place]
    else:
        names = expand(str(place))
        paths = [Path(path) for name in names for path in (sorted(glob.glob(name)) if "*" in name else [name])]
    if not paths:
        raise InputError(f"No {noun}s match {place}.")
    return [DataFile.on_disk(path, noun) for path in paths]


def _objects(pattern: S3Path, is_ours: Callable[[str], bool], noun: str) -> list[DataFile]:
    stem = re.split(r"[{*]", pattern.key)[0]
    listed = {each.key: each for each in S3Path(pattern.bucket, stem).walk("") if is_ours(each.key)}
    keys = []
    for name in expand(pattern.key):
        matches = fnmatch.filter(listed, name) if "*" in name else [name] * (name in listed)
        if not (matches := [key for key in matches if key.count("/") == name.count("/")]):
            raise InputError(f"There is no {noun} {S3Path(pattern.bucket, name)}.")
        keys += matches
    return [DataFile(S3Path(pattern.bucket, key), listed[key].size, listed[key].etag) for key in keys]


def expand(pattern: str) -> list[str]:
    from braceexpand import braceexpand

    # Ranges are counted first, because braceexpand builds each range whole.
    spans = [abs(int(last) - int(first)) + 1 for first, last in re.findall(r"\{(-?\d+)\.\.(-?\d+)", pattern)]
    too_many = InputError(f"{pattern} names over {MOST_FILES:,} files, the limit.")
    if max(spans, default=0) > MOST_FILES:
        raise too_many
    try:
        names = list(islice(braceexpand(pattern, escape=False), MOST_FILES + 1))
    except ValueError:
        raise InputError(f"The braces in {pattern} do not match. Write it as shard-{{000..127}}.tar.") from None
    if len(names) > MOST_FILES:
        raise too_many
    return names
