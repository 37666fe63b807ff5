"""Pin a batch of any type, or move it to a device. A type that has its own method for that is left to use it."""

import copy
import inspect
from collections import deque
from collections.abc import Callable
from types import MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
import torch

from speedtune.samples.tree import children, rebuilt


def _mapped(value: Any, change: Callable[[Any], Any], method: str | None, above: tuple[int, ...] = ()) -> Any:
    if isinstance(value, torch.Tensor) or (method and callable(getattr(type(value), method, None))):
        return change(value)
    if isinstance(value, deque):
        return deque(_mapped(list(value), change, method, (*above, id(value))), value.maxlen)
    is_container = (parts := children(value)) is not None
    if parts is None:
        parts = {} if callable(value) or isinstance(value, ModuleType) or id(value) in above else _attributes(value)
    changed = {key: _mapped(part, change, method, (*above, id(value))) for key, part in parts.items()}
    if all(changed[key] is part for key, part in parts.items()):
        return value
    if is_container:
        return rebuilt(value, changed)
    twin = copy.copy(value)
    for name, part in changed.items():
        object.__setattr__(twin, str(name), part)
    return twin


def _attributes(value: Any) -> dict[Any, Any]:
    slots = (
        name
        for kind in type(value).__mro__
        if "__slots__" in vars(kind)
        for name, each in vars(kind).items()
        if type(each) is MemberDescriptorType
    )
    return {name: getattr(value, name) for name in slots if hasattr(value, name)} | getattr(value, "__dict__", {})


def _of_its_class(changed: Any, original: Any) -> Any:
    """Restore the original's tensor subclass, which torchvision 0.21 drops when it pins an image or boxes."""
    if not isinstance(original, torch.Tensor) or type(changed) is type(original):
        return changed
    vars(changed := changed.as_subclass(type(original))).update(vars(original))
    return changed


def pinned(batch: Any) -> Any:
    def pin(part: Any) -> Any:
        if isinstance(part, torch.Tensor) and not (part.is_cpu and part.layout == torch.strided):
            return part
        return _of_its_class(part.pin_memory(), part)

    return _mapped(batch, pin, "pin_memory")


def on_device(batch: Any, device: torch.device, *, non_blocking: bool) -> Any:
    def move(part: Any) -> Any:
        if isinstance(part, torch.Tensor):
            return _of_its_class(part.to(device, non_blocking=non_blocking), part)
        parameters = inspect.signature(part.to).parameters
        takes_it = "non_blocking" in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        moved = part.to(device, non_blocking=non_blocking) if takes_it else part.to(device)
        return part if moved is None else moved

    return _mapped(batch, move, "to")


def tensors_in(batch: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    _mapped(batch, note, None)
    return found


class Pinnable:
    """A batch wrapper that makes torch's pinning thread use `pinned`."""

    def __init__(self, batch: Any) -> None:
        self._batch = batch

    def pin_memory(self) -> Any:
        return pinned(self._batch)


def new_tensor(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Return an empty uint8 or float32 CPU tensor. NumPy asks for huge pages, which are far quicker to first fill."""
    return torch.from_numpy(np.empty(shape, np.uint8 if dtype is torch.uint8 else np.float32))
