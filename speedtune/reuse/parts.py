"""The datasets inside torch's `Subset`, `ConcatDataset` and `StackDataset`."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import ConcatDataset, StackDataset, Subset

from speedtune.samples.tree import name_of_class
from speedtune.sources.dataset.stock import reads_as

ReadPart = Callable[[Any, list[Any], bool], Any]
"""Is given a dataset, indices, and whether a `DataLoader` would ask for those at once."""


def kind_of(part: Any) -> str:
    """Parts of one kind are cut alike."""
    return name_of_class(type(part))


def parts_of(dataset: Any) -> list[Any]:
    """Each once, in order."""
    return list({id(part): part for part in _parts(dataset)}.values())


def _parts(dataset: Any) -> Iterator[Any]:
    if reads_as(dataset, Subset):
        yield from _parts(dataset.dataset)
    elif reads_as(dataset, ConcatDataset) or reads_as(dataset, StackDataset):
        for each in dataset.datasets.values() if isinstance(dataset.datasets, dict) else dataset.datasets:
            yield from _parts(each)
    else:
        yield dataset


def read_plainly(dataset: Any, indices: list[Any], at_once: bool) -> Any:
    return dataset.__getitems__(indices) if at_once else [dataset[index] for index in indices]


def read_through(dataset: Any, indices: list[Any], batched: bool, read: ReadPart) -> Any:
    """The samples, from the same calls of the parts, in the same order, as a `DataLoader` would bring about."""
    at_once = batched and callable(getattr(dataset, "__getitems__", None))
    is_glue = any(reads_as(dataset, glue) for glue in (Subset, ConcatDataset, StackDataset))
    if not (is_glue and all(isinstance(index, int | np.integer) and index >= 0 for index in indices)):
        return read(dataset, indices, at_once)
    if reads_as(dataset, Subset):
        return read_through(dataset.dataset, [dataset.indices[index] for index in indices], at_once, read)
    if reads_as(dataset, ConcatDataset):
        ends = dataset.cumulative_sizes
        places = [(number := bisect_right(ends, index), index - (number and ends[number - 1])) for index in indices]
        return [read_through(dataset.datasets[number], [index], False, read)[0] for number, index in places]
    named = dataset.datasets if isinstance(dataset.datasets, dict) else dict(enumerate(dataset.datasets))
    rows = zip(*(read_through(each, indices, at_once, read) for each in named.values()), strict=True)
    return [dict(zip(named, row, strict=True)) if named is dataset.datasets else row for row in rows]


class _Place(NamedTuple):
    part: Any
    at: Any


def places_of(dataset: Any, indices: list[Any]) -> list[_Place]:
    """Each sample's part, and its index there. Empty unless each comes from one part."""
    places = read_through(dataset, indices, False, lambda part, some, _: [_Place(part, index) for index in some])
    return places if all(type(place) is _Place for place in places) else []
