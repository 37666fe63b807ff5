"""Detect the changes between epochs that a `DataLoader` would follow: to itself, a stock dataset, or its files."""

import copy
import time
from contextlib import suppress
from dataclasses import fields
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset
from xxhash import xxh3_64

from speedtune.errors import InputError
from speedtune.planning.job import Job, pipeline_of
from speedtune.sources.dataset.stock import READING
from speedtune.sources.options import LoaderOptions, options_of
from speedtune.system.launch import rank_and_world
from speedtune.system.torch_internals import edit_count

_READ_THROUGH = (
    *("indices", "samples", "data", "targets", "tensors", "ids", "root"),
    *("loader", "transform", "target_transform", "transforms"),
)
"""The stock datasets make their samples from these attributes."""
_PLAIN = (int, float, str, tuple, MethodType)
_FILES_AN_EPOCH = 10_000
_ALWAYS_SECONDS = 0.05
_SHARE_FOR_FILES = 0.02


class Changes:
    """A detector of changes to the user's loader and dataset. `dataset` is what our loader exposes as its own."""

    def __init__(self, job: Job, dataset: Any) -> None:
        self._job, self._dataset, source = job, dataset, job.source
        own = source.stock_dataset
        self._stock = own if own is not None and len(own) == len(source) else None  # A trial may use only a part of it.
        self._watched = source.filtered_from if self._stock is None else self._stock
        self._content, self._their_transform = _content(self._watched), _transform_of(self._stock)
        self._generator, self._passes = _state_of(job.options.generator), 0
        self._files_took, self._files_seen = source.opened_in, time.monotonic()

    def of_the_loader(self) -> LoaderOptions | None:
        """Return the options of the user's `DataLoader` if they differ from the job's, and otherwise None."""
        if (own := self._job.source.own_loader) is None:
            return None
        now, then = options_of(own), self._job.options
        pairs = ((getattr(now, each.name), getattr(then, each.name)) for each in fields(now))
        return None if all(one is other or (isinstance(one, _PLAIN) and one == other) for one, other in pairs) else now

    @property
    def count(self) -> int:
        """Return the number of samples that the dataset has for the next epoch."""
        return len(self._job.source if self._stock is None else self._stock)

    @property
    def transform(self) -> Any:
        """Return the job's transform, or the one that has been assigned to `loader.dataset` in its place."""
        is_ours = self._dataset is not self._job.source.own_dataset
        return self._dataset.transform if is_ours else self._job.transform

    @property
    def has_a_new_transform(self) -> bool:
        """Return whether the transform of the user's own dataset has been replaced."""
        return _transform_of(self._stock) is not self._their_transform

    def of_the_generator(self) -> bool:
        """Return whether the `DataLoader`'s generator has been reseeded since the last call."""
        generator, before = self._job.options.generator, self._generator
        self._generator = _state_of(generator)
        if self._generator == before or self._job.options.order is not None:
            return False
        return self._generator == _state_of(torch.Generator(generator.device).manual_seed(generator.initial_seed()))

    def of_the_dataset(self, *, has_begun: bool) -> bool:
        """Return whether the dataset has changed. Raise `InputError` for a change that cannot be followed."""
        job, options = self._job, self._job.options
        if self.count != len(job.source):
            return True
        if has_begun and options.persistent and options.num_workers:  # The user's persistent workers would miss it too.
            return False
        if _content(self._watched) != self._content:
            if self._stock is None:
                raise InputError("The Dataset has changed since classes or skip_bad chose from it. Build a new loader.")
            return True
        if self.transform is not job.transform:
            return True
        if job.source.image_schema and pipeline_of(job.source, job.transform) != job.pipeline:
            return True
        return self._stock is not None and self._of_the_files()

    def _of_the_files(self) -> bool:
        """Return whether the files have changed. Scanning many files is slow, so some epochs skip the scan."""
        began, self._passes = time.monotonic(), self._passes + 1
        is_due = self._files_took <= max(_ALWAYS_SECONDS, _SHARE_FOR_FILES * (began - self._files_seen))
        if rank_and_world()[1] > 1:  # All ranks must agree, so they count epochs and not seconds.
            is_due = not self._passes % -(-self.count // _FILES_AN_EPOCH)
        if not is_due:
            return False
        has_changed = self._job.source.has_changed()
        self._files_took, self._files_seen = time.monotonic() - began, time.monotonic()
        return has_changed


def _state_of(generator: torch.Generator | None) -> bytes | None:
    return None if generator is None else generator.get_state().numpy().tobytes()


def _transform_of(dataset: Any) -> Any:
    return _transform_of(dataset.dataset) if isinstance(dataset, Subset) else getattr(dataset, "transform", None)


def _content(dataset: Any) -> list[Any]:
    """Return a value that compares equal for as long as the dataset gives the same samples."""
    if dataset is None:
        return []
    own = [_frozen(vars(dataset).get(name)) for name in _READ_THROUGH]
    own += [getattr(dataset, name, None) for name in READING]
    return own + (_content(dataset.dataset) if isinstance(dataset, Subset) else [])


def _frozen(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        with suppress(TypeError, RuntimeError):  # The count of edits misses those made through NumPy or `.data`.
            plain = value.detach()
            return _frozen((plain.view(torch.int16) if plain.dtype is torch.bfloat16 else plain).numpy())
        return id(value), edit_count(value)
    if isinstance(value, np.ndarray):
        return value.tolist() if value.dtype.hasobject else (value.shape, value.dtype, _checksum(value))
    if not isinstance(value, list | tuple):
        return value
    if not value or type(value[0]) in (int, float, tuple):
        return copy.copy(value), value and type(value[0])
    return list(map(_frozen, value))


def _checksum(array: np.ndarray) -> int:
    if isinstance(array, np.memmap) and not array.flags.writeable:  # It may be far larger than memory.
        return array.ctypes.data
    checksum = xxh3_64()
    for part in np.array_split(np.atleast_1d(array), array.nbytes // (1 << 24) + 1):
        checksum.update(np.ascontiguousarray(part).view(np.uint8).data)
    return checksum.intdigest()
