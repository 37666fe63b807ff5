"""Albumentations is fast already. Only its `Normalize` and `ToTensorV2` are left to the engine, as one step."""

import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from speedtune.engines.deferred.calls import Call, InMemory, here
from speedtune.engines.deferred.tensors import DeferredTensor, Owed
from speedtune.pipeline.stages import ToFloat
from speedtune.system.patches import Hooks


class _Ending(threading.local):
    steps: tuple[Any, Any] | tuple[()] = ()
    """The last two of the `Compose` that is running, if they are those."""
    is_owed = False


_ending = _Ending()


def _compose(original: Callable[..., Any], compose: Any, *arguments: Any, **data: Any) -> Any:
    library, steps = sys.modules["albumentations"], tuple(compose.transforms[-2:])
    fits = (
        here.renderer
        and [type(step) for step in steps] == [library.Normalize, getattr(library, "ToTensorV2", None)]
        and all(step.p >= 1 and not step.replay_mode and compose.transforms.count(step) == 1 for step in steps)
        and steps[0].normalization == "standard"
    )
    if not fits:
        return original(compose, *arguments, **data)
    before = _ending.steps, _ending.is_owed
    _ending.steps, _ending.is_owed = steps, False
    try:
        return original(compose, *arguments, **data)
    finally:
        _ending.steps, _ending.is_owed = before


def _apply(original: Callable[..., Any], step: Any, params: Any, *arguments: Any, **data: Any) -> Any:
    image, steps = data.get("image"), _ending.steps
    if steps and step is steps[0]:
        is_rgb = type(image) is np.ndarray and image.dtype == np.uint8 and image.shape[2:] == (3,) and image.size > 0
        _ending.is_owed = is_rgb and {step.mean_np.size, step.denominator.size} <= {1, 3}
    if not (steps and _ending.is_owed and (step is steps[0] or step is steps[1])):
        return original(step, params, *arguments, **data)
    assert image is not None
    others = original(step, params, *arguments, **data | {"image": None})
    return others | {"image": image if step is steps[0] else _deferred(image, *steps)}


def _deferred(image: np.ndarray, normalize: Any, to_tensor: Any) -> DeferredTensor:
    scale, bias = normalize.denominator.reshape(-1), -(normalize.mean_np * normalize.denominator).reshape(-1)
    to_float = ToFloat(tuple(scale.tolist()), tuple(bias.tolist()))
    call = Call((), lambda picture: to_tensor.apply(normalize.apply(np.array(picture))), to_float=to_float)
    return DeferredTensor(Owed(InMemory(image.copy()), (call,), (3, image.shape[0], image.shape[1]), to_float))


HOOKS: Hooks = {
    "albumentations.core.composition:Compose.__call__": _compose,
    "albumentations.core.transforms_interface:BasicTransform.apply_with_params": _apply,
}
