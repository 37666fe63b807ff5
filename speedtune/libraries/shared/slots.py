"""Shared memory that is used again, to hand large batches from workers to their parent.

torch maps new memory for each tensor, and the kernel takes longer to supply those pages than a copy of them takes.
"""

import ctypes
import math
import mmap
import os
import sys
import tempfile
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from speedtune.libraries.shared.batches import Images, PendingBatch
from speedtune.samples.codecs import is_plain_tensor
from speedtune.samples.tree import BUILT_IN, Tree, flatten, unflatten

_LEAST_BYTES = 64 << 10
_CLOSE_ON_EXEC = 1
WITH_THE_CALLER = 4
"""Slots for batches that have been delivered: a loop holds its last one while it asks for the next."""


class _Sent:
    """A tensor, by its place in a slot."""

    def __init__(self, start: int, tensor: torch.Tensor) -> None:
        self.start, self.end, self.shape, self.dtype = start, start + tensor.nbytes, tensor.shape, tensor.dtype


def _memory_file() -> int:
    """Through libc, since conda's Python has no `os.memfd_create`. macOS has none at all."""
    if sys.platform != "linux":
        with tempfile.TemporaryFile() as unnamed:
            return os.dup(unnamed.fileno())
    if (file := ctypes.CDLL(None, use_errno=True).memfd_create(b"speedtune-batch", _CLOSE_ON_EXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return file


class Slots:
    """A slot is lent for each batch. It is free again once nothing refers to the batch that came in it."""

    def __init__(self, count: int) -> None:
        self._files = [_memory_file() for _ in range(count)]
        for file in self._files:
            weakref.finalize(self, os.close, file)
        self._maps: dict[int, mmap.mmap] = {}
        self._is_lent = mmap.mmap(-1, count) if count else bytearray()

    def lend(self, borrower: int = 0, borrowers: int = 1) -> int | None:
        """Processes that take their own have a share each. None while the caller holds on to all of it."""
        slot = next((each for each in range(borrower, len(self._files), borrowers) if not self._is_lent[each]), None)
        if slot is not None:
            self._is_lent[slot] = True
        return slot

    def memory(self, slot: int, size: int) -> np.ndarray:
        if len(self._maps.get(slot, b"")) < size:
            if os.fstat(self._files[slot]).st_size < size:
                os.ftruncate(self._files[slot], 2 * size)
            self._maps[slot] = mmap.mmap(self._files[slot], 0)
        return np.frombuffer(self._maps[slot], np.uint8)

    def received(self, slot: int, parts: list[Any]) -> list[Any]:
        if not (ends := [part.end for part in parts if type(part) is _Sent]):
            self._is_lent[slot] = False
            return parts
        memory = self.memory(slot, max(ends))  # every view of it refers to this object
        weakref.finalize(memory, _free, self._is_lent, slot, os.getpid())
        return [
            _tensor(memory[part.start : part.end], part.shape, part.dtype) if type(part) is _Sent else part
            for part in parts
        ]


def _free(is_lent: Any, slot: int, owner: int) -> None:
    if os.getpid() == owner:  # a forked worker may collect its copy of a batch that the caller still holds
        is_lent[slot] = False


def _tensor(memory: np.ndarray, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.frombuffer(memory, dtype=dtype).view(shape)


class Sender:
    """A worker's side, for one batch."""

    def __init__(self, slots: Slots, slot: int) -> None:
        self._slots, self._slot, self._used = slots, slot, 0
        self._made: dict[int, tuple[torch.Tensor, _Sent]] = {}

    def stack(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor | None:
        if not all(map(is_plain_tensor, tensors)) or len({(each.shape, each.dtype) for each in tensors}) > 1:
            return None
        return torch.stack(list(tensors), out=self.empty((len(tensors), *tensors[0].shape), tensors[0].dtype))

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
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
                not (is_plain_tensor(tensor) and tensor.is_contiguous() and tensor.nbytes >= _LEAST_BYTES)
                or tensor.is_shared()
            ):
                return tensor
            self._made[id(tensor)] = tensor, self._made[id(self.empty(tensor.shape, tensor.dtype).copy_(tensor))][1]
        return self._made[id(tensor)][1]


_sender: Sender | None = None
"""In a worker, while it makes a batch."""


def stack(tensors: Sequence[torch.Tensor]) -> torch.Tensor | None:
    """Straight into the batch's slot. None if there is none, or for tensors that torch is to stack."""
    return _sender.stack(tensors) if _sender else None


class _Delivery(NamedTuple):
    slot: int
    envelope: Any
    """The `Images` or `PendingBatch` that it came in, emptied."""
    tree: Tree | None
    parts: list[Any]


def made_in_a_slot(make: Callable[[], Any], slots: Slots, slot: int | None) -> Any:
    """A worker's batch, in the form that `received` takes."""
    global _sender
    if slot is None:
        return make()
    _sender = sender = Sender(slots, slot)
    try:
        made: Any = make()
    finally:
        _sender = None
    made = made if isinstance(made, Images | PendingBatch) else PendingBatch(made)
    # What lies in a container of the user's own goes the usual way.
    tree = flatten(made[0], parts := list[Any](), lambda part: type(part) not in BUILT_IN.values())
    return _Delivery(slot, type(made)(None, *made[1:]), tree, list(map(sender.sent, parts)))


def received(given: Any, slots: Slots) -> Any:
    if type(given) is not _Delivery:
        return given
    batch = unflatten(given.tree, iter(slots.received(given.slot, given.parts)))
    return type(given.envelope)(batch, *given.envelope[1:])
