"""Pin a batch of any type, or move it to a device. A type that has its own method for that is left to use it."""

import copy
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from speedtune.samples.tree import children, rebuilt


def _mapped(value: Any, change: Callable[[Any], Any], method: str | None, above: tuple[int, ...] = ()) -> Any:
    if isinstance(value, torch.Tensor) or (method and callable(getattr(type(value), method, None))):
        return change(value)
    is_container = (parts := children(value)) is not None
    if parts is None and not (callable(value) or isinstance(value, ModuleType) or id(value) in above):
        parts = getattr(value, "__dict__", None)
    changed = {key: _mapped(part, change, method, (*above, id(value))) for key, part in (parts or {}).items()}
    if all(changed[key] is part for key, part in (parts or {}).items()):
        return value
    if is_container:
        return rebuilt(value, changed)
    vars(twin := copy.copy(value)).update(changed)
    return twin


def _of_its_class(changed: Any, original: Any) -> Any:
    """torchvision 0.21 gives a plain tensor for an image or boxes that are pinned."""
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
    """Makes torch's pinning thread use `pinned`."""

    def __init__(self, batch: Any) -> None:
        self._batch = batch

    def pin_memory(self) -> Any:
        return pinned(self._batch)
