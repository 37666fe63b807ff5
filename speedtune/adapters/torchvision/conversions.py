"""Fuse the v1 and v2 transforms that convert an image to a tensor, scale it, normalise it and erase a box of it."""

import sys
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch

from speedtune.adapters.torchvision.random_steps import are_proportions
from speedtune.engines.draws import ATTEMPTS, Draws, as_float32, logarithms
from speedtune.fastpath.drawing import draws_of, is_number, is_range
from speedtune.fastpath.patches import Patch
from speedtune.fastpath.scope import Scope
from speedtune.fastpath.steps import follow, know, start
from speedtune.fastpath.tensors import Recipe
from speedtune.system.torch_internals import torch_is_plain

_V1, _V2 = "torchvision.transforms.transforms", "torchvision.transforms.v2"
FUNCTIONAL, _ON_TENSORS = "torchvision.transforms.functional", "torchvision.transforms._functional_tensor"
V2_METHODS = ("forward", "transform", "make_params", "check_inputs", "_call_kernel")
READING = ("PIL.Image:Image.__array_interface__", "PIL.Image:Image.getbands")


def to_tensor(scope: Scope, step: Any, value: Any) -> Recipe | None:
    return start(scope, step, value, step.__class__)


def _to_image(scope: Scope, step: Any, value: Any) -> Recipe | None:
    """Fuse `ToImage`, except after `set_return_type("TVTensor")`, which makes stacked images keep their subclass."""
    keeps_types = sys.modules["torchvision.tv_tensors._torch_function_helpers"]._TORCHFUNCTION_SUBCLASS
    if keeps_types:
        return None
    return follow(value, step) if type(value) is Recipe else to_tensor(scope, step, value)


def _numbers(values: Any) -> Hashable | None:
    if type(values) is torch.Tensor and values.ndim <= 1 and values.is_cpu and not values.requires_grad:
        return values.dtype, values.ndim, *values.reshape(-1).tolist()
    if type(values) in (tuple, list) and all(type(each) in (int, float, np.float32, np.float64) for each in values):
        return tuple(map(float, values))
    if type(values) is np.ndarray and values.ndim == 1 and values.dtype.kind == "f":
        return values.dtype, values.tobytes()
    return values if is_number(values) else None


def _normalize(scope: Scope, step: Any, value: Any) -> Recipe | None:
    mean, std = _numbers(step.mean), _numbers(step.std)
    return None if mean is None or std is None else follow(value, step, mean, std, bool(step.inplace))


def _to_dtype(scope: Scope, step: Any, value: Any) -> Recipe | None:
    return follow(value, step, step.dtype, bool(vars(step).get("scale"))) if type(step.dtype) is torch.dtype else None


def _unchanged(scope: Scope, step: Any, value: Any) -> Recipe | None:
    return follow(value, step)


def _erasing_draws(scope: Scope, step: Any, recipe: Any, fill: Any) -> Draws | None:
    """Return the compiled draws for a `RandomErasing`, or None unless all of its settings are plain values."""
    if type(recipe) is not Recipe or recipe.form.dtype is not torch.float32:
        return None
    if fill is not None and (len(fill) not in (1, recipe.form.channels) or not all(map(is_number, fill))):
        return None
    return draws_of(scope) if is_number(step.p) and are_proportions(step.scale, step.ratio) else None


def _erased(draws: Draws, step: Any, recipe: Recipe, fill: Any, log_ratio: Any) -> Recipe:
    channels, height, width = recipe.shape
    for _ in range(ATTEMPTS if draws.rand() < as_float32(step.p) else 0):
        down, across = draws.sides(height * width, step.scale, log_ratio)
        if down < height and across < width:
            if fill is None:
                values = torch.empty((channels, down, across), dtype=torch.float32).normal_().numpy()
            else:
                values = np.array(fill, np.float32)[:, None, None]
            top, left = draws.below(height - down + 1), draws.below(width - across + 1)
            erasure = slice(top, top + down), slice(left, left + across), values
            return Recipe(recipe.pixels, recipe.form, (*recipe.erasures, erasure))
    return recipe


def _erase(scope: Scope, step: Any, value: Any) -> Recipe | None:
    fill = None if type(step.value) is str else step.value if type(step.value) in (tuple, list) else [step.value]
    draws = _erasing_draws(scope, step, value, fill)
    return _erased(draws, step, value, fill, logarithms(*step.ratio)) if draws else None


def _erase_v2(scope: Scope, step: Any, value: Any) -> Recipe | None:
    if step.value is not None and type(step.value) is not list:
        return None
    draws, log_ratio = _erasing_draws(scope, step, value, step.value), step._log_ratio.tolist()
    return _erased(draws, step, value, step.value, log_ratio) if draws and is_range(log_ratio) else None


def _function(scope: Scope, pic: Any) -> Any:
    recipe = start(scope, _TO_TENSOR.original, pic, "to_tensor") if scope.kit and torch_is_plain() else None
    return recipe.tensor() if recipe else NotImplemented


def _v2(module: str, *names: str) -> list[str]:
    return [f"{_V2}.functional{module}:{name}" for name in names]


know(f"{_V1}:ToTensor", to_tensor, ["__call__"], f"{FUNCTIONAL}:to_tensor", *READING)
know(f"{_V1}:PILToTensor", to_tensor, ["__call__"], f"{FUNCTIONAL}:pil_to_tensor", *READING)
know(f"{_V1}:ConvertImageDtype", _to_dtype, ["forward"], f"{FUNCTIONAL}:convert_image_dtype")
know(f"{_V1}:Normalize", _normalize, ["forward"], f"{FUNCTIONAL}:normalize", f"{_ON_TENSORS}:normalize")
know(f"{_V1}:RandomErasing", _erase, ["forward", "get_params"], f"{FUNCTIONAL}:erase", f"{_ON_TENSORS}:erase")
know(f"{_V2}._deprecated:ToTensor", to_tensor, V2_METHODS, f"{FUNCTIONAL}:to_tensor", *READING)
know(f"{_V2}._type_conversion:PILToTensor", to_tensor, V2_METHODS, *_v2("", "pil_to_tensor"), *READING)
know(f"{_V2}._type_conversion:ToImage", _to_image, V2_METHODS, *_v2("", "to_image", "pil_to_tensor"), *READING)
know(f"{_V2}._type_conversion:ToPureTensor", _unchanged, V2_METHODS)
know(f"{_V2}._misc:ToDtype", _to_dtype, V2_METHODS, *_v2("", "to_dtype"))
know(f"{_V2}._misc:ConvertImageDtype", _to_dtype, V2_METHODS, *_v2("", "to_dtype"))
know(f"{_V2}._misc:Normalize", _normalize, V2_METHODS, *_v2("", "normalize"))
know(f"{_V2}._augment:RandomErasing", _erase_v2, V2_METHODS, *_v2("", "erase"))

_TO_TENSOR = Patch(f"{FUNCTIONAL}:to_tensor", _function, "to_tensor", READING)
PATCHES = [_TO_TENSOR]
