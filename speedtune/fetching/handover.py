"""Send a worker's tensors to the training process through the arena.

This avoids the shared-memory file and connection that torch makes for each tensor. Tensors arrive with the same values,
strides and aliasing. One that the worker's code still references is left to torch, so that it stays shared.
"""

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from speedtune.fastpath.stacking import Levels, is_dense
from speedtune.fastpath.values import ATOMS
from speedtune.fetching.arena import Arena, Slot
from speedtune.system import torch_internals

_SLOT = "_speedtune_slot"
_DEEPEST, _LONGEST = 8, 4096
_TENSORS = {("torchvision", name) for name in ("BoundingBoxes", "Image", "KeyPoints", "Mask", "Video")}
_MAPPINGS = {("transformers", name) for name in ("BatchEncoding", "BatchFeature")}


@dataclass
class Call:
    """A placeholder that unpickles as `function(*arguments)`."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


class Sender:
    """The worker's end of the transfer. In the training process, `receive` finds the arena by the number `link`."""

    def __init__(self, arena: Arena, worker: int, receive: Callable[..., Any], link: int) -> None:
        self._arena, self._worker, self._receive, self._link = arena, worker, receive, link

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Return a contiguous tensor that needs no copy to be sent."""
        size = math.prod(shape) * dtype.itemsize
        if not size or (slot := self._arena.take(self._worker, size)) is None:
            storage = torch_internals.new_shared_storage(size)
        else:
            storage = storage_of(slot)
        return torch.empty(0, dtype=dtype).set_(storage, 0, shape)  # type: ignore[call-overload]

    def pack(self, box: list[Any]) -> Any:
        """Pop the batch from `box`, so that the caller has no reference to it, and return what to pickle instead."""
        storages: dict[int, tuple[Any, Call]] = {}
        packed = _replaced(box.pop(), storages, {}, 0)
        for storage, call in storages.values():
            call.function, call.arguments = self._route(storage)
        return packed

    def _route(self, storage: Any) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        slot, is_held = vars(storage).get(_SLOT), torch_internals.storage_users(storage) > 1
        if not (is_held or storage.is_shared()) and (slot := self._arena.take(self._worker, storage.nbytes())):
            slot.array[:] = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
        if is_held or slot is None or slot.arena is not self._arena:
            return torch.Tensor.untyped_storage, (torch.empty(0, dtype=torch.uint8).set_(storage),)
        self._arena.send(slot)
        return self._receive, (self._link, self._worker, slot.number, storage.nbytes())


def _replaced(value: Any, storages: dict[int, tuple[Any, Call]], seen: dict[int, Any], depth: int) -> Any:
    """Return `value` with a `Call` in place of each plain tensor. Containers of the user's types are not entered."""
    kind = type(value)
    if id(value) in seen:
        return seen[id(value)]
    if kind is torch.Tensor and is_dense(value) and value.numel() and not vars(value):
        storage = value.untyped_storage()
        call = storages.setdefault(torch_internals.storage_identity(storage), (storage, Call(bytes, ())))[1]
        result: Any = Call(_view, (call, value.dtype, value.storage_offset(), tuple(value.shape), value.stride()))
    elif (library := (kind.__module__.partition(".")[0], kind.__name__)) in _TENSORS and is_dense(value):
        plain = _replaced(value.as_subclass(torch.Tensor), storages, {}, depth)
        result = Call(_as_subclass, (plain, kind, vars(value)))
    elif library in _MAPPINGS and type(value.data) is dict:
        vars(result := object.__new__(kind)).update(vars(value), data=_replaced(value.data, storages, seen, depth + 1))
    elif kind is Levels:
        result = Levels(_replaced(value.levels, storages, seen, depth), value.table, value.erasures)
    elif kind not in (list, tuple, dict) or depth > _DEEPEST or len(value) > _LONGEST:
        return value
    else:
        parts = value.values() if kind is dict else value
        if ATOMS.issuperset(map(type, parts)):
            return value
        new = [_replaced(part, storages, seen, depth + 1) for part in parts]
        is_changed = any(one is not other for one, other in zip(new, parts, strict=True))
        result = value if not is_changed else dict(zip(value, new, strict=True)) if kind is dict else kind(new)
    seen[id(value)] = result
    return result


def storage_of(slot: Slot) -> Any:
    """Return a storage on the slot that acts like torch's shared ones: other processes see it, and it never moves."""
    storage: Any = torch.frombuffer(slot.array, dtype=torch.uint8).untyped_storage()
    vars(storage).update({_SLOT: slot, "is_shared": _yes, "share_memory_": weakref.ref(storage)})
    return storage


def _reduce_storage(storage: Any) -> tuple[Any, ...]:
    """Pickle a storage for another process. torch would move an arena storage, losing any edits made meanwhile."""
    if (slot := vars(storage).get(_SLOT)) is None:
        return _reduce_any_other(storage)
    slot.arena.close()
    return _rebuild_storage, (slot.arena, slot.worker, slot.number, len(slot.array))


def _rebuild_storage(arena: Arena, worker: int, number: int, size: int) -> Any:
    return storage_of(arena.slot(worker, number, size))


_reduce_any_other = torch_internals.storage_reducer()
ForkingPickler.register(torch.UntypedStorage, _reduce_storage)


def _as_subclass(tensor: torch.Tensor, kind: type, attributes: dict[str, Any]) -> Any:
    vars(tensor).update(attributes)
    tensor.__class__ = kind
    return tensor


def _yes() -> bool:
    return True


def _view(storage: Any, dtype: torch.dtype, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, offset, shape, strides)
