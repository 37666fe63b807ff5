"""Albumentations' `Compose` draws before its first step, so a leading resize could never be kept.

Its stand-in resizes beforehand. The `Compose` then runs as it is, and finds that its first step has nothing to do.
"""

import sys
from types import FunctionType
from typing import Any

import numpy as np

_RESIZES = ("Resize", "LongestMaxSize", "SmallestMaxSize")
_SET_BY_CALLS = ("params", "_images_was_list", "_masks_was_list")
_OTHER_TARGETS = {"images", "masks", "volume", "volumes", "mask3d", "masks3d", "bboxes", "keypoints"}


def stand_in_for(function: FunctionType) -> Any:
    """Any other function is given back."""
    is_compose = (function.__module__, function.__qualname__) == ("albumentations.core.composition", "Compose.__call__")
    return _call if is_compose else function


def settings_of(value: Any) -> dict[str, Any] | None:
    """For one of its transforms: the attributes, but for those that each call sets anew."""
    if not any(kind.__name__ == "Serializable" and "albumentations" in kind.__module__ for kind in type(value).__mro__):
        return None
    return {name: each for name, each in vars(value).items() if name not in _SET_BY_CALLS}


def _call(compose: Any, **data: Any) -> Any:
    data = _resized(compose, data)
    return sys.modules["albumentations"].Compose.__call__(compose, **data)


def _resized(compose: Any, data: dict[str, Any]) -> dict[str, Any]:
    library, first = sys.modules["albumentations"], next(iter(compose.transforms), None)
    if first is None or type(compose) is not library.Compose or compose.p < 1 or compose.processors:
        return data
    if type(first) not in [getattr(library, name) for name in _RESIZES] or first.p < 1 or first.deterministic:
        return data
    if isinstance(getattr(first, "max_size", None), list | tuple) or compose.save_applied_params:
        return data
    arrays = {name: each for name, each in data.items() if name in first._key2func and each is not None}
    if "image" not in arrays or any(first._additional_targets.get(name, name) in _OTHER_TARGETS for name in arrays):
        return data
    if any(type(each) is not np.ndarray or each.shape[:2] != arrays["image"].shape[:2] for each in arrays.values()):
        return data
    params = first.update_transform_params(params={}, data=data)
    return first.apply_with_params(params | first.get_params_dependent_on_data(params, data), **data)
