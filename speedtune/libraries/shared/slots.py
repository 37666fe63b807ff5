"""Shared memory that is used again, to hand large batches from workers to their parent.

torch maps new memory for each tensor, and the kernel takes longer to supply those pages than a copy of them takes.
"""

import math
import mmap
import os
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from speedtune.config import Config
from speedtune.libraries.job import Job
from speedtune.libraries.protocol import Reader, Task
from speedtune.libraries.shared.batches import PendingBatch
from speedtune.libraries.shared.workers import data_loader, start, stop
from speedtune.samples.tree import BUILT_IN, Tree, flatten, unflatten

_LEAST_BYTES = 64 << 10
_WITH_THE_CALLER = 4
"""Slots for batches that have been delivered: a loop holds its last one while it asks for the next."""


class _Sent:
    """A tensor, by its place in a slot."""

    def __init__(self, start: int, tensor: torch.Tensor) -> None:
        self.start, self.end, self.shape, self.dtype = start, start + tensor.nbytes, tensor.shape, tensor.dtype


class _Slots:
    """The parent lends a slot with each task. It is free again once nothing refers to the batch that came in it."""

    def __init__(self, count: int) -> None:
        self._files = [os.memfd_create("speedtune-batch") for _ in range(count)]
        for file in self._files:
            weakref.finalize(self, os.close, file)
        self._maps: dict[int, mmap.mmap] = {}
        self._free = list(range(count))

    def lend(self) -> int | None:
        """None while the caller holds on to all of them."""
        return self._free.pop() if self._free else None

    def memory(self, slot: int, size: int) -> np.ndarray:
        if len(self._maps.get(slot, b"")) < size:
            if os.fstat(self._files[slot]).st_size < size:
                os.ftruncate(self._files[slot], 2 * size)
            self._maps[slot] = mmap.mmap(self._files[slot], 0)
        return np.frombuffer(self._maps[slot], np.uint8)

    def received(self, slot: int, parts: list[Any]) -> list[Any]:
        if not (ends := [part.end for part in parts if type(part) is _Sent]):
            self._free.append(slot)
            return parts
        memory = self.memory(slot, max(ends))  # every view of it refers to this object
        weakref.finalize(memory, self._free.append, slot)
        return [
            _tensor(memory[part.start : part.end], part.shape, part.dtype) if type(part) is _Sent else part
            for part in parts
        ]


def _tensor(memory: np.ndarray, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.frombuffer(memory, dtype=dtype).view(shape)


class Sender:
    """A worker's side, for one batch."""

    def __init__(self, slots: _Slots, slot: int) -> None:
        self._slots, self._slot, self._used = slots, slot, 0
        self._made: dict[int, tuple[torch.Tensor, _Sent]] = {}

    def stack(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor | None:
        """Straight into the slot. None for tensors that torch is to stack."""
        if not all(map(_is_plain, tensors)) or len({(each.shape, each.dtype) for each in tensors}) > 1:
            return None
        return torch.stack(list(tensors), out=self._empty((len(tensors), *tensors[0].shape), tensors[0].dtype))

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if (size := math.prod(shape) * dtype.itemsize) < _LEAST_BYTES:
            return torch.empty(shape, dtype=dtype)
        start = self._used + -self._used % mmap.PAGESIZE
        self._used = start + size
        tensor = _tensor(self._slots.memory(self._slot, self._used)[start : self._used], shape, dtype)
        self._made[id(tensor)] = tensor, _Sent(start, tensor)
        return tensor

    def sent(self, tensor: Any) -> Any:
        """What stands for this part of a batch."""
        if id(tensor) not in self._made:
            if (
                not (_is_plain(tensor) and tensor.is_contiguous() and tensor.nbytes >= _LEAST_BYTES)
                or tensor.is_shared()
            ):
                return tensor
            self._made[id(tensor)] = tensor, self._made[id(self._empty(tensor.shape, tensor.dtype).copy_(tensor))][1]
        return self._made[id(tensor)][1]


def _is_plain(tensor: Any) -> bool:
    is_dense = type(tensor) is torch.Tensor and tensor.layout == torch.strided and tensor.is_cpu
    return is_dense and not (tensor.requires_grad or tensor.is_nested or tensor.is_quantized)


class SlotReader(Reader):
    """Hands tasks to a `DataLoader`'s workers, each with a slot if one is free."""

    def __init__(self, fetch: Callable[[Task, Sender | None], Any], job: Job, config: Config) -> None:
        is_pinned = config.options.get("pin_memory") or job.pins_for_the_user  # by a thread that must see the tensors
        slots = _Slots(0 if is_pinned else config.num_workers * config.prefetch + _WITH_THE_CALLER)
        self._slots, self._tasks = slots, _Lending(slots)
        self._loader = data_loader(_Batches(fetch, slots), job, config, sampler=self._tasks)
        self._iterator: Iterator[Any] | None = None

    def epoch(self, tasks: Sequence[Task]) -> Generator[Any, None, None]:
        self._tasks.tasks = tasks
        self._iterator = start(self._loader)
        for each in self._iterator:
            if type(each) is _Delivery:
                batch = unflatten(each.tree, iter(self._slots.received(each.slot, each.parts)))
                each = PendingBatch(batch, each.conversions)
            yield each

    def close(self) -> None:
        stop(self._iterator)
        self._iterator = self._loader = None


class _Lending:
    def __init__(self, slots: _Slots) -> None:
        self._slots = slots
        self.tasks: Sequence[Task] = ()

    def __iter__(self) -> Iterator[tuple[Task, int | None]]:
        return ((task, self._slots.lend()) for task in self.tasks)


class _Delivery(NamedTuple):
    slot: int
    tree: Tree | None
    parts: list[Any]
    conversions: Any


class _Batches:
    def __init__(self, fetch: Callable[[Task, Sender | None], Any], slots: _Slots) -> None:
        self._fetch, self._slots = fetch, slots

    def __getitem__(self, lent: tuple[Task, int | None]) -> Any:
        task, slot = lent
        if slot is None:
            return self._fetch(task, None)
        batch = self._fetch(task, sender := Sender(self._slots, slot))
        batch, conversions = batch if isinstance(batch, PendingBatch) else PendingBatch(batch)
        # What lies in a container of the user's own goes the usual way.
        tree = flatten(batch, parts := list[Any](), lambda part: type(part) not in BUILT_IN.values())
        return _Delivery(slot, tree, list(map(sender.sent, parts)), conversions)
