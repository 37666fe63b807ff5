"""Send a worker's tensors through the arena.

torch makes a file of shared memory for each tensor, and a connection to pass it. The tensors that arrive here have the
same values, strides and aliasing. One that the worker's own code still holds goes torch's way, and so stays shared.
"""

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from speedtune.fastpath.stacking import Levels, is_dense
from speedtune.run.arena import Arena

_DEEPEST, _LONGEST = 8, 4096


@dataclass
class _Call:
    """It is unpickled as the result of a call."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


class Sender:
    """A worker's end of the hand-over. `receive` finds the training process's arena by `link`."""

    def __init__(self, arena: Arena, worker: int, receive: Callable[..., Any], link: int) -> None:
        self._arena, self._worker, self._receive, self._link = arena, worker, receive, link

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Return a contiguous tensor that needs no copy to be sent."""
        size = math.prod(shape) * dtype.itemsize
        if not size or (array := self._arena.take(self._worker, size)) is None:
            storage = torch.UntypedStorage._new_shared(size)
        else:
            storage = storage_of(array)
        return torch.empty(0, dtype=dtype).set_(storage, 0, shape)  # type: ignore[call-overload]

    def pack(self, box: list[Any]) -> Any:
        """Take the batch out of `box`, and return what is pickled in its place."""
        storages: dict[int, tuple[Any, _Call]] = {}
        packed = _replaced(box.pop(), storages, {}, 0)
        for storage, call in storages.values():
            call.function, call.arguments = self._route(storage)
        return packed

    def _route(self, storage: Any) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        size, slot, is_held = storage.nbytes(), None, torch._C._storage_Use_Count(storage._cdata) > 1
        if not is_held and hasattr(storage, "speedtune_memory"):
            slot = self._arena.send(self._worker, storage.data_ptr())
        elif not is_held and not storage.is_shared() and (array := self._arena.take(self._worker, size)) is not None:
            array[:] = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
            slot = self._arena.send(self._worker, array.ctypes.data)
        if slot is None:
            if hasattr(storage, "speedtune_memory"):  # torch would have had no copy to make while the worker goes on.
                torch.UntypedStorage.share_memory_(storage)
            return torch.Tensor.untyped_storage, (torch.empty(0, dtype=torch.uint8).set_(storage),)
        return self._receive, (self._link, self._worker, slot, size)


def _replaced(value: Any, storages: dict[int, tuple[Any, _Call]], seen: dict[int, Any], depth: int) -> Any:
    """Return `value` with a call in place of each plain tensor. Containers of the user's own types are left whole."""
    kind = type(value)
    if id(value) in seen:
        return seen[id(value)]
    if kind is torch.Tensor and is_dense(value) and value.numel() and not vars(value):
        storage = value.untyped_storage()
        call = storages.setdefault(storage._cdata, (storage, _Call(bytes, ())))[1]
        result: Any = _Call(_view, (call, value.dtype, value.storage_offset(), tuple(value.shape), value.stride()))
    elif kind is Levels:
        result = Levels(_replaced(value.levels, storages, seen, depth), value.table, value.erasures, value.pins)
    elif kind not in (list, tuple, dict) or depth > _DEEPEST or len(value) > _LONGEST:
        return value
    else:
        parts = value.values() if kind is dict else value
        if {torch.Tensor, Levels, list, tuple, dict}.isdisjoint(map(type, parts)):
            return value
        new = [_replaced(part, storages, seen, depth + 1) for part in parts]
        is_changed = any(one is not other for one, other in zip(new, parts, strict=True))
        result = value if not is_changed else dict(zip(value, new, strict=True)) if kind is dict else kind(new)
    seen[id(value)] = result
    return result


def storage_of(array: np.ndarray) -> Any:
    """Return a storage in the arena. As torch's own batches are, it is shared with any process that is forked."""
    storage: Any = torch.frombuffer(array, dtype=torch.uint8).untyped_storage()
    # Sending a tensor to another process moves it, and views from `numpy()` must not be left pointing at freed memory.
    storage.speedtune_memory = array
    storage.is_shared, storage.share_memory_ = _yes, weakref.ref(storage)
    return storage


def _yes() -> bool:
    return True


def _view(storage: Any, dtype: torch.dtype, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, offset, shape, strides)
