"""Parse torchvision v1 and v2 transforms. A step that cannot be reproduced exactly runs as the user's own code."""

import numbers
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from PIL import Image

from speedtune.pipeline import ops
from speedtune.pipeline.program import Border
from speedtune.pipeline.stages import UNIT, OwnSteps, Pipeline, Stage, ToFloat, UnknownStep
from speedtune.sources.base import Form, Transform
from speedtune.system import vision
from speedtune.system.targets import has_stock_methods, is_customised

_FILTERS = {"bilinear": "bilinear", "bicubic": "bicubic", 2: "bilinear", 3: "bicubic"}  # The numbers are Pillow's.
_METHODS = ("__call__", "forward", "transform", "get_params", "make_params")
_V1_LAYERS = ("torchvision.transforms.functional", "torchvision.transforms._functional_pil")
_V2_LAYERS = ("torchvision.transforms.v2.functional", _V1_LAYERS[1])
_CALLS = {
    "Resize": ["resize"],
    "CenterCrop": ["center_crop", "crop", "pad"],
    "Pad": ["pad"],
    "RandomCrop": ["crop", "pad"],
    "RandomResizedCrop": ["resized_crop", "crop", "resize"],
    "RandomHorizontalFlip": ["hflip", "horizontal_flip", "transpose"],
    "RandomVerticalFlip": ["vflip", "vertical_flip", "transpose"],
    "ToTensor": ["to_tensor"],
    "PILToTensor": ["pil_to_tensor"],
    "ToImage": ["to_image"],
    "ToPILImage": ["to_pil_image"],
    "ToDtype": ["to_dtype"],
    "ConvertImageDtype": ["convert_image_dtype"],
    "Normalize": ["normalize"],
}
"""Each step calls these torchvision and Pillow functions, which the user may have patched."""


def read_pipeline(transform: Transform | None, form: Form, *, has_boxes: bool = False) -> Pipeline:
    """Parse a transform for images of type `form`. Recognising a new step here changes the keys of stored results."""
    parts: list[Stage | OwnSteps] = [Stage(form, form)]
    is_float = False
    for original in flatten(transform):
        last, stage = parts[-1], None
        if isinstance(last, Stage) or not is_float:  # For the key, assume unknown steps keep the image type.
            with suppress(UnknownStep):
                stage = _read_step(last if isinstance(last, Stage) else Stage(form, form), original, has_boxes)
                form, is_float = stage.gives, stage.to_float is not None
        part = stage or OwnSteps((*(last.steps if isinstance(last, OwnSteps) else ()), original))
        parts = [*(parts[:-1] if type(part) is type(last) else parts), part]
    first, *rest = parts
    assert isinstance(first, Stage)
    return Pipeline(first, tuple(rest))


def flatten(transform: Any) -> Iterator[Transform]:
    if type(transform) in (vision.v1.Compose, vision.v2.Compose, torch.nn.Sequential) and _is_unpatched(transform):
        for part in getattr(transform, "transforms", transform):
            yield from flatten(part)
    elif transform is not None:
        yield transform


def _is_unpatched(step: Any) -> bool:
    """Return whether a step is of the library's own class, and runs the library's own methods."""
    kind = type(step)
    is_theirs = kind.__module__.startswith(("torchvision.", "torch."))
    return is_theirs and has_stock_methods(kind, "torchvision", _METHODS) and not is_customised(step)


def _calls_stock_functions(step: Any) -> bool:
    names = _CALLS.get(type(step).__name__, ())
    layers = _V2_LAYERS if isinstance(step, vision.v2.Transform) else _V1_LAYERS
    holders = [(sys.modules[name], "torchvision") for name in layers] + [(Image.Image, "PIL")]
    return all(has_stock_methods(holder, library, names) for holder, library in holders)


def _read_step(stage: Stage, original: Any, has_boxes: bool) -> Stage:
    name = type(original).__name__
    if type(original) not in (getattr(vision.v1, name, None), getattr(vision.v2, name, None), torch.nn.Identity):
        raise UnknownStep
    if not (_is_unpatched(original) and _calls_stock_functions(original)):
        raise UnknownStep
    if name not in _GEOMETRY:
        return _convert(name, original, stage).then(original, None)
    op = _GEOMETRY[name](original, stage)
    if isinstance(op, ops.RandomCrop):  # With boxes, the v2 step replaces the v1 step.
        op = replace(op, is_v2=has_boxes or isinstance(original, vision.v2.Transform))
    return stage.then(original, op)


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
    # Pillow always antialiases. Bicubic resizing of floats overshoots the range, which uint8 cannot represent.
    if name is None or (stage.gives != "pil" and original.antialias is not True):
        raise UnknownStep
    if stage.to_float and name != "bilinear":
        raise UnknownStep
    return name


def _border(original: Any, stage: Stage) -> Border:
    if original.padding_mode != "constant":
        return Border(original.padding_mode)
    fill = _numbers(0 if original.fill is None else original.fill, 1, 3)
    # The ops run before the conversion to float, so the fill must mean the same colour before and after it.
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
    if stage.to_float and any(stage.to_float.bias):  # CenterCrop pads a small image with zeros.
        raise UnknownStep
    return ops.CenterCrop(_size(original))


def _random_crop(original: Any, stage: Stage) -> ops.Op:
    margins = _margins(original.padding or 0)
    if isinstance(original, vision.v2.RandomCrop):  # v2 stores its padding as left, right, top, bottom.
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
