"""An image as a tensor that is not yet made. It becomes an ordinary one when anything uses its values."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from speedtune.engines.deferred.calls import Call, Calls, Origin, here, redone
from speedtune.pipeline.opcodes import ERASE, FILL
from speedtune.pipeline.stages import ToFloat
from speedtune.system import vision

_ABOUT = {
    *(getattr(torch.Tensor, name) for name in ("size", "dim", "is_floating_point", "numel", "__len__")),
    *(getattr(torch.Tensor, name).__get__ for name in ("shape", "dtype", "ndim", "device", "requires_grad")),
}


class Owed(NamedTuple):
    origin: Origin
    calls: Calls
    dimensions: tuple[int, int, int]
    to_float: ToFloat | None = None
    is_erased: bool = False
    """Floats have been written to, which the engine does last of all."""

    def then(self, call: Call, dimensions: tuple[int, int, int] | None = None) -> "Owed":
        return Owed(self.origin, (*self.calls, call), dimensions or self.dimensions, call.to_float, self.is_erased)

    def erased(self, top: int, left: int, height: int, width: int, value: Any) -> "Owed | None":
        """None unless it lies inside, and the value fits."""
        channels, is_tensor = self.dimensions[0], type(value) is torch.Tensor
        if min(top, left, height, width) < 0 or top + height > self.dimensions[1] or left + width > self.dimensions[2]:
            return None
        if not (type(value) in (int, float) or (is_tensor and value.dtype == torch.float32 and value.is_cpu)):
            return None
        if is_tensor and (
            value.requires_grad or value.shape not in [(channels, height, width), (channels, 1, 1), (1, 1, 1)]
        ):
            return None
        values = value.numpy().copy() if is_tensor else np.full((1, 1, 1), value, np.float32)
        colour = (values.reshape(-1).tolist() * 3)[:3] if values.shape[1:] == (1, 1) else None
        if not (self.to_float or (colour and all(level in range(256) for level in colour))):
            return None

        def redo(tensor: torch.Tensor) -> torch.Tensor:
            tensor[:, top : top + height, left : left + width] = torch.from_numpy(values)
            return tensor

        row = ERASE if self.to_float else FILL, top, left, height, width, *(colour or (0, 0, 0)), -1
        call = Call((row,), redo, None if colour else values, self.to_float)
        return self.then(call)._replace(is_erased=self.to_float is not None)


class DeferredTensor(torch.Tensor):
    owed: Owed
    rendered: torch.Tensor | None
    is_image: ClassVar[bool] = False
    """Whether it stands for a `tv_tensors.Image`."""
    on_new: ClassVar[Callable[["DeferredTensor"], None] | None] = None

    @staticmethod
    def __new__(cls, owed: Owed) -> "DeferredTensor":
        dtype = torch.float32 if owed.to_float else torch.uint8
        tensor: Any = torch.Tensor._make_wrapper_subclass(cls, owed.dimensions, dtype=dtype)
        tensor.owed, tensor.rendered = owed, None
        if DeferredTensor.on_new:
            DeferredTensor.on_new(tensor)
        return tensor

    def settled(self) -> torch.Tensor:
        if self.rendered is None:
            stacked = stack([self.owed])
            self.rendered = vision.tv_tensors.Image(stacked[0]) if self.is_image else stacked[0]
        return self.rendered

    def as_subclass(self, cls: Any) -> Any:
        return (
            DeferredTensor(self.owed)
            if cls is torch.Tensor and self.rendered is None
            else self.settled().as_subclass(cls)
        )

    def __setitem__(self, index: Any, value: Any) -> None:
        owed = None
        if self.rendered is None and type(index) is tuple and len(index) == 3 and type(index[0]) in (slice, type(...)):
            parts = slice(None) if index[0] is ... else index[0], *index[1:]
            if all(type(part) is slice and part.step is None for part in parts):
                every, rows, columns = (
                    range(side)[part] for side, part in zip(self.owed.dimensions, parts, strict=True)
                )
                if len(every) == self.owed.dimensions[0]:
                    owed = self.owed.erased(rows.start, columns.start, len(rows), len(columns), value)
        if owed:
            self.owed = owed
        else:
            self.settled()[index] = value

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.settled().__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function in _ABOUT and arguments[0].rendered is None:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*arguments, **keywords or {})
        is_stacking = function is torch.stack and arguments[1:] in [(), (0,)] and keywords in (None, {}, {"dim": 0})
        if is_stacking and arguments and (owed := alike(arguments[0])):
            return stack(owed)
        return cls.__torch_dispatch__(function, types, arguments, keywords)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:  # type: ignore[override]
        arguments, keywords = tree_map_only(DeferredTensor, DeferredTensor.settled, (arguments, keywords or {}))
        return function(*arguments, **keywords)


@cache
def image_class() -> type[DeferredTensor]:
    return type("Image", (DeferredTensor, vision.tv_tensors.Image), {"is_image": True, "__module__": __name__})


def is_unused(value: Any) -> bool:
    return isinstance(value, DeferredTensor) and value.rendered is None


def alike(tensors: Sequence[Any]) -> list[Owed] | None:
    """What they owe, if all are unused and one call of the engine can render them."""
    if not all(map(is_unused, tensors)):
        return None
    owed = [each.owed for each in tensors]
    return owed if len({(each.dimensions, each.to_float) for each in owed}) == 1 else None


def may_be_masks(owed: Sequence[Owed]) -> bool:
    """One channel that is not normalised. Those are made by the user's library, to the last bit."""
    return owed[0].dimensions[0] == 1 and (owed[0].to_float is None or owed[0].to_float.is_unit)


def stack(owed: Sequence[Owed]) -> torch.Tensor:
    if here.renderer and not may_be_masks(owed):
        return here.renderer.tensors(owed, finish=True)
    made = [redone(*each.origin.start(each.calls)).as_subclass(torch.Tensor) for each in owed]
    return made[0][None] if len(made) == 1 else torch.stack(made)
