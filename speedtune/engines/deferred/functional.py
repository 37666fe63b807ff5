"""torchvision's functions, v1 and v2, on deferred images.

On a PIL image most of them end in Pillow's methods, which note themselves. A tensor is shown to the same function as a
PIL image, and what that notes is then given the tensors' arithmetic.
"""

import inspect
import numbers
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from PIL import Image

from speedtune.engines.deferred import conversions
from speedtune.engines.deferred.calls import Call, Calls, Pixels, here
from speedtune.engines.deferred.conversions import as_deferred_tensor
from speedtune.engines.deferred.images import DeferredImage, as_deferred, colour_of, deferred_from
from speedtune.engines.deferred.tensors import DeferredTensor, Owed, is_unused
from speedtune.pipeline import opcodes as op
from speedtune.system import vision
from speedtune.system.patches import Hook, Hooks

Function = Callable[..., Any]

_LIGHT = ("crop", "center_crop", "hflip", "vflip", "horizontal_flip", "vertical_flip")
"""Not worth copying an ordinary image for."""
_HEAVY = (
    *("resize", "resized_crop", "pad", "rotate", "affine", "perspective", "gaussian_blur", "rgb_to_grayscale"),
    *(f"adjust_{name}" for name in ("brightness", "contrast", "saturation", "hue", "sharpness")),
    *("posterize", "solarize", "invert", "autocontrast", "equalize"),
)
_V1 = [name for name in (*_LIGHT, *_HEAVY) if name not in ("center_crop", "resized_crop") and "_flip" not in name]
_V2_MODULES = ("_transform", *(f"functional._{name}" for name in ("augment", "color", "geometry", "misc")))


def _hue(image: Any, redo: Function, hue_factor: float) -> Any:
    return -0.5 <= hue_factor <= 0.5 and image.then(Call(((op.HUE, float(hue_factor), op.PILLOW),), redo))


def _gray(image: Any, redo: Function, num_output_channels: int = 1) -> Any:
    rows = (op.GRAY, 0, op.PILLOW), (op.CHANNELS, num_output_channels)
    return image.then(Call(rows, redo), {1: "L", 3: "RGB"}[num_output_channels])


def _blur(image: Any, redo: Function, kernel_size: Any, sigma: Any = None) -> Any:
    def pair(value: Any) -> list[Any]:
        return [value] * 2 if isinstance(value, numbers.Number) else list(value) * (2 if len(value) == 1 else 1)

    width, height = pair(kernel_size)
    across, down = map(float, [side * 0.15 + 0.35 for side in (width, height)] if sigma is None else pair(sigma))
    fits = all(
        type(side) is int and side % 2 and 0 < side < 2 * own
        for side, own in zip((width, height), image.size, strict=True)
    )
    return (
        fits
        and 0 < across < 1e6
        and 0 < down < 1e6
        and image.then(Call(((op.BLUR, across, down, width, height),), redo))
    )


def _pad(image: Any, redo: Function, padding: Any, fill: Any = None, padding_mode: str = "constant") -> Any:
    sides = [padding] if type(padding) is int else list(padding)
    if len(sides) not in (1, 2, 4) or not all(type(side) is int and 0 <= side < 4096 for side in sides):
        return None
    left, top, right, bottom = (sides * 4)[:4]
    levels = [fill or 0] if isinstance(fill, numbers.Number | None) else list(fill)
    colour = colour_of([int(level) for level in levels * (len(image.mode) if len(levels) == 1 else 1)], image.mode)  # type: ignore[arg-type]
    width, height = image.width + left + right, image.height + top + bottom
    row = op.WINDOW, height, width, -top, -left, op.BORDERS.index(padding_mode), *colour
    return image.then(Call((row,), redo), size=(width, height))


_BY_NAME: dict[str, Function] = {"adjust_hue": _hue, "rgb_to_grayscale": _gray, "gaussian_blur": _blur, "pad": _pad}
"""Those that torchvision does not leave to one of Pillow's methods."""


