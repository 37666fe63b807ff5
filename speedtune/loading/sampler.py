"""Plan an epoch from the user's own sampler or batch sampler."""

import hashlib
import warnings
from collections.abc import Iterator
from dataclasses import replace
from itertools import count, islice
from typing import Any

import numpy as np
import torch

from speedtune.batches.plan import Task
from speedtune.loading.schedule import Schedule
from speedtune.sources.base import Source
from speedtune.sources.options import LoaderOptions
from speedtune.system.seeding import seeded

_SEGMENT = 1 << 18
"""A sampler may be endless, so one with no length, or a huge one, is read about this many samples at a time."""
_WHOLE = 1 << 24


class SamplerSchedule:
    """A schedule whose order comes from the user's sampler, split among ranks unless the sampler does that itself."""

    def __init__(self, loader_options: LoaderOptions, schedule: Schedule) -> None:
        self._order, self._in_batches = loader_options.order, loader_options.batch_sampler is not None
        self._is_whole = can_seek(loader_options, schedule.batch_size)
        self._schedule = replace(schedule, rank=0, ranks=1) if _splits_itself(self._order) else schedule
        if self._schedule.ranks > 1:
            warnings.warn(
                f"Splitting what your {type(self._order).__name__} gives among the ranks. "
                "If it is this rank's share already, pass shard=False.",
                stacklevel=1,
            )

    def _share(self, items: int) -> Schedule:
        """Return the schedule that splits `items` among ranks. A batch sampler's batches each count as one item."""
        return replace(self._schedule, count=items, sample=None, **({"batch_size": 1} if self._in_batches else {}))  # type: ignore[arg-type]

    @property
    def batches(self) -> int:
        """Return this rank's batch count, or raise `TypeError` for a sampler with no length, as `DataLoader` does."""
        return self._share(len(self._order)).batches

    def segments(self, epoch: int) -> Iterator[tuple[list[Task], bool]]:
        """Yield the epoch's tasks in segments, each with whether it is the last."""
        schedule = self._schedule
        size = (
            max(1, _SEGMENT // schedule.batch_size) * schedule.ranks * (1 if self._in_batches else schedule.batch_size)
        )
        # Ranks that share a sampler's output must draw alike from the global generators, as must a resumed run.
        common = np.random.default_rng([schedule.seed, epoch, 0])
        for number in count():
            with seeded(int(common.integers(2**62))):
                if not number:
                    stream = iter(self._order)
                whole = len(self._order) if self._is_whole and not number else None
                items = list(islice(stream, size if whole is None else whole + 1))
                if whole is not None and len(items) > whole:  # Some samplers have a length, and yet are endless.
                    items, whole = items + list(islice(stream, -len(items) % size)), None
            rows = replace(self._share(len(items)), shuffle=False).tasks(0)
            if self._in_batches:
                batches = [as_indices(list(items[row.indices[0]])) for row in rows]
            else:
                indices = as_indices(items)
                batches = [indices[row.indices] for row in rows]
            if schedule.sample is not None:
                batches = [batch % schedule.sample for batch in batches]
            last = whole is not None or not items or len(items) % size != 0
            yield schedule.seeded(batches, epoch, number * size), last
            if last:
                return


def first_tasks(source: Source, batch_size: int) -> list[Task]:
    """Return the first tasks of an epoch. This advances the user's sampler, so never call it in their process."""
    options, schedule = source.loader_options, Schedule(len(source), batch_size, shuffle=True, drop_last=False, seed=0)
    return schedule.tasks(0) if options.order is None else next(SamplerSchedule(options, schedule).segments(0))[0]


def can_seek(loader_options: LoaderOptions, batch_size: int) -> bool:
    """Return whether an epoch is planned whole, so that it can start at any batch without loading earlier ones."""
    try:
        order, in_batches = loader_options.order, loader_options.batch_sampler is not None
        return order is None or len(order) * (batch_size if in_batches else 1) <= _WHOLE
    except (TypeError, NotImplementedError):
        return False


def as_indices(items: list[Any]) -> np.ndarray:
    """Return an int64 array, or an object array for other keys, such as text or an index with a resolution."""
    plain = all(isinstance(item, int | np.integer) or (torch.is_tensor(item) and not item.ndim) for item in items)
    return np.fromiter(items, np.int64 if plain else object, len(items))


def _nested(order: Any) -> Iterator[Any]:
    for _ in range(4):
        if order is not None:
            yield order
            order = getattr(order, "sampler", getattr(order, "batch_sampler", None))


def samples_in_an_epoch(source: Source) -> int | None:
    """Return the number of samples in an epoch over all ranks, or None if that is unknown."""
    loader_options, count = source.loader_options, len(source) or None
    if loader_options.order is None or _splits_itself(loader_options.order):
        return count
    try:
        length = len(loader_options.order)
    except (TypeError, NotImplementedError):
        return None
    if loader_options.batch_sampler is None:
        return length
    return length * loader_options.batch_size if loader_options.batch_size and loader_options.batch_size > 1 else count


def _splits_itself(order: Any) -> bool:
    names = ("num_replicas", "world_size", "rank", "num_processes")
    return any(hasattr(each, name) for each in _nested(order) for name in names)


def take_rank(order: Any, rank: int) -> None:
    """Set a distributed sampler's rank, since each of a trial's ranks starts with a copy of rank 0's sampler."""
    for each in _nested(order):
        if hasattr(each, "num_replicas") and hasattr(each, "rank"):
            each.rank = rank % each.num_replicas


def set_sampler_epoch(order: Any, epoch: int) -> None:
    for each in _nested(order):
        if callable(getattr(each, "set_epoch", None)):
            each.set_epoch(epoch)
            return


def sampler_state(order: Any) -> list[dict[str, Any]]:
    """Return the visible state that decides a sampler's next order: each nested sampler's epoch and generator."""
    return [
        {
            "epoch": epoch if type(epoch := getattr(each, "epoch", None)) is int else None,
            "generator": _generator(each).get_state().numpy().tobytes().hex() if _generator(each) else None,
        }
        for each in _nested(order)
    ]


def restore_sampler(order: Any, states: list[dict[str, Any]]) -> None:
    for each, state in zip(_nested(order), states, strict=False):
        if state["epoch"] is not None:
            set_sampler_epoch(each, state["epoch"])
        if state["generator"] and _generator(each):
            _generator(each).set_state(torch.frombuffer(bytearray.fromhex(state["generator"]), dtype=torch.uint8))


def _generator(sampler: Any) -> Any:
    generator = getattr(sampler, "generator", None)
    return generator if isinstance(generator, torch.Generator) else None


def order_digest(tasks: list[Task]) -> str:
    """Hash the start of an epoch's order for a loader's state. Keys may be of any type, so their `repr` is hashed."""
    return hashlib.sha256(str([task.indices[:16].tolist() for task in tasks[:16]]).encode()).hexdigest()[:16]
