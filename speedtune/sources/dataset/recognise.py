"""Recognise torch's and torchvision's own datasets, and take them apart into samples and transforms."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from speedtune.errors import InputError
from speedtune.samples.schema import LABELLED
from speedtune.sources.arrays import ArraySource
from speedtune.sources.base import ImageSource, Source
from speedtune.sources.dataset.opaque import OpaqueSource, StreamSource, TensorSource
from speedtune.sources.dataset.stock import LiveLabels, NotStock, opens_as_pillow, reads_as
from speedtune.sources.dataset.wrappers import unwrapped
from speedtune.sources.files import FileSource
from speedtune.sources.formats import format_of_dataset
from speedtune.sources.options import LoaderOptions, options_of
from speedtune.system.paths import user_path
from speedtune.system.targets import has_stock_methods


def unpack(data: Any, loader_options: LoaderOptions) -> Source:
    """Return the source for a `Dataset` or `DataLoader`. `loader_options` apply to a dataset without a loader."""
    data, wrapper = unwrapped(data)
    is_loader = isinstance(data, DataLoader)
    dataset, loader_options = (data.dataset, options_of(data)) if is_loader else (data, loader_options)
    source: Source
    if isinstance(dataset, IterableDataset):
        source = StreamSource(dataset)
    elif not hasattr(dataset, "__getitem__") or not (hasattr(dataset, "__len__") or loader_options.order is not None):
        raise InputError(f"data must be a name, a path, a Dataset or a DataLoader, not a {type(dataset).__name__}.")
    elif not hasattr(dataset, "__len__"):
        source = OpaqueSource(dataset, "it has no length")
    else:
        source = _indexed(dataset, loader_options)
    source.label, source.unpacked_from = type(dataset).__name__, dataset
    if isinstance(source, FileSource):
        source.label += f" of {source.location}"
    source.loader_options, source.own_loader = loader_options, data if is_loader else None
    source.wrapper = wrapper
    return source


def reopened(source: Source, loader_options: LoaderOptions) -> Source:
    """Return the source with these options, unpacked again from the user's current dataset if it still has one."""
    if source.own_dataset is None:
        return source.updated(loader_options=loader_options)
    kept = {name: getattr(source, name) for name in ("label", "key_options", "allows_reuse", "own_loader", "wrapper")}
    return unpack(source.own_dataset, loader_options).updated(**kept, opened_in=source.opened_in)


def parent_of(source: Source) -> tuple[Source, np.ndarray] | None:
    """For a `Subset` of a stock dataset, return the whole dataset's source and the subset's rows in it, else None."""
    if source.images is None or source.schema != LABELLED or not reads_as(source.own_dataset, Subset):
        return None
    inner, rows = _inside_subsets(source.own_dataset)
    parent = unpack(inner, LoaderOptions()).updated(loader_options=source.loader_options, label=source.label)
    return (parent, rows.astype(np.int64) % len(inner)) if parent.images and len(rows) == len(source) else None


def _inside_subsets(dataset: Any) -> tuple[Any, np.ndarray]:
    rows = np.arange(len(dataset))
    while reads_as(dataset, Subset):
        dataset, rows = dataset.dataset, np.asarray(dataset.indices)[rows]
    return dataset, rows


def _indexed(dataset: Any, loader_options: LoaderOptions) -> Source:
    name = type(dataset).__name__
    if len(dataset) == 0:
        raise InputError(f"The {name} has no samples.")
    inner, rows = _inside_subsets(dataset)
    source: Source
    found = format_of_dataset(inner)
    try:
        if not loader_options.batched:
            raise NotStock("its DataLoader has batch_size=None")
        if rows.dtype.kind not in "iu":
            raise NotStock("its indices are not whole numbers")
        if rows.max() >= len(inner) or rows.min() < -len(inner):
            raise InputError(f"The {name} has indices outside its dataset of {len(inner):,} samples.")
        rows = rows.astype(np.int64) % len(inner)
        if found:
            return found.unpack(inner, rows, loader_options)
        source = _tensors(dataset, inner, rows) if reads_as(inner, TensorDataset) else _images(inner, rows)
    except NotStock as reason:
        source = OpaqueSource(dataset, str(reason))
        source.stacks = loader_options.given or not found or found.stacks
    classes = numbers = None
    with suppress(Exception):  # The user's `__getattr__` may raise anything for a name that it lacks.
        classes = getattr(inner, "classes", None)
        numbers = getattr(inner, "class_to_idx", None)
    source.classes = tuple(map(str, classes)) if isinstance(classes, list | tuple) else ()
    if isinstance(numbers, dict) and all(type(label) is int for label in numbers.values()):
        source.class_to_idx = {str(name): label for name, label in numbers.items()}
    return source


