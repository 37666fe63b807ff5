"""Run the steps of a v1 or v2 `Compose` on the fast path, which fuses the ones that it knows."""

import sys
from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

from PIL import Image

from speedtune.fastpath.patches import CALLER_DEPTH, Patch
from speedtune.fastpath.scope import Scope
from speedtune.fastpath.steps import known_step, run_steps
from speedtune.system.torch_internals import torch_is_plain

_PER_VALUE = ("ToImage", "PILToTensor", "ToDtype", "ConvertImageDtype", "Normalize", "ToPureTensor")


@cache
def _applying(patch: Patch) -> Callable[..., Any]:
    """Return a function that calls a step from a frame that looks like `Compose`'s, as warnings may name the caller."""
    own, code = patch.original.__code__, (lambda step, *values: step(*values)).__code__
    placed = code.replace(co_filename=own.co_filename, co_name=own.co_name, co_firstlineno=own.co_firstlineno)
    return FunctionType(placed, patch.original.__globals__)


def _call(scope: Scope, self: Any, img: Any) -> Any:
    if scope.kit is None:
        return NotImplemented
    return run_steps(scope, self.transforms, img, sys._getframe(CALLER_DEPTH), _applying(_V1))


def _forward(scope: Scope, self: Any, *inputs: Any) -> Any:
    if scope.kit is None or not inputs or type(steps := vars(self).get("transforms")) is not list or not steps:
        return NotImplemented
    if len(inputs) > 1:
        return _with_targets(scope, steps, inputs)
    return run_steps(scope, steps, inputs[0], sys._getframe(CALLER_DEPTH), _applying(_V2))


def _with_targets(scope: Scope, steps: list[Any], inputs: Any) -> Any:
    """Run steps on an image and its boxes or masks, and fuse those that turn the image into a float tensor.

    The library still runs those steps, for the other inputs, with a single pixel in the image's place.
    """
    recipe, apply = None, _applying(_V2)
    for step in steps:
        known = known_step(scope, step) if type(step).__name__ in _PER_VALUE and torch_is_plain() else None
        is_usual = type(inputs) is tuple and len(inputs) > 1
        longer = known.handler(scope, step, recipe or inputs[0]) if known and is_usual else None
        if longer and not recipe:
            scope.counts["to_tensor"] += 1
            inputs = Image.new(longer.pixels.mode, (1, 1)), *inputs[1:]
        elif recipe and not longer:
            inputs = recipe.tensor(), *inputs[1:]
        recipe, inputs = longer, apply(step, *inputs)
    return (recipe.tensor(), *inputs[1:]) if recipe else inputs


_V1 = Patch("torchvision.transforms.transforms:Compose.__call__", _call, None, has_effects=True)
_V2 = Patch("torchvision.transforms.v2._container:Compose.forward", _forward, None, has_effects=True)
PATCHES = [_V1, _V2]
