"""Tell whether a `Dataset` still reads as the stock class that it comes from, and read its labels as they are now."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from speedtune.system.targets import has_stock_methods

READING = ("__getitem__", "__getitems__", "__len__")


class NotStock(Exception):
    """An error that says why a dataset cannot be unpacked."""


def reads_as(dataset: Any, base: type, *more: str) -> bool:
    """Return whether neither a subclass nor a patch has replaced how `base` reads. `more` names further methods."""
    if not isinstance(dataset, base) or not getattr(dataset, "__dict__", {}).keys().isdisjoint((*READING, *more)):
        return False
    is_inherited = all(getattr(type(dataset), name, None) is getattr(base, name, None) for name in (*READING, *more))
    return is_inherited and has_stock_methods(base, "torchvision", (*READING, *more))


def parts_of(dataset: Any) -> list[Any]:
    """Return the datasets inside torch's `Subset`, `ConcatDataset` and `StackDataset`, each once and in order."""
    from torch.utils.data import ConcatDataset, StackDataset, Subset

    if reads_as(dataset, Subset):
        return parts_of(dataset.dataset)
    if not (reads_as(dataset, ConcatDataset) or reads_as(dataset, StackDataset)):
        return [dataset]
    inner = dataset.datasets.values() if isinstance(dataset.datasets, dict) else dataset.datasets
    return list({id(part): part for each in inner for part in parts_of(each)}.values())


def opens_as_pillow() -> bool:
    return has_stock_methods(Image, "PIL", ["open", "fromarray"]) and has_stock_methods(Image.Image, "PIL", ["convert"])


class LiveLabels:
    """A callable that reads a stock dataset's labels for each batch, as the dataset's own `__getitem__` would."""

    def __init__(self, dataset: Any, rows: np.ndarray, *, has_files: bool) -> None:
        self._dataset, self._rows = dataset, rows
        self._samples = list(dataset.samples) if has_files else None

    def __call__(self, indices: np.ndarray, stored: np.ndarray) -> np.ndarray:
        """Return the labels of these samples. One whose image has changed keeps its label until the next epoch."""
        rows, labels = self._rows[indices], stored.tolist()
        try:
            if self._samples is None:
                return self._targets(self._dataset.targets, rows, stored)
            now, then = self._dataset.samples, self._samples
            for place, row in enumerate(rows.tolist()):
                if now[row][0] == then[row][0]:
                    labels[place] = now[row][1]
        except IndexError:
            return stored
        return _whole_numbers(labels, stored)

    @staticmethod
    def _targets(targets: Any, rows: np.ndarray, stored: np.ndarray) -> np.ndarray:
        is_listed = isinstance(targets, Sequence)
        return _whole_numbers(list(map(targets.__getitem__, rows.tolist())) if is_listed else targets[rows], stored)


def _whole_numbers(labels: Any, otherwise: np.ndarray) -> np.ndarray:
    array = np.asarray(labels)
    return array if array.dtype == np.int64 and array.shape == otherwise.shape else otherwise
