"""Run a list of transforms, and fuse the known ones that turn an image into a normalised, erased tensor."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from speedtune.fastpath.forms import IMAGES
from speedtune.fastpath.images import pixels_of
from speedtune.fastpath.scope import Scope
from speedtune.fastpath.tensors import Recipe, deliver
from speedtune.system.targets import all_stock, is_customised
from speedtune.system.torch_internals import torch_is_plain

StepHandler = Callable[[Scope, Any, Any], Any]
"""A handler applies a step to an image or recipe and returns the result. It may decline with None before any draw."""


@dataclass(frozen=True)
class KnownStep:
    handler: StepHandler
    is_stock: Callable[[], bool]
    feature: str


_KNOWN: dict[tuple[str, str], KnownStep] = {}


def know(target: str, handler: StepHandler, methods: Iterable[str], *skips: str, feature: str = "to_tensor") -> None:
    """Register the handler of the transform class `module:name`. A subclass of it counts as the user's code."""
    module, _, name = target.partition(":")
    is_stock = all_stock(*(f"{target}.{method}" for method in methods), *skips)
    _KNOWN[module, name] = KnownStep(handler, is_stock, feature)


def start(scope: Scope, step: Any, image: Any, settings: Hashable) -> Recipe | None:
    """Start a recipe with a step that converts an image to a tensor, or return None if it cannot be fused."""
    if type(image) is Recipe or (pixels := pixels_of(scope, image, copies=True)) is None or min(pixels.size) < 2:
        return None
    form = IMAGES[pixels.mode].then(settings, step)
    return Recipe(pixels, form) if form else None


def follow(recipe: Any, step: Any, *settings: Hashable) -> Recipe | None:
    """Extend a recipe with an element-wise step that depends only on `settings`, or return None if that fails."""
    if type(recipe) is not Recipe or recipe.erasures:
        return None
    form = recipe.form.then((type(step), *settings), step)
    return Recipe(recipe.pixels, form) if form else None


def known_step(scope: Scope, step: Any) -> KnownStep | None:
    known = _KNOWN.get((type(step).__module__, type(step).__qualname__))
    return known if known and known.feature not in scope.off and known.is_stock() and not is_customised(step) else None


def run_steps(scope: Scope, steps: Iterable[Any], value: Any, caller: FrameType, apply: Callable[..., Any]) -> Any:
    """Apply the steps in order, fusing the registered ones. Any other step is run by `apply`."""
    is_plain = False
    for step in steps:
        if known := known_step(scope, step):
            is_plain = is_plain or torch_is_plain()
            if is_plain and (result := known.handler(scope, step, value)) is not None:
                scope.counts[known.feature] += type(value) is not Recipe
                value = result
                continue
        if type(value) is Recipe:
            value = value.tensor()
        value, is_plain = apply(step, value), False
    return deliver(scope, value, caller) if type(value) is Recipe else value
