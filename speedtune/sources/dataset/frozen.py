"""What `convert=True` makes of an opaque dataset: one reading of every sample, from which all copies are written."""

import hashlib
import os
import tempfile
import uuid
import warnings
import weakref
from copy import copy
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader

from speedtune.cache.store import Cache, Held
from speedtune.errors import UnsupportedError, one_line
from speedtune.identity.fingerprint import fingerprint
from speedtune.identity.keys import key_of
from speedtune.samples.codecs import pack_sample, unpack_sample
from speedtune.sources.base import ImageSource, SampleBound, Source, Survey
from speedtune.sources.dataset.opaque import OpaqueSource
from speedtune.system import deadline
from speedtune.system.machine import node_cores
from speedtune.system.parallel import end_with_parent
from speedtune.system.progress import progress
from speedtune.system.units import show_bytes

_TIMEOUT = 600.0
_BATCH = 32
_MANY = 200
_NO_IMAGE = (0, 0, 0, 0, 0)


class _Stored(Source):
    def __init__(self, folder: Path) -> None:
        self.location = self._folder = folder
        with np.load(folder / "index.npz") as saved:
            self._rows, self._digest = saved["rows"], str(saved["digest"])
        self._offsets = np.cumsum(self._rows[:, 0]) - self._rows[:, 0]
        self.labels = self._rows[:, 1].copy()

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def stored_bytes(self) -> int:
        return int(self._rows[:, 0].sum())

    def read(self, indices: np.ndarray) -> list[bytes]:
        with open(self._folder / "samples.bin", "rb", buffering=0) as file:
            return [os.pread(file.fileno(), self._rows[index, 0], self._offsets[index]) for index in indices.tolist()]

    def identity(self) -> dict[str, Any]:
        return {"kind": "frozen", "count": len(self)}

    def digest(self) -> str:
        return hashlib.sha256(self._digest.encode() + self._offsets.tobytes()).hexdigest()

    def take(self, indices: np.ndarray) -> Self:
        part = copy(self)
        part._rows, part._offsets, part.labels = self._rows[indices], self._offsets[indices], self.labels[indices]
        return part


class FrozenSamples(_Stored):
    """Samples of any kind, which libraries store as bytes."""

    why = "its samples are not uint8 images with a whole number as the label"

    @property
    def file_sizes(self) -> np.ndarray:
        return self._rows[:, 0]


class FrozenImages(_Stored, ImageSource):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.channels, self.form = int(self._rows[0, 4]), "pil" if self._rows[0, 5] else "tensor"

    def load(self, index: int) -> Any:
        return unpack_sample(self.read(np.array([index]))[0])[0]

    def pixels(self, indices: np.ndarray) -> list[np.ndarray]:
        images = (unpack_sample(data)[0] for data in self.read(indices))
        return [np.atleast_3d(each) if self.form == "pil" else each.numpy().transpose(1, 2, 0) for each in images]

    def survey(self, cache: Cache) -> Survey:
        return Survey(sizes=self._rows[:, 2:4], plain=np.zeros(len(self), bool))


def frozen_name(source: OpaqueSource) -> str:
    """With no `data_version`, nothing says that the dataset is as it was, and the name is new each time."""
    version = source.key_options.get("data_version")
    key = uuid.uuid4().hex if version is None else key_of([len(source), fingerprint(source.dataset, "exact"), version])
    return f"samples-{key[:16]}"


def freeze(source: OpaqueSource, cache: Cache, max_disk: int | None, bound: SampleBound | None) -> Source:
    """With a `bound`, of a large dataset only a random part."""
    name, count = frozen_name(source), len(source)
    budget = cache.free_bytes() // 2 if max_disk is None else min(max_disk, cache.free_bytes())
    order = np.random.default_rng(0).permutation(count)
    if bound and count > _MANY and cache.entry(name) is None:
        with tempfile.TemporaryDirectory() as scratch:
            _write(source, order[:_BATCH], Path(scratch), budget)
            count = bound.count_for(count, _Stored(Path(scratch)).stored_bytes / _BATCH)
        name += f"-{count}" if count < len(source) else ""
    about, indices = f"{source.label}, {count:,} samples", np.sort(order[:count])
    held = cache.hold(name, lambda folder, send: _write(source, indices, folder, budget), about=about, expected_bytes=0)
    rows = _Stored(held.path)._rows
    frozen = (FrozenImages if rows[0, 4] and (rows[:, 4:] == rows[0, 4:]).all() else FrozenSamples)(held.path)
    frozen.label, frozen.classes, frozen.loader_options = source.label, source.classes, source.loader_options
    frozen.made_in = entry.seconds if (entry := cache.entry(name)) else 0.0
    weakref.finalize(
        frozen, _let_go, held, os.getpid(), None if "data_version" in source.key_options else (cache, name)
    )
    return frozen


def _let_go(held: Held, owner: int, unwanted: tuple[Cache, str] | None) -> None:
    held.release()
    if unwanted and os.getpid() == owner:
        unwanted[0].remove(unwanted[1])


def _write(source: OpaqueSource, indices: np.ndarray, folder: Path, budget: int) -> None:
    rows: list[np.ndarray] = []
    digest, done = hashlib.sha256(), 0

    def begin(worker: int) -> None:
        end_with_parent()
        if source.loader_options.worker_init:
            source.loader_options.worker_init(worker)

    with warnings.catch_warnings(action="ignore", category=UserWarning):
        # In workers, so that a hang or a crash is not the caller's. Their seeds are fixed, and so is the content.
        loader = DataLoader(
            source.dataset,
            _BATCH,
            sampler=indices.tolist(),
            num_workers=min(node_cores(), 16),
            collate_fn=lambda samples: [(pack_sample(sample), _as_image(sample)) for sample in samples],
            worker_init_fn=begin,
            generator=torch.Generator().manual_seed(0),
            multiprocessing_context="fork",
            timeout=min(_TIMEOUT, max(0.1, deadline.left())),
        )
        batches: Any = iter(loader)
    try:
        with (
            (folder / "samples.bin").open("wb") as file,
            progress("Reading samples", len(indices), quiet_below=_MANY) as advance,
        ):
            while batch := _next(batches):
                rows.append(np.array([(file.write(content), *image) for content, image in batch], np.int64))
                digest.update(b"".join(content for content, _ in batch))
                advance(done := done + len(batch))
                if (expected := file.tell() * len(source) // done) > budget:
                    raise UnsupportedError(
                        f"its samples need about {show_bytes(expected)}, and the disk budget (max_disk) is "
                        f"{show_bytes(budget)}"
                    )
    finally:
        batches._shutdown_workers()
    np.savez(folder / "index.npz", rows=np.concatenate(rows), digest=digest.hexdigest())


def _next(batches: Any) -> Any:
    try:
        return next(batches, None)
    except Exception as error:
        deadline.check()
        raise UnsupportedError(f"the Dataset cannot be copied: {one_line(error)}") from error


def _as_image(sample: Any) -> tuple[int, ...]:
    """The label, height, width, channels and whether it is PIL's, for a sample that is a labelled uint8 image."""
    if not (type(sample) in (tuple, list) and len(sample) == 2 and type(sample[1]) in (int, np.int64)):
        return _NO_IMAGE
    image, label = sample
    if isinstance(image, Image.Image) and image.mode in ("RGB", "L"):
        return label, image.height, image.width, len(image.mode), 1
    if type(image) is torch.Tensor and image.dtype == torch.uint8 and image.ndim == 3 and len(image) in (1, 3):
        return label, *image.shape[1:], len(image), 0
    return _NO_IMAGE
