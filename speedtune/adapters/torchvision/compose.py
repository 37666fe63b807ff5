"""Run the steps of a v1 or v2 `Compose` on the fast path, which fuses the ones that it knows."""

import sys
from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

from speedtune.fastpath.patches import CALLER_DEPTH, Patch
from speedtune.fastpath.scope import Scope
from speedtune.fastpath.steps import run_steps


@cache
def _applying(patch: Patch) -> Callable[..., Any]:
    """Return a function that calls a step from a frame that looks like `Compose`'s, as warnings may name the caller."""
    own, code = patch.original.__code__, (lambda step, value: step(value)).__code__
    placed = code.replace(co_filename=own.co_filename, co_name=own.co_name, co_firstlineno=own.co_firstlineno)
    return FunctionType(placed, patch.original.__globals__)


def _call(scope: Scope, self: Any, img: Any) -> Any:
    if scope.kit is None:
        return NotImplemented
    return run_steps(scope, self.transforms, img, sys._getframe(CALLER_DEPTH), _applying(_V1))


def _forward(scope: Scope, self: Any, *inputs: Any) -> Any:
    if scope.kit is None or len(inputs) != 1 or type(steps := vars(self).get("transforms")) is not list or not steps:
        return NotImplemented
    return run_steps(scope, steps, inputs[0], sys._getframe(CALLER_DEPTH), _applying(_V2))


_V1 = Patch("torchvision.transforms.transforms:Compose.__call__", _call, None, has_effects=True)
_V2 = Patch("torchvision.transforms.v2._container:Compose.forward", _forward, None, has_effects=True)
PATCHES = [_V1, _V2]
