"""torchvision's conversions between images, bytes and floats. Each takes the original function and its arguments."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from speedtune.engines.deferred.calls import Call, InMemory, here
from speedtune.engines.deferred.images import as_deferred, deferred, deferred_from
from speedtune.engines.deferred.tensors import DeferredTensor, Owed, image_class, is_unused
from speedtune.pipeline.stages import DIVIDED, UNIT, ToFloat, UnknownStep
from speedtune.sources.arrays import as_form
from speedtune.sources.base import Form
from speedtune.system import vision
from speedtune.system.patches import Hook, Hooks

Function = Callable[..., Any]


def deferred_as(pixels: np.ndarray, form: Form) -> Any:
    """Height x width x channels, which are not copied, in the type that a transform expects."""
    if form == "pil":
        return deferred(pixels)
    call = Call((), lambda image: as_form(np.atleast_3d(image), form))
    owed = Owed(InMemory(pixels), (call,), (pixels.shape[2], pixels.shape[0], pixels.shape[1]))
    return (image_class() if form == "image" else DeferredTensor)(owed)


def as_deferred_tensor(tensor: Any) -> Any:
    """A deferred copy of an RGB image in bytes, or None."""
    tensor = tensor.settled() if isinstance(tensor, DeferredTensor) else tensor
    if not here.renderer or type(tensor) not in (torch.Tensor, vision.tv_tensors.Image):
        return None
    if not (tensor.dtype == torch.uint8 and tensor.is_cpu and tensor.ndim == 3 and len(tensor) == 3 and tensor.numel()):
        return None
    planes, engine = tensor.numpy(), here.renderer.engine
    pixels = engine.channels_last(planes) if engine else planes.transpose(1, 2, 0).copy()
    return deferred_as(pixels, "tensor" if type(tensor) is torch.Tensor else "image")


def _from_a_picture(to_float: ToFloat | None, *, takes_arrays: bool, is_image: bool = False) -> Hook:
    def hook(original: Function, *arguments: Any, **keywords: Any) -> Any:
        (picture,) = (*arguments, *keywords.values())
        if not here.renderer or (to_float and torch.get_default_dtype() != torch.float32):
            return original(picture)
        if is_image and is_unused(picture):
            call = Call((), original, to_float=picture.owed.to_float)
            return image_class()(picture.owed.then(call))
        is_array = type(picture) is np.ndarray and picture.dtype == np.uint8 and picture.shape[2:] == (3,)
        is_copied = takes_arrays and is_array and picture.size
        image = deferred(picture.copy()) if is_copied else as_deferred(picture, gray=to_float is not None)
        if image is None or (chain := image.chain()) is None:
            return original(picture)
        owed = Owed(*chain, (len(image.mode), image.height, image.width)).then(Call((), original, to_float=to_float))
        return (image_class() if is_image else DeferredTensor)(owed)

    return hook


def _to_pil_image(original: Function, pic: Any, mode: Any = None) -> Any:
    if not (is_unused(pic) and mode is None and pic.owed.to_float is None):
        return original(pic.settled() if isinstance(pic, DeferredTensor) else pic, mode)
    return deferred_from(pic.owed.origin, (*pic.owed.calls, Call((), original)), pic.owed.dimensions)


def _to_dtype(original: Function, image: Any, dtype: Any = torch.float32, **scaling: Any) -> Any:
    """v1's always scales, and v2's is told."""
    tensor = image if is_unused(image) else as_deferred_tensor(image) if dtype == torch.float32 else None
    if tensor is not None and dtype == (torch.float32 if tensor.owed.to_float else torch.uint8):
        return image
    if tensor is None or dtype != torch.float32:
        return original(image, dtype, **scaling)
    to_float = DIVIDED if not scaling else UNIT if scaling["scale"] else ToFloat((1.0,))
    return type(tensor)(tensor.owed.then(Call((), lambda real: original(real, dtype, **scaling), to_float=to_float)))


def _changed(tensor: DeferredTensor, owed: Owed, inplace: bool) -> DeferredTensor:
    if not inplace:
        return type(tensor)(owed)
    tensor.owed = owed
    return tensor


def _normalize(original: Function, tensor: Any, mean: Any, std: Any, inplace: bool = False) -> Any:
    if is_unused(tensor) and (owed := tensor.owed).to_float and not owed.is_erased:
        try:
            to_float = owed.to_float.normalized(mean, std)
            if max(len(to_float.scale), len(to_float.bias)) <= owed.dimensions[0]:
                call = Call((), lambda real: original(real, mean, std), to_float=to_float)
                return _changed(tensor, owed.then(call), inplace)
        except UnknownStep:
            pass
    return original(tensor, mean, std, inplace)


def _erase(original: Function, img: Any, i: int, j: int, h: int, w: int, v: Any, inplace: bool = False) -> Any:
    if v is img:  # v1's way of erasing nothing
        return img
    if is_unused(img) and {type(i), type(j), type(h), type(w)} == {int} and (owed := img.owed.erased(i, j, h, w, v)):
        return _changed(img, owed, inplace)
    return original(img, i, j, h, w, v, inplace)


OF_TENSORS: dict[str, Hook] = {"to_dtype": _to_dtype, "normalize": _normalize, "erase": _erase}
"""By the name of v2's function."""

_V1, _V2 = "torchvision.transforms.functional", "torchvision.transforms.v2.functional"
HOOKS: Hooks = {
    f"{_V1}:to_tensor": _from_a_picture(DIVIDED, takes_arrays=True),
    f"{_V2}:to_image": _from_a_picture(None, takes_arrays=True, is_image=True),
    **{f"{module}:pil_to_tensor": _from_a_picture(None, takes_arrays=False) for module in (_V1, _V2)},
    **{f"{module}:to_pil_image": _to_pil_image for module in (_V1, _V2)},
    f"{_V1}:convert_image_dtype": _to_dtype,
    f"{_V1}:normalize": _normalize,
    f"{_V1}:erase": _erase,
}
