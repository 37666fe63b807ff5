"""Existing WebDataset shards: tar files in which a sample is an image and a label under one name."""

import copy
import glob
import hashlib
import json
import os
import re
import tarfile
from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from pathlib import Path
from typing import IO, Any, Self

import numpy as np

from speedtune.cache.store import Cache
from speedtune.errors import InputError
from speedtune.identity.keys import key_of
from speedtune.sources.encoded import EncodedSource
from speedtune.sources.files import stamp_of
from speedtune.sources.folder import is_image, subfolders
from speedtune.sources.format import DataFormat
from speedtune.system.parallel import in_order
from speedtune.system.progress import progress
from speedtune.system.s3 import concurrently

MOST_SHARDS = 1_000_000
ENDINGS = (".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2")
SORTED = (
    "The shards are sorted by class, so WebDataset reading them in place gives batches of few classes, which harms "
    'training. Write them again shuffled, or search only copies: layouts = ["encoded", "decoded"].'
)

_LABELS = ("cls", "cls2", "class", "label")
_OTHERWISE = "For other samples, pass your own webdataset.WebDataset to tune()."


class Shard:
    def __init__(self, path: str) -> None:
        self.path = path
        try:
            status = os.stat(path)
        except OSError as error:
            raise InputError(f"Cannot read the shard {path}: {error.strerror}.") from None
        self.size = status.st_size
        self.version: object = status.st_mtime_ns

    def open(self) -> IO[bytes]:
        return open(self.path, "rb")

    def read(self, offset: int, size: int) -> bytes:
        with open(self.path, "rb", buffering=0) as file:
            return os.pread(file.fileno(), size, offset)


