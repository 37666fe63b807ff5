"""An existing Deep Lake 4 dataset, with a column of images and a column of labels."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import numpy as np

from speedtune.cache.store import Cache
from speedtune.errors import InputError, one_line
from speedtune.identity.keys import key_of
from speedtune.sources.encoded import EncodedSource
from speedtune.sources.files import stamp_of
from speedtune.sources.format import DataFormat, Wanted
from speedtune.system.progress import progress

LOG = "_deeplake_log"
_BLOCK = 256


class DeepLakeSource(EncodedSource):
    """A source that reads a Deep Lake dataset in place, and refuses to go on if its version changes."""

    format = "deeplake"
    thread_safe = False

    def __init__(self, url: str, cache: Cache, credentials: Callable[[], dict[str, str]] = dict) -> None:
        self._url, self._credentials = url, credentials
        self._columns: dict[tuple[object, ...], Any] = {}
        dataset = self._open()
        self._version = [dataset.id, dataset.version]
        images = _column(dataset, url, "images", ("images", "image", "data"), _holds_images)
        labels = _column(dataset, url, "labels", ("labels", "label", "cls", "target"), _holds_labels)
        self._image_column, self._is_array = images.name, _kind(images) == "array"
        if not len(dataset):
            raise InputError(f"The Deep Lake dataset {url} has no samples.")
        try:
            self.labels = np.array(dataset[labels.name][:], np.int64).reshape(len(dataset))
        except (ValueError, TypeError):
            raise InputError(f"In {url}, the column {labels.name} must hold one whole number a sample.") from None
        about = dataset[labels.name].metadata
        self.classes = list(map(str, about["class_names"])) if "class_names" in about else []
        self._rows = np.arange(len(dataset))
        self._sizes = self._weigh(cache)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_columns": {}}

    def forget(self) -> None:
        self._columns.clear()

    def _open(self) -> Any:
        try:
            import deeplake
        except ImportError:
            raise InputError(f"{self._url} is a Deep Lake dataset. Run: pip install 'deeplake>=4,<5'") from None
        try:
            return deeplake.open_read_only(self._url, creds=self._credentials() or None)
        except Exception as error:
            raise InputError(f"Deep Lake cannot open {self._url}: {one_line(error)}") from None

    def _weigh(self, cache: Cache) -> np.ndarray:
        name = f"lake-{key_of([self._version, len(self)])[:24]}.npz"
        if saved := cache.notes.recall(name):
            return saved["sizes"]
        sizes = np.zeros(len(self), np.int64)
        with progress("Indexing the Deep Lake dataset", len(self), quiet_below=500) as advance:
            for start in range(0, len(self), _BLOCK):
                sizes[start : start + _BLOCK] = list(map(len, self.read(self._rows[start : start + _BLOCK])))
                advance(min(len(self), start + _BLOCK))
        cache.notes.keep(name, sizes=sizes)
        return sizes

    @property
    def file_sizes(self) -> np.ndarray:
        return self._sizes

    def path(self, index: int) -> str:
        return f"{self._url}, row {self._rows[index]}"

    def read(self, indices: np.ndarray) -> list[bytes]:
        # Each process opens its own, and keeps the column, which holds Deep Lake's cache.
        key = os.getpid(), *self._credentials().values()  # A role's credentials rotate every few hours.
        if key not in self._columns:
            for old in [each for each in self._columns if each[0] == key[0]]:
                del self._columns[old]
            dataset = self._open()
            if [dataset.id, dataset.version] != self._version:
                raise InputError(f"{self._url} has changed since this loader was built. Build a new one.")
            self._columns[key] = dataset[self._image_column], dataset
        column, rows = self._columns[key][0], self._rows[indices].tolist()
        return list(map(_as_file, column[rows])) if self._is_array else list(column.get_bytes(rows))

    def stamps(self) -> np.ndarray:
        return (self._rows + stamp_of(*self._version)).astype(np.uint64)

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"kind": "deeplake"}

    def digest(self) -> str:
        return hashlib.sha256(self.stamps().tobytes() + self.labels.tobytes()).hexdigest()

    def take(self, indices: np.ndarray) -> Self:
        return self.updated(_rows=self._rows[indices], _sizes=self._sizes[indices], labels=self.labels[indices])


class DeepLakeFolder(DataFormat):
    def takes_path(self, path: Path) -> bool:
        if os.path.isfile(path / "dataset_meta.json") and not os.path.isdir(path / LOG):
            raise InputError(f"{path} is a Deep Lake 3 dataset. Bring it to version 4 with deeplake.convert().")
        return os.path.isdir(path / LOG)

    def open(self, path: Path, wanted: Wanted, cache: Cache) -> DeepLakeSource:
        source = DeepLakeSource(str(path), cache)
        source.location = path
        return source


def _as_file(pixels: np.ndarray) -> bytes:
    """Return pixels as a PPM or PGM file, so that they are handled like any other image file. Alpha is dropped."""
    height, width, channels = np.atleast_3d(pixels).shape
    if channels > 4:
        raise InputError(f"An array of shape {pixels.shape} is not an image of height x width x channels.")
    kept = 3 if channels >= 3 else 1
    return f"P{6 if kept == 3 else 5} {width} {height} 255\n".encode() + np.atleast_3d(pixels)[:, :, :kept].tobytes()


def _kind(column: Any) -> str:
    text = str(column.dtype)
    return "image" if text.startswith("kind=image") else "array" if text.startswith("array(dtype=uint8") else text


def _holds_images(column: Any) -> bool:
    return _kind(column) in ("image", "array", "bytes")


def _holds_labels(column: Any) -> bool:
    return _kind(column).startswith(("kind=class_label", "int", "uint", "array(dtype=int", "array(dtype=uint32"))


def _column(dataset: Any, url: str, role: str, names: tuple[str, ...], fits: Callable[[Any], bool]) -> Any:
    """Return the column of a fitting type that has a usual name, or else the only one of a fitting type."""
    fitting = list(filter(fits, dataset.schema.columns))
    found = [column for column in fitting if column.name.lower() in names] or fitting
    if len(found) != 1:
        listed = ", ".join(column.name for column in found or dataset.schema.columns)
        raise InputError(
            f"Cannot tell which column of {url} holds the {role} ({listed}). Name it {names[0]!r}, "
            "or pass a Dataset of your own that reads it."
        )
    return found[0]
