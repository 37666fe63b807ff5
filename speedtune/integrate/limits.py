"""What may be changed of a loader, with its batches staying what they were."""

from typing import TYPE_CHECKING, Any

from torch.utils.data import IterableDataset, IterDataPipe, MapDataPipe

from speedtune.integrate.passes import Pass, starts_by_fork

if TYPE_CHECKING:
    from speedtune.integrate.examination import Report

_REPLAYED = ("webdataset.shardlists", "datasets.iterable_dataset")
"""Streams that start from the beginning whenever they are iterated."""


def why_not_tuned(loader: Any) -> str | None:
    if isinstance(loader.dataset, IterDataPipe | MapDataPipe):
        return "it reads a DataPipe"
    if loader.num_workers and not loader.in_order:
        return "with in_order=False, its order depends on its own workers"
    if loader.multiprocessing_context is not None and not starts_by_fork(loader):
        return "it asks for workers that are not forked"
    return None


def why_not_in_place(loader: Any) -> str | None:
    if loader.num_workers and loader.persistent_workers:
        return "its persistent workers have to stay as they are"
    if loader.num_workers and not starts_by_fork(loader):
        return "its workers are not forked"
    if isinstance(loader.dataset, IterableDataset):
        stages = getattr(loader.dataset, "pipeline", None)
        origin = stages[0] if stages and isinstance(stages, list) else loader.dataset
        return None if type(origin).__module__ in _REPLAYED else "examining an IterableDataset could use its samples up"
    return None


def most_workers(current: Pass, report: "Report") -> int | None:
    """None where it has to keep its own number. A worker with no index drawn for it would be of no use."""
    own = current.arguments.num_workers
    if current.is_in_place or report.needs_its_workers or not (own or report.is_stateless):
        return None
    return current.settled_length or current.own_depth or None