class TarSource(EncodedSource):
    """Indexed once, so that an epoch has a known length, and any library can convert the samples."""

    format = "webdataset"

    def __init__(self, shards: Sequence[Shard], cache: Cache, *, remote: bool = False) -> None:
        self.shards, self._in_bucket = shards, remote
        name = f"shards-{key_of([[shard.path, shard.size, shard.version] for shard in shards])[:24]}.npz"
        saved = cache.recall_arrays(name)
        if saved is None:
            cache.keep_arrays(name, **(saved := {"index": _index_all(shards)}))
        self._index = saved["index"]
        self.labels = self._index[:, 4].copy()
        if not len(self):
            raise InputError(f"There are no images in {shards[0].path} or the other shards. {_OTHERWISE}")
        self.notes = [SORTED] if self.sorted_by_class else []

    @property
    def places(self) -> np.ndarray:
        """Each sample's shard, and its place among that shard's images."""
        return self._index[:, :2]

    def by_shard(self) -> list[np.ndarray]:
        """The samples in each shard, in their order there."""
        order = np.lexsort(self.places.T[::-1])
        return np.split(order, np.searchsorted(self.places[order, 0], np.arange(1, len(self.shards))))

    @property
    def file_sizes(self) -> np.ndarray:
        return self._index[:, 3]

    @property
    def sorted_by_class(self) -> bool:
        """Whether neighbours share a class far more often than chance has it."""
        shares = np.unique(self.labels, return_counts=True)[1] / len(self)
        return len(self) > 10 and np.mean(np.diff(self.labels) != 0) < (1 - (shares**2).sum()) / 2

    def path(self, index: int) -> str:
        number, place = self.places[index].tolist()
        return f"{self.shards[number].path}, image {place + 1}"

    def local_files(self) -> list[str]:
        return [] if self._in_bucket else [self.shards[number].path for number in set(self.places[:, 0].tolist())]

    def read(self, indices: np.ndarray) -> list[bytes]:
        def read(row: list[int]) -> bytes:
            return self.shards[row[0]].read(row[2], row[3])

        rows = self._index[indices].tolist()
        return concurrently(read, rows) if self._in_bucket else list(map(read, rows))

    def sample(self, count: int) -> Self:
        """The starts of a few shards, since a streaming reader would have to read past the gaps in anything else."""
        shards = self.by_shard()
        chosen = np.concatenate(
            [shards[each][: -(-count // 4)] for each in np.random.default_rng(0).permutation(len(shards))]
        )
        return self.take(np.sort(chosen[:count] if len(chosen) >= count else np.arange(count)))

    def stamps(self) -> np.ndarray:
        each = np.array([stamp_of(os.path.basename(shard.path), shard.size, shard.version) for shard in self.shards])
        return (each[self._index[:, 0]] + self._index[:, 2]).astype(np.uint64)

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"kind": "shards", "shards": len(self.shards)}

    def digest(self) -> str:
        return hashlib.sha256(self.stamps().tobytes() + self.labels.tobytes()).hexdigest()

    def take(self, indices: np.ndarray) -> Self:
        part = copy.copy(self)
        part._index, part.labels = self._index[indices], self.labels[indices]
        return part


def expand(pattern: str) -> list[str]:
    from braceexpand import braceexpand

    # Counted first, because braceexpand builds each range whole.
    spans = [abs(int(last) - int(first)) + 1 for first, last in re.findall(r"\{(-?\d+)\.\.(-?\d+)", pattern)]
    too_many = InputError(f"{pattern} names over {MOST_SHARDS:,} shards, the limit.")
    if max(spans, default=0) > MOST_SHARDS:
        raise too_many
    try:
        names = list(islice(braceexpand(pattern, escape=False), MOST_SHARDS + 1))
    except ValueError:
        raise InputError(f"The braces in {pattern} do not match. Write it as shard-{{000..127}}.tar.") from None
    if len(names) > MOST_SHARDS:
        raise too_many
    return names


class Shards(DataFormat):
    file = "a .tar shard"

    def takes_path(self, path: Path) -> bool:
        if not os.path.isdir(path):
            return is_shard(path.name)
        try:
            return not subfolders(path) and any(map(is_shard, os.listdir(path)))
        except OSError:
            return False

    def open(self, path: Path, data_dir: Path | None, cache: Cache) -> TarSource:
        return open_tars(path, cache)


def open_tars(pattern: Path, cache: Cache) -> TarSource:
    """One file, a folder of them, or a pattern with braces or stars."""
    if pattern.is_dir():
        paths = [str(path) for path in sorted(pattern.iterdir()) if is_shard(path.name)]
    elif pattern.exists():
        paths = [str(pattern)]
    else:
        paths = [path for name in expand(str(pattern)) for path in (sorted(glob.glob(name)) if "*" in name else [name])]
    if not paths:
        raise InputError(f"No shards match {pattern}.")
    source = TarSource([Shard(path) for path in paths], cache)
    source.location = Path(paths[0]).parent
    return source


def is_shard(name: str) -> bool:
    return name.lower().endswith(ENDINGS) and not os.path.basename(name).startswith(".")


def is_sample_image(member: str) -> bool:
    return _counts(member) and is_image(member.rpartition("/")[2])


def _counts(member: str) -> bool:
    """Not WebDataset's own metadata, nor what macOS adds to an archive."""
    return not re.match(r"__[^/]*__($|/)|(.*/)?(__MACOSX/|\.[^/]*$)", member)


def _index_all(shards: Sequence[Shard]) -> np.ndarray:
    def index(number: int) -> np.ndarray:
        shard = shards[number]
        rows = ((number, place, *sample) for place, sample in enumerate(_samples(shard)))
        try:
            return np.fromiter(rows, np.dtype((np.int64, 5)))
        except (tarfile.TarError, OSError) as error:
            packed = not shard.path.lower().endswith(".tar")
            why = "it is compressed. Unpack it to a plain .tar" if packed else f"it is damaged ({error})"
            raise InputError(f"Cannot read the shard {shard.path}: {why}.") from None

    parts = []
    with progress("Indexing shards", len(shards)) as advance:
        for part in in_order(index, range(len(shards)), worth_it=sum(shard.size for shard in shards) > 200_000_000):
            parts.append(part)
            advance(len(parts))
    return np.concatenate(parts)


def _samples(shard: Shard) -> Iterator[tuple[int, int, int]]:
    """Each image's offset, size and label."""
    for key, members in groupby(_members(shard), lambda member: member[0]):
        parts = list(members)
        images = [member for _, _, member, _ in parts if is_sample_image(member.name)]
        labels = [
            label
            for _, _, _, label in sorted(parts, key=lambda part: (part[1] == "json", part[1]))
            if label is not None
        ]
        if len(images) != 1 or not labels:
            found = ", ".join(f".{ending}" for _, ending, _, _ in parts)
            raise InputError(
                f"In {shard.path}, the sample {key!r} has {found}. Each needs one image and a whole number as its "
                f".cls, side by side in the archive. {_OTHERWISE}"
            )
        yield images[0].offset_data, images[0].size, labels[0]


def _members(shard: Shard) -> Iterator[tuple[str, str, tarfile.TarInfo, int | None]]:
    with shard.open() as file, tarfile.open(fileobj=file, mode="r:" if file.seekable() else "r|") as archive:
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]
            folder, slash, name = member.name.rpartition("/")
            key, dot, ending = name.partition(".")
            if member.isreg() and dot and _counts(member.name):
                is_label = ending.lower() in (*_LABELS, "json") and (content := archive.extractfile(member))
                label = _label(content.read()) if is_label and content else None
                yield folder + slash + key, ending.lower(), member, label
        # tarfile takes a cut at a header for the end, and a whole archive ends in empty blocks.
        if shard.size < archive.offset + tarfile.BLOCKSIZE:
            raise tarfile.ReadError("it ends early")


def _label(content: bytes) -> int | None:
    try:
        value = int(content) if content.strip().isdigit() else json.loads(content)
    except ValueError:
        return None
    if isinstance(value, dict):
        value = next((value[key] for key in _LABELS if key in value), None)
    return value if type(value) is int and abs(value) < 2**63 else None