def _on_an_image(name: str, function: Function, image: DeferredImage, arguments: Any, keywords: Any) -> Any:
    if name in _BY_NAME:
        try:
            redo = lambda real: function(real, *arguments, **keywords)  # noqa: E731
            if result := _BY_NAME[name](image, redo, *arguments, **keywords):
                return result
        except (TypeError, ValueError, KeyError):
            pass
    return function(image, *arguments, **keywords)


class _NoPixels:
    def start(self, calls: Calls) -> tuple[Pixels, Calls]:
        raise ValueError


@cache
def _parameters(function: Function) -> dict[str, Any]:
    return {name: each.default for name, each in list(inspect.signature(function).parameters.items())[1:]}


def _for_tensors(row: op.Row, owed: Owed, given: dict[str, Any]) -> op.Row:
    """Raises `ValueError` where the tensors' code does something else than Pillow's."""
    opcode, style = row[0], op.FLOATS if owed.to_float else op.BYTES
    if owed.to_float and opcode != op.MIRROR:
        is_padded = opcode == op.WINDOW and (
            min(row[3:5]) < 0
            or "padding" in given
            or row[1] + row[3] > owed.dimensions[1]
            or row[2] + row[4] > owed.dimensions[2]
        )
        is_on_levels = opcode in (op.POSTERIZE, op.EQUALIZE, op.AUTOCONTRAST, op.TABLE) or "threshold" in given
        overshoots = opcode == op.SCALE and row[3] in (op.BICUBIC, op.LANCZOS)
        has_fill = bool(given.get("fill") and torch.as_tensor(given["fill"]).any())
        if (not owed.to_float.is_unit and (opcode != op.WINDOW or is_padded)) or is_on_levels or overshoots or has_fill:
            raise ValueError
    if opcode == op.CHANNELS and owed.dimensions[0] == 1:
        raise ValueError  # v1 leaves it with one
    if opcode == op.WINDOW and "top" in given and min(row[3:5]) < 0:
        raise ValueError  # v1 may pad by more than it was asked to
    if opcode == op.SCALE:
        mode = getattr(given["interpolation"], "value", given["interpolation"])
        if mode in ("nearest", 0):
            return *row[:3], op.NEAREST_CORNER
        if given["antialias"] is not True or row[3] not in (op.BILINEAR, op.BICUBIC):
            raise ValueError
    if opcode == op.WARP:
        if given.get("expand") or row[3] == op.BICUBIC:
            raise ValueError
        return *row[:4], style, *((op.NO_FILL,) * 3 if given["fill"] is None else row[5:8]), *row[8:]
    if type(given.get("brightness_factor")) is int:
        raise ValueError  # with which v2's bytes overflow
    if opcode == op.SOLARIZE:
        return opcode, float(np.float32(row[1])), style
    return (opcode, row[1], style) if opcode >= op.BRIGHTNESS else row


def _on_a_tensor(
    name: str, for_images: Function, function: Function, owed: Owed, arguments: Any, keywords: Any
) -> Owed | None:
    given = _parameters(function) | dict(zip(_parameters(function), arguments, strict=False)) | keywords
    if owed.is_erased or given.get("antialias") is False:
        return None
    try:
        shown = _on_an_image(name, for_images, deferred_from(_NoPixels(), (), owed.dimensions), arguments, keywords)
        rows = tuple(_for_tensors(row, owed, given) for call in shown._calls for row in call.rows)
    except Exception:  # the tensors' own code takes it from here, or raises its own error
        return None
    call = Call(rows, lambda real: function(real, *arguments, **keywords), to_float=owed.to_float)
    return owed.then(call, (len(shown.mode), shown.height, shown.width))


