"""Image files on a disk, with a label each."""

import hashlib
import json
import os
import stat
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Self

import numpy as np

from speedtune.cache.store import Cache
from speedtune.sources.decode import upright
from speedtune.sources.encoded import EncodedSource
from speedtune.system import deadline
from speedtune.system.paths import file_version

_CHUNK = 1024


def stamp_of(*parts: object) -> int:
    """Return a hash of JSON-like values that fits an int64."""
    return int.from_bytes(hashlib.blake2b(json.dumps(parts).encode(), digest_size=8).digest(), signed=True)


class NamedSource(EncodedSource):
    """Named images, indexed in flat arrays because a forked worker ends up copying every Python object it reads."""

    _turns = False

    @abstractmethod
    def _stored(self, indices: np.ndarray) -> list[bytes]: ...

    def read(self, indices: np.ndarray) -> list[bytes]:
        return list(map(upright, self._stored(indices))) if self._turns else self._stored(indices)

    def upright(self, cache: Cache) -> Self:
        """Return a source that turns each image as its orientation tag says. The files are read once to find those."""

        def size(index: int) -> int:
            deadline.check("indexing the data")
            with suppress(OSError):
                return len(upright(self._stored(np.array([index]))[0]))
            return 0

        if (known := cache.notes.recall(name := f"upright-{self.digest()[:24]}.npz")) is None:
            cache.notes.keep(name, **(known := {"sizes": np.array(list(map(size, range(len(self)))))}))
        if np.array_equal(known["sizes"], self.file_sizes):
            return self
        (index := self._index.copy())[:, 2] = known["sizes"]
        return self.updated(_index=index, _turns=True, format=None, has_local_files=False)

    def _build_index(self, samples: Iterable[tuple[bytes, int, int, int]]) -> None:
        """Build the index from each sample's name, size, version (such as a time) and label."""
        samples, names, parts = iter(samples), bytearray(), [np.zeros((0, 5), np.int64)]
        while chunk := list(islice(samples, _CHUNK)):
            deadline.check("indexing the data")
            own, *numbers = zip(*chunk, strict=True)
            lengths = np.array(list(map(len, own)))
            ends = len(names) + lengths.cumsum()
            parts.append(np.column_stack([ends - lengths, ends, *numbers]))
            names += b"".join(own)
        self._index, self._names = np.concatenate(parts), bytes(names)
        self.labels = self._index[:, 4].copy()

    def _name(self, index: int) -> bytes:
        return self._names[self._index[index, 0] : self._index[index, 1]]

    @property
    def file_sizes(self) -> np.ndarray:
        return self._index[:, 2]

    def stamps(self) -> np.ndarray:
        rows = (row for part in np.array_split(self._index, len(self) // _CHUNK + 1) for row in part[:, :4].tolist())
        keys = (b"%d %d %b" % (size, version, self._names[start:end]) for start, end, size, version in rows)
        return np.fromiter((hashlib.blake2b(key, digest_size=8).digest() for key in keys), "S8").view(np.uint64)

    def digest(self) -> str:
        return hashlib.sha256(self.stamps().tobytes() + self.labels.tobytes() + bytes([self.scale_16_bit])).hexdigest()

    def take(self, indices: np.ndarray) -> Self:
        return self.updated(_index=self._index[indices], labels=self.labels[indices])


class FileSource(NamedSource):
    """Local image files, given as pairs of a path, which is absolute or relative to `root`, and a label."""

    format = "files"
    has_local_files = True
    location: Path
    is_of_an_image_folder = False

    def __init__(self, root: Path, samples: Iterable[tuple[str, int]], *, scale_16_bit: bool) -> None:
        self.location = root
        self.scale_16_bit = scale_16_bit
        self._prefix = os.path.join(os.fsencode(root), b"")
        self._build_index(self._described(samples))

    def _described(self, samples: Iterable[tuple[str, int]]) -> Iterator[tuple[bytes, int, int, int]]:
        for path, label in samples:
            name = os.fsencode(path).removeprefix(self._prefix)
            try:
                status = os.stat(self._absolute(name))
            except (OSError, ValueError):
                yield name, 0, 0, label  # It is reported later, with the other bad files.
            else:
                yield name, status.st_size if stat.S_ISREG(status.st_mode) else 0, file_version(status), label

    def _absolute(self, name: bytes) -> bytes:
        return name if name.startswith(b"/") else self._prefix + name

    def path(self, index: int) -> str:
        return os.fsdecode(self._absolute(self._name(index)))

    def local_files(self) -> list[str]:
        return list(map(self.path, range(len(self))))

    def whole_of(self) -> str:
        """Return the data's path if this source holds all of it. An `ImageFolder` may hold any part of its folder."""
        if self.origin or not self.is_of_an_image_folder:
            return self.origin
        own = set(map(self._name, range(len(self))))
        endings = {os.path.splitext(name)[1] for name in own}
        names = (name for _, _, names in os.walk(os.fsencode(self.location)) for name in names)
        images = islice((name for name in names if os.path.splitext(name)[1] in endings), len(own) + 1)
        return str(self.location) if len(list(images)) == len(own) == len(self) else ""

    def has_changed(self) -> bool:
        for part in np.array_split(self._index, len(self) // _CHUNK + 1):
            for start, end, size, version in part[:, :4].tolist():
                try:
                    status = os.stat(self._absolute(self._names[start:end]))
                except OSError:
                    return True
                if file_version(status) != version or (status.st_size != size and not self._turns):
                    return True
        return False

    def _stored(self, indices: np.ndarray) -> list[bytes]:
        return [self._read(index) for index in indices.tolist()]

    def _read(self, index: int) -> bytes:
        if not self._index[index, 2]:  # Reading a pipe, for example, would never end.
            os.stat(self.path(index))
            return b""
        with open(self.path(index), "rb", buffering=0) as file:
            return file.read()