def _images(dataset: Any, rows: np.ndarray) -> ImageSource:
    own_code = NotStock(f"{type(dataset).__name__} reads its samples with its own code")
    if "torchvision" not in sys.modules:  # Importing it takes seconds.
        raise own_code
    import torchvision
    from torchvision import datasets
    from torchvision.datasets import folder

    source: ImageSource
    if reads_as(dataset, datasets.DatasetFolder):
        is_stock = has_stock_methods(folder, "torchvision", ["default_loader", "pil_loader"])
        is_stock &= dataset.loader in (folder.default_loader, folder.pil_loader)
        if not is_stock or torchvision.get_image_backend() != "PIL":
            raise NotStock("it has its own loader")
        samples = [dataset.samples[row] for row in rows]
        labels = _labels([label for _, label in samples])
        paths = (os.path.abspath(path) for path, _ in samples)
        source = FileSource(user_path(dataset.root), zip(paths, labels.tolist(), strict=True), scale_16_bit=False)
        source.is_of_an_image_folder = True
    elif reads_as(dataset, datasets.CIFAR10):
        source = ArraySource(_pixels(dataset.data, 3), _labels(dataset.targets)[: len(dataset)]).take(rows)
    elif reads_as(dataset, datasets.MNIST) or (reads_as(dataset, datasets.QMNIST) and dataset.compat):
        targets = np.asarray(dataset.targets)
        targets = targets[:, 0] if isinstance(dataset, datasets.QMNIST) else targets
        source = ArraySource(_pixels(np.asarray(dataset.data)[..., None], 1), targets[: len(dataset)]).take(rows)
    else:
        raise own_code
    if not opens_as_pillow():
        raise NotStock("Pillow's functions have been replaced")
    source.live_labels = LiveLabels(dataset, rows, has_files=isinstance(source, FileSource))
    source.transform, source.target_transform = dataset.transform, dataset.target_transform
    return source


def _tensors(dataset: Any, inner: TensorDataset, rows: np.ndarray) -> Source:
    tensors = tuple(inner.tensors)
    if not all(type(part) is torch.Tensor and part.is_cpu and part.layout == torch.strided for part in tensors):
        raise NotStock("its tensors are not plain ones on the CPU")
    kinds = [(part.dtype, part.ndim) for part in tensors]
    if kinds == [(torch.uint8, 4), (torch.int64, 1)] and tensors[0].shape[1] in (1, 3):
        return ArraySource(tensors[0].numpy().transpose(0, 2, 3, 1), tensors[1].numpy(), "tensor").take(rows)
    return TensorSource(dataset, tensors, rows)


def _pixels(data: Any, channels: int) -> np.ndarray:
    if not (isinstance(data, np.ndarray) and data.dtype == np.uint8 and data.shape[3:] == (channels,)):
        raise NotStock("its `data` is no longer an array of uint8 images")
    return data


def _labels(labels: Sequence[Any]) -> np.ndarray:
    if isinstance(labels, torch.Tensor) and labels.dtype == torch.int64 and labels.ndim == 1:
        return labels.numpy()
    # Any other type of label would collate to another dtype than int64.
    if not {type(label) for label in labels} <= {int, np.int64}:
        raise NotStock("its labels are not plain whole numbers")
    return np.array(labels, np.int64)