def _run(name: str, for_images: Function, for_tensors: Function, value: Any, *arguments: Any, **keywords: Any) -> Any:
    may_copy = name not in _LIGHT
    if isinstance(value, Image.Image):
        image = as_deferred(value) if may_copy or isinstance(value, DeferredImage) else None
        if image is None:
            return for_images(value, *arguments, **keywords)
        result = _on_an_image(name, for_images, image, arguments, keywords)
        return value if result is image else result
    # AugMix works on batches of one.
    is_batch = may_copy and type(value) is torch.Tensor and value.ndim == 4 and len(value) == 1
    tensor = value if is_unused(value) else as_deferred_tensor(value[0] if is_batch else value) if may_copy else None
    if tensor is not None and (owed := _on_a_tensor(name, for_images, for_tensors, tensor.owed, arguments, keywords)):
        return type(tensor)(owed).settled()[None] if is_batch else type(tensor)(owed)
    return for_tensors(value.settled() if isinstance(value, DeferredTensor) else value, *arguments, **keywords)


def _v1(name: str) -> Hook:
    def hook(original: Function, *arguments: Any, **keywords: Any) -> Any:
        if not (arguments and here.renderer):
            return original(*arguments, **keywords)
        return _run(name, original, original, *arguments, **keywords)

    return hook


def _ordinary(kind: type) -> type:
    if issubclass(kind, DeferredTensor):
        return vision.tv_tensors.Image if kind.is_image else torch.Tensor
    return kind._ordinary if issubclass(kind, DeferredImage) else kind


@cache
def _kernel(get_kernel: Function, functional: Function, kind: type, allow_passthrough: bool) -> Function:
    own = get_kernel(functional, _ordinary(kind), allow_passthrough=allow_passthrough)
    name = functional.__name__
    if issubclass(kind, Image.Image):
        return partial(_run, name, own, own) if name in (*_LIGHT, *_HEAVY) else own
    if _ordinary(kind) not in (torch.Tensor, vision.tv_tensors.Image):
        return own

    def for_tensors(tensor: Any, *arguments: Any, **keywords: Any) -> Any:
        tensor = tensor.settled() if isinstance(tensor, DeferredTensor) else tensor
        return own(tensor, *arguments, **keywords)

    for_tensors.__signature__ = inspect.signature(functional)  # type: ignore[attr-defined]
    if name in conversions.OF_TENSORS:
        return partial(conversions.OF_TENSORS[name], for_tensors)
    if name in (*_LIGHT, *_HEAVY):
        return partial(_run, name, get_kernel(functional, Image.Image), for_tensors)
    return for_tensors


def _get_kernel(original: Function, functional: Function, input_type: type, *, allow_passthrough: bool = False) -> Any:
    if not here.renderer:
        return original(functional, input_type, allow_passthrough=allow_passthrough)
    return _kernel(original, functional, input_type, allow_passthrough)


def _get_fill(original: Function, fills: Any, kind: type) -> Any:
    return original(fills, _ordinary(kind))


def _wrap(original: Function, wrappee: Any, *, like: Any, **keywords: Any) -> Any:
    """It would give its result the deferred class."""
    if isinstance(like, DeferredTensor) and like.is_image:
        return wrappee.as_subclass(vision.tv_tensors.Image)
    return original(wrappee, like=like, **keywords)


def _to_dtype(original: Function, step: Any, value: Any, params: Any) -> Any:
    """It looks a dict of dtypes up by the value's exact class."""
    if isinstance(value, DeferredTensor) and isinstance(step.dtype, dict):
        if step.dtype.get(_ordinary(type(value)), step.dtype.get("others")) == torch.float32:
            return vision.v2.functional.to_dtype(value, torch.float32, scale=step.scale)
        value = value.settled()
    return original(step, value, params)


HOOKS: Hooks = {
    **{f"torchvision.transforms.functional:{name}": _v1(name) for name in _V1},
    **{f"torchvision.transforms.v2.{module}:_get_kernel": _get_kernel for module in _V2_MODULES},
    **{f"torchvision.transforms.v2.{module}:_get_fill": _get_fill for module in ("_geometry", "_auto_augment")},
    "torchvision.tv_tensors:wrap": _wrap,
    "torchvision.transforms.v2._misc:ToDtype.transform": _to_dtype,
}
