"""Run a list of transforms, and fuse the known ones that turn an image into a normalised, erased tensor."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch.nn.modules import module as modules

from speedtune.fastpath.draws import torch_is_plain
from speedtune.fastpath.forms import IMAGES
from speedtune.fastpath.images import pixels_of
from speedtune.fastpath.scope import Scope
from speedtune.fastpath.targets import all_stock
from speedtune.fastpath.tensors import Plan, deliver

Planner = Callable[[Scope, Any, Any], Any]
"""Given a step and the image or plan so far, it returns the one after the step, or None before it has drawn."""
V2_METHODS = ("forward", "transform", "make_params", "check_inputs", "_call_kernel")


@dataclass(frozen=True)
class KnownStep:
    plan: Planner
    is_stock: Callable[[], bool]
    feature: str


_KNOWN: dict[tuple[str, str], KnownStep] = {}
_METHODS = frozenset({"forward", "transform", "make_params", "get_params", "_erase", "_call_kernel", "check_inputs"})


def know(target: str, planner: Planner, methods: Iterable[str], *skips: str, feature: str = "to_tensor") -> None:
    """Say how the class `module:name` is planned. A subclass of it is the user's code."""
    module, _, name = target.partition(":")
    is_stock = all_stock(*(f"{target}.{method}" for method in methods), *skips)
    _KNOWN[module, name] = KnownStep(planner, is_stock, feature)


def start(scope: Scope, step: Any, image: Any, settings: Hashable) -> Plan | None:
    """Plan a step that turns an image into a tensor."""
    if type(image) is Plan or (pixels := pixels_of(scope, image, copies=True)) is None or min(pixels.size) < 2:
        return None
    form = IMAGES[pixels.mode].then(settings, step)
    return Plan(pixels, form) if form else None


def follow(plan: Any, step: Any, *settings: Hashable) -> Plan | None:
    """Plan a step that works on each value by itself, and depends on nothing but `settings`."""
    if type(plan) is not Plan or plan.erasures:
        return None
    form = plan.form.then((type(step), *settings), step)
    return Plan(plan.pixels, form) if form else None


def _is_watched(step: Any) -> bool:
    """Return whether the user has put a hook or a method of their own on a step."""
    own = vars(step)
    if own.get("_forward_hooks") or own.get("_forward_pre_hooks") or own.get("_compiled_call_impl"):
        return True
    is_hooked = isinstance(step, torch.nn.Module) and (
        modules._global_forward_hooks or modules._global_forward_pre_hooks
    )
    return bool(is_hooked) or not _METHODS.isdisjoint(own)


def run_steps(scope: Scope, steps: Iterable[Any], value: Any, caller: FrameType, apply: Callable[..., Any]) -> Any:
    """Return what applying each step in turn gives. Any step that is not known goes to `apply`."""
    is_plain = False
    for step in steps:
        kind = type(step)
        known = _KNOWN.get((kind.__module__, kind.__qualname__))
        if known and known.feature not in scope.off and known.is_stock() and not _is_watched(step):
            is_plain = is_plain or torch_is_plain()
            if is_plain and (planned := known.plan(scope, step, value)) is not None:
                scope.counts[known.feature] += type(value) is not Plan
                value = planned
                continue
        if type(value) is Plan:
            value = value.tensor()
        value, is_plain = apply(step, value), False
    return deliver(scope, value, caller) if type(value) is Plan else value
