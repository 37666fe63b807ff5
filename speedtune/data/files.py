"""Image files with a label each."""

import copy
import hashlib
import io
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image

from speedtune.data.cache import Cache
from speedtune.data.decode import decode, open_rgb
from speedtune.data.source import ImageSource, Survey
from speedtune.errors import InputError
from speedtune.progress import progress
from speedtune.units import counted

_UNREADABLE = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)


class FileSource(ImageSource):
    """The index is flat arrays, because a forked worker ends up with its own copy of every Python object it reads."""

    location: Path

    def __init__(self, root: Path, samples: Iterable[tuple[str, int]], *, scale_16_bit: bool) -> None:
        """`samples` holds each file's label and its path, which is relative to `root` or absolute."""
        self.location = root
        self.scale_16_bit = scale_16_bit
        self._prefix = os.path.join(os.fsencode(root), b"")
        names = bytearray()
        self._index = np.fromiter((self._row(names, *sample) for sample in samples), dtype=np.dtype((np.int64, 5)))
        self._names = bytes(names)
        self.labels = self._index[:, 4].copy()

    def _row(self, names: bytearray, path: str, label: int) -> tuple[int, ...]:
        name = os.fsencode(path).removeprefix(self._prefix)
        try:
            status = os.stat(self._absolute(name))
        except OSError as error:
            raise InputError(f"Cannot read {self.location / path}: {error.strerror}.") from None
        names += name
        return len(names) - len(name), len(names), status.st_size, status.st_mtime_ns, label

    def _absolute(self, name: bytes) -> bytes:
        return name if name.startswith(b"/") else self._prefix + name

    @property
    def file_sizes(self) -> np.ndarray:
        return self._index[:, 2]

    def path(self, index: int) -> str:
        return os.fsdecode(self._absolute(self._names[self._index[index, 0] : self._index[index, 1]]))

    def read(self, indices: np.ndarray) -> list[bytes]:
        return [self._read(index) for index in indices.tolist()]

    def _read(self, index: int) -> bytes:
        with open(self.path(index), "rb", buffering=0) as file:
            return file.read()

    def load(self, index: int) -> Image.Image:
        try:
            with open(self.path(index), "rb") as file:
                return open_rgb(file, self.scale_16_bit)
        except _UNREADABLE as error:
            raise InputError(f"Cannot read the image {self.path(index)}: {error}") from None

    def pixels(self, indices: np.ndarray) -> list[np.ndarray]:
        return self.decode(indices, self.read(indices))

    def decode(self, indices: np.ndarray, files: Sequence[Any]) -> list[np.ndarray]:
        """Decode these samples' bytes, wherever they were read from. An error names the file that they came from."""
        try:
            return decode(files, self.scale_16_bit)
        except _UNREADABLE:
            for index in indices.tolist():
                self.load(index)
            raise

    def identity(self) -> dict[str, Any]:
        return {
            "kind": "files",
            "count": len(self),
            "classes": len(np.unique(self.labels)),
            "bytes": int(self.file_sizes.sum()),
            "largest": int(self.file_sizes.max()),
        }

    def digest(self) -> str:
        return hashlib.sha256(self._names + self._index.tobytes() + bytes([self.scale_16_bit])).hexdigest()

    def take(self, indices: np.ndarray) -> Self:
        part = copy.copy(self)
        part._index, part.labels = self._index[indices], self.labels[indices]
        return part

    def survey(self, cache: Cache) -> Survey:
        table = np.load(io.BytesIO(cache.remember(f"sizes-{self.digest()[:24]}.npy", self._read_headers)))
        return Survey(sizes=table[:, :2].astype(np.int64), plain=table[:, 2].astype(bool))

    def _read_headers(self) -> bytes:
        table = np.zeros((len(self), 3), np.int32)
        bad = []
        with progress("Reading image sizes", len(self)) as advance:
            for index in range(len(self)):
                try:
                    with Image.open(self.path(index)) as image:
                        table[index] = image.height, image.width, image.format == "JPEG" and image.mode in ("RGB", "L")
                except _UNREADABLE:
                    bad.append(self.path(index))
                advance(index + 1)
        if bad:
            listed = "".join(f"\n  {path}" for path in bad[:20]) + ("\n  ..." if len(bad) > 20 else "")
            raise InputError(f"{counted(len(bad), 'file')} cannot be read as an image. Repair or remove:{listed}")
        saved = io.BytesIO()
        np.save(saved, table)
        return saved.getvalue()
