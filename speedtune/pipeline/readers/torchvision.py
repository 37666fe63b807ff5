"""Read torchvision's transforms, v1 or v2. What cannot be expressed exactly stays the user's own code."""

import numbers
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from speedtune.pipeline import ops
from speedtune.pipeline.program import Border
from speedtune.pipeline.stages import UNIT, Stage, ToFloat, UnknownStep
from speedtune.sources.base import Transform
from speedtune.system import vision

_FILTERS = {"bilinear": "bilinear", "bicubic": "bicubic", 2: "bilinear", 3: "bicubic"}  # the numbers are Pillow's


def flatten(transform: Any) -> Iterator[Transform]:
    if transform is None:
        return
    if type(transform) in (vision.v1.Compose, vision.v2.Compose, torch.nn.Sequential):
        for part in getattr(transform, "transforms", transform):
            yield from flatten(part)
    else:
        yield transform


def read_step(stage: Stage, original: Any) -> Stage:
    """The steps that release 0.1 knew. Keys of stored results rest on this, so later ones get a reader of their own."""
    name = type(original).__name__
    # Only torchvision's own classes count: a subclass may do anything.
    if type(original) not in (getattr(vision.v1, name, None), getattr(vision.v2, name, None), torch.nn.Identity):
        raise UnknownStep
    if name in _GEOMETRY:
        return stage.then(original, _GEOMETRY[name](original, stage))
    return _convert(name, original, stage).then(original, None)


def _convert(name: str, original: Any, stage: Stage) -> Stage:
    is_pil, to_float = stage.gives == "pil", stage.to_float
    if name == "Identity":
        return stage
    if name == "ToTensor" and is_pil and torch.get_default_dtype() == torch.float32:
        return replace(stage, gives="tensor", to_float=UNIT)
    if (name == "PILToTensor" and is_pil) or (name == "ToPureTensor" and not is_pil):
        return replace(stage, gives="tensor")
    if name == "ToImage":
        return replace(stage, gives="image")
    if name == "ToPILImage" and not is_pil and not to_float and original.mode is None:
        return replace(stage, gives="pil")
    if name in ("ToDtype", "ConvertImageDtype") and not is_pil:
        if original.dtype == torch.float32:
            return replace(stage, to_float=to_float or ToFloat((1 / 255 if getattr(original, "scale", True) else 1,)))
        if original.dtype == torch.uint8 and not to_float:
            return stage
    if name == "Normalize" and to_float:
        return replace(stage, to_float=to_float.normalized(original.mean, original.std))
    raise UnknownStep


def _numbers(value: Any, *lengths: int) -> tuple[int, ...]:
    values = [value] if isinstance(value, numbers.Number) else value
    if not isinstance(values, list | tuple) or len(values) not in lengths:
        raise UnknownStep
    if not all(isinstance(each, numbers.Integral) and int(each) >= 0 for each in values):
        raise UnknownStep
    return tuple(int(each) for each in values)


def _size(original: Any) -> ops.Size:
    size = _numbers(original.size, 1, 2)
    return size[0], size[-1]


def _filter(original: Any, stage: Stage) -> str:
    name = _FILTERS.get(getattr(original.interpolation, "value", original.interpolation))
    # Pillow always antialiases. On floats bicubic overshoots the range, which uint8 cannot hold.
    if name is None or (stage.gives != "pil" and original.antialias is not True):
        raise UnknownStep
    if stage.to_float and name != "bilinear":
        raise UnknownStep
    return name


def _border(original: Any, stage: Stage) -> Border:
    if original.padding_mode != "constant":
        return Border(original.padding_mode)
    fill = _numbers(0 if original.fill is None else original.fill, 1, 3)
    # Geometry runs before the conversion to float, so the fill must be the same colour on both sides of it.
    if max(fill) > 255 or (stage.to_float and (any(fill) or any(stage.to_float.bias))):
        raise UnknownStep
    return Border("constant", fill)


def _margins(padding: Any) -> ops.Margins:
    left, top, right, bottom = (_numbers(padding, 1, 2, 4) * 4)[:4]
    return left, top, right, bottom


def _resize(original: Any, stage: Stage) -> ops.Op:
    size = _numbers(original.size, 1, 2)
    if original.max_size is not None and (len(size) == 2 or original.max_size <= size[0]):
        raise UnknownStep
    return ops.Resize(size, _filter(original, stage), original.max_size)


def _center_crop(original: Any, stage: Stage) -> ops.Op:
    if stage.to_float and any(stage.to_float.bias):  # it pads a small image with zeros
        raise UnknownStep
    return ops.CenterCrop(_size(original))


def _random_crop(original: Any, stage: Stage) -> ops.Op:
    margins = _margins(original.padding or 0)
    if isinstance(original, vision.v2.RandomCrop):  # which stores left, right, top, bottom
        margins = margins[0], margins[2], margins[1], margins[3]
    border = _border(original, stage) if any(margins) or original.pad_if_needed else Border()
    if original.pad_if_needed and border.mode != "constant":
        raise UnknownStep
    return ops.RandomCrop(_size(original), margins, bool(original.pad_if_needed), border)


def _random_resized_crop(original: Any, stage: Stage) -> ops.Op:
    scale, ratio = ((float(pair[0]), float(pair[1])) for pair in (original.scale, original.ratio))
    if not (0 <= scale[0] <= scale[1] and 0 < ratio[0] <= ratio[1]):
        raise UnknownStep
    return ops.RandomResizedCrop(_size(original), scale, ratio, _filter(original, stage))


_GEOMETRY: dict[str, Callable[[Any, Stage], ops.Op]] = {
    "Resize": _resize,
    "CenterCrop": _center_crop,
    "Pad": lambda original, stage: ops.Pad(_margins(original.padding), _border(original, stage)),
    "RandomCrop": _random_crop,
    "RandomResizedCrop": _random_resized_crop,
    "RandomHorizontalFlip": lambda original, stage: ops.Flip(1, float(original.p)),
    "RandomVerticalFlip": lambda original, stage: ops.Flip(0, float(original.p)),
}
