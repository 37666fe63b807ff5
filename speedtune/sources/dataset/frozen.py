"""An opaque dataset frozen by `convert=True`: every sample is read once, and all copies are written from that."""

import hashlib
import json
import os
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from xxhash import xxh3_64_intdigest

from speedtune.cache.store import Cache
from speedtune.errors import DamagedCopy, SpeedtuneError
from speedtune.samples.classes import find_classes
from speedtune.samples.records import pack, schema_from_json, schema_of, schema_to_json, unpack
from speedtune.samples.schema import VARYING, Schema
from speedtune.samples.tree import BUILT_IN, containers
from speedtune.sources.arrays import as_pixels
from speedtune.sources.base import ImageSource, ReadableSource, Survey
from speedtune.sources.record_source import RecordSource

_SAMPLES, _INDEX = "samples.bin", "index.npz"
_READ_AT_ONCE = 32
_NO_IMAGE = (0, 0, 0, 0, 0)

Entry = tuple[bytes, tuple[int, ...]]
"""An entry pairs a sample's record with its row of the index."""


class _Stored(ReadableSource):
    def __init__(self, folder: Path, index: dict[str, Any]) -> None:
        self.location = self._folder = folder
        self._rows, self._digest = index["rows"], str(index["digest"])
        self._offsets = np.cumsum(self._rows[:, 0]) - self._rows[:, 0]
        self.labels, self._checksums = self._rows[:, 1].copy(), index["checksums"]

    @property
    def file_sizes(self) -> np.ndarray:
        return self._rows[:, 0]

    def read(self, indices: np.ndarray) -> list[bytes]:
        with open(self._folder / _SAMPLES, "rb", buffering=0) as file:
            records = [os.pread(file.fileno(), self._rows[at, 0], self._offsets[at]) for at in indices.tolist()]
        if list(map(xxh3_64_intdigest, records)) != self._checksums[indices].tolist():
            raise SpeedtuneError(f"The Dataset's samples in {self._folder} are damaged. Build the loader again.")
        return records

    def identity(self) -> dict[str, Any]:
        return {"kind": "frozen", "count": len(self)}

    def digest(self) -> str:
        return hashlib.sha256(self._digest.encode() + self._offsets.tobytes()).hexdigest()

    def take(self, indices: np.ndarray) -> Self:
        return self.updated(
            **{name: vars(self)[name][indices] for name in ("_rows", "_offsets", "_checksums", "labels")}
        )


class FrozenSamples(_Stored, RecordSource):
    def __init__(self, folder: Path, index: dict[str, Any]) -> None:
        super().__init__(folder, index)
        schema, classes = json.loads(str(index["about"]))
        self.schema, self.containers = schema_from_json(schema), find_classes(classes)


class FrozenImages(_Stored, ImageSource):
    def __init__(self, folder: Path, index: dict[str, Any]) -> None:
        super().__init__(folder, index)
        self.channels, self.form = int(self._rows[0, 4]), "pil" if self._rows[0, 5] else "tensor"

    def load(self, index: int) -> Any:
        return unpack(self.read(np.array([index]))[0])[0]

    def pixels(self, indices: np.ndarray) -> list[np.ndarray]:
        return [as_pixels(unpack(record)[0]) for record in self.read(indices)]

    def survey(self, cache: Cache) -> Survey:
        return Survey(sizes=self._rows[:, 2:4], plain=np.zeros(len(self), bool))


def open_frozen(folder: Path) -> FrozenImages | FrozenSamples:
    with np.load(folder / _INDEX) as saved:
        index = dict(saved)
    rows = index["rows"]
    return (FrozenImages if rows[0, 4] and (rows[:, 4:] == rows[0, 4:]).all() else FrozenSamples)(folder, index)


def read_back(folder: Path) -> None:
    source = open_frozen(folder)
    try:
        for indices in np.array_split(np.arange(len(source)), len(source) // _READ_AT_ONCE + 1):
            source.read(indices)
    except SpeedtuneError:
        raise DamagedCopy("a sample fails its checksum") from None


class FrozenWriter:
    """A writer of frozen records and their index. `written` counts the records' bytes."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._digest = folder, hashlib.sha256()
        self._rows: list[np.ndarray] = []
        self._checksums = array("Q")
        self._schema: Schema | None = None
        self._classes: dict[tuple[str, tuple[Any, ...]], None] = {}
        self.written = 0

    def add(self, entries: Sequence[Entry]) -> None:
        content = b"".join(record for record, _ in entries)
        with (self._folder / _SAMPLES).open("ab") as file:
            self.written += file.write(content)
        self._digest.update(content)
        self._checksums.extend(xxh3_64_intdigest(record) for record, _ in entries)
        self._rows.append(np.array([(len(record), *image) for record, image in entries], np.int64))
        for schema in dict.fromkeys(schema_of(record) for record, _ in entries):
            self._schema = schema if self._schema in (None, schema) else VARYING
            named = (each for each in containers(schema.tree) if each.name not in BUILT_IN)
            self._classes.update(dict.fromkeys((each.name, each.keys) for each in named))

    def finish(self) -> None:
        assert self._schema is not None
        about = json.dumps([schema_to_json(self._schema), list(self._classes)])
        rows, digest = np.concatenate(self._rows), self._digest.hexdigest()
        np.savez(self._folder / _INDEX, rows=rows, checksums=self._checksums, digest=digest, about=about)


def entry_of(sample: Any) -> Entry:
    return pack(sample), _as_image(sample)


def _as_image(sample: Any) -> tuple[int, ...]:
    """Return a labelled uint8 image's label, height, width, channels and is-PIL flag, or zeros for other samples."""
    if not (type(sample) in (tuple, list) and len(sample) == 2 and type(sample[1]) in (int, np.int64)):
        return _NO_IMAGE
    image, label = sample
    if isinstance(image, Image.Image) and image.mode in ("RGB", "L"):
        return label, image.height, image.width, len(image.mode), 1
    if type(image) is torch.Tensor and image.dtype == torch.uint8 and image.ndim == 3 and len(image) in (1, 3):
        return label, *image.shape[1:], len(image), 0
    return _NO_IMAGE
