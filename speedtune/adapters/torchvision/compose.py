"""`Compose`, of both versions."""

import sys
from typing import Any

from speedtune.fastpath.patches import CALLER_DEPTH, Patch
from speedtune.fastpath.scope import Scope
from speedtune.fastpath.steps import run_steps


def _call(scope: Scope, self: Any, img: Any) -> Any:
    if scope.kit is None:
        return NotImplemented
    return run_steps(scope, self.transforms, img, sys._getframe(CALLER_DEPTH))


def _forward(scope: Scope, self: Any, *inputs: Any) -> Any:
    if scope.kit is None or len(inputs) != 1 or type(steps := vars(self).get("transforms")) is not list or not steps:
        return NotImplemented
    return run_steps(scope, steps, inputs[0], sys._getframe(CALLER_DEPTH))


PATCHES = [
    Patch("torchvision.transforms.transforms:Compose.__call__", _call, None, has_effects=True),
    Patch("torchvision.transforms.v2._container:Compose.forward", _forward, None, has_effects=True),
]
