"""Fast paths for torchvision's random transforms, which draw the same numbers from the same generator.

Each validates all of its settings before its first draw, since a draw cannot be undone. The image is then transformed
by torchvision's own functions.
"""

import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from PIL import Image
from torchvision import transforms
from torchvision.transforms import autoaugment, functional

from speedtune.engines.draws import as_float32, logarithms
from speedtune.fastpath.drawing import draws_of, is_number, is_range
from speedtune.fastpath.patches import CALLER_DEPTH, Patch
from speedtune.fastpath.scope import Scope
from speedtune.system.torch_internals import torch_is_plain

_V1, _POLICIES = "torchvision.transforms.transforms", "torchvision.transforms.autoaugment"
_V2 = "torchvision.transforms.v2._geometry"
_MEASURING = ["torchvision.transforms.functional:get_dimensions", "PIL.Image:Image.getbands"]


def _size(image: Any) -> tuple[int, int] | None:
    """Return the width and height of an image whose class is not the user's."""
    if type(image) is Image.Image or (isinstance(image, Image.Image) and type(image).__module__.startswith("PIL.")):
        return image.size
    return (image.shape[-1], image.shape[-2]) if type(image) is torch.Tensor and image.ndim >= 3 else None


def are_proportions(scale: Any, ratio: Any) -> bool:
    return is_range(scale) and is_range(ratio) and 0 <= scale[0] <= scale[1] < 1e6 and 1e-6 < ratio[0] <= ratio[1] < 1e6


def _resized_crop(scope: Scope, img: Any, scale: Any, ratio: Any) -> Any:
    size, draws = _size(img), draws_of(scope)
    if not (draws and size and 0 < min(size) <= max(size) < 2**24 and are_proportions(scale, ratio)):
        return NotImplemented
    return draws.box(size, scale, ratio, logarithms(*ratio))


def _resized_crop_v2(scope: Scope, self: Any, flat_inputs: Any) -> Any:
    size, draws = _size(flat_inputs[0]) if len(flat_inputs) == 1 else None, draws_of(scope)
    if not (draws and size and 0 < min(size) <= max(size) < 2**24 and type(self).__module__ == _V2):
        return NotImplemented
    if not (are_proportions(self.scale, self.ratio) and is_range(log_ratio := self._log_ratio.tolist())):
        return NotImplemented
    return dict(
        zip(("top", "left", "height", "width"), draws.box(size, self.scale, self.ratio, log_ratio), strict=True)
    )


def _crop(scope: Scope, img: Any, output_size: Any) -> Any:
    size, draws = _size(img), draws_of(scope)
    if not (draws and size and type(output_size) in (tuple, list) and list(map(type, output_size)) == [int, int]):
        return NotImplemented
    (width, height), (down, across) = size, output_size
    if not (0 <= across <= width < 2**24 and 0 <= down <= height < 2**24) or (across, down) == size:
        return NotImplemented
    return draws.below(height - down + 1), draws.below(width - across + 1), down, across


def _chance(scope: Scope, transform: Any) -> tuple[float, float] | None:
    """Draw a number, and return it with the transform's `p` in float32, or return None without drawing."""
    probability, draws = vars(transform).get("p"), draws_of(scope)
    is_plain = is_number(probability) and type(transform).__module__ == _V1
    return (draws.rand(), as_float32(probability)) if draws and is_plain else None


def _flip(name: str) -> Callable[..., Any]:
    def forward(scope: Scope, self: Any, img: Any) -> Any:
        if (chance := _chance(scope, self)) is None:
            return NotImplemented
        return getattr(functional, name)(img) if chance[0] < chance[1] else img

    return forward


def _grayscale(scope: Scope, self: Any, img: Any) -> Any:
    if type(img) is not Image.Image or (chance := _chance(scope, self)) is None:
        return NotImplemented
    return functional.rgb_to_grayscale(img, num_output_channels=len(img.getbands())) if chance[0] < chance[1] else img


def _apply(scope: Scope, self: Any, img: Any) -> Any:
    if (chance := _chance(scope, self)) is None:
        return NotImplemented
    for step in self.transforms if chance[0] <= chance[1] else ():
        img = step(img)
    return img


def _angle(scope: Scope, degrees: Any) -> Any:
    return draws.uniform(*degrees) if is_range(degrees) and (draws := draws_of(scope)) else NotImplemented


def _sigma(scope: Scope, sigma_min: Any, sigma_max: Any) -> Any:
    return _angle(scope, (sigma_min, sigma_max))


def _jitter(scope: Scope, self: Any, img: Any) -> Any:
    if type(self) is not transforms.ColorJitter or "get_params" in vars(self) or not (draws := draws_of(scope)):
        return NotImplemented
    ranges = self.brightness, self.contrast, self.saturation, self.hue
    if not all(bounds is None or is_range(bounds) for bounds in ranges):
        return NotImplemented
    order, factors = draws.order(4), [bounds and draws.uniform(*bounds) for bounds in ranges]
    for index in order:
        if factors[index] is not None:
            name = ("adjust_brightness", "adjust_contrast", "adjust_saturation", "adjust_hue")[index]
            img = getattr(functional, name)(img, factors[index])
    return img


@lru_cache(256)
def _magnitudes(patch: Patch, *settings: Any) -> dict[str, Any]:
    return patch.original(None, *settings)


@lru_cache(256)
def _listed_magnitudes(height: int, width: int) -> dict[str, tuple[Any, bool]]:
    space = autoaugment.AutoAugment._augmentation_space(None, 10, (height, width))
    return {name: (magnitudes.tolist(), is_signed) for name, (magnitudes, is_signed) in space.items()}


def _auto_augment(scope: Scope, self: Any, img: Any) -> Any:
    is_plain = type(self) is transforms.AutoAugment and vars(self).keys().isdisjoint(
        ("get_params", "_augmentation_space")
    )
    if not (is_plain and type(img) is Image.Image and (draws := draws_of(scope)) and type(self.policies) is list):
        return NotImplemented
    if not 0 < len(self.policies) < 2**24:
        return NotImplemented
    policy = self.policies[draws.below(len(self.policies))]
    chances, signs = (draws.rand(), draws.rand()), (draws.below(2), draws.below(2))
    space = _listed_magnitudes(img.height, img.width)
    for at, (name, probability, level) in enumerate(policy):
        if chances[at] <= as_float32(probability):
            magnitudes, is_signed = space[name]
            magnitude = 0.0 if level is None else float(magnitudes[level])
            magnitude = -magnitude if is_signed and not signs[at] else magnitude
            img = autoaugment._apply_op(img, name, magnitude, interpolation=self.interpolation, fill=self.fill)
    return img


def _is_called_by_its_own_forward(transform: Any) -> bool:
    """Return whether the caller is torchvision's `forward`, which only reads the magnitudes, so they can be cached."""
    caller = sys._getframe(CALLER_DEPTH + 1).f_globals.get("__name__")
    return type(transform).__module__ == caller == _POLICIES and torch_is_plain()


def _rand_space(scope: Scope, self: Any, num_bins: Any, image_size: Any) -> Any:
    return _magnitudes(_RAND, num_bins, image_size) if _is_called_by_its_own_forward(self) else NotImplemented


def _trivial_space(scope: Scope, self: Any, num_bins: Any) -> Any:
    return _magnitudes(_TRIVIAL, num_bins) if _is_called_by_its_own_forward(self) else NotImplemented


def _drawing(target: str, fast: Callable[..., Any], *skips: str) -> Patch:
    return Patch(target, fast, "draws", skips, has_effects=True)


_RAND = Patch(f"{_POLICIES}:RandAugment._augmentation_space", _rand_space, "draws")
_TRIVIAL = Patch(f"{_POLICIES}:TrivialAugmentWide._augmentation_space", _trivial_space, "draws")
_AUTO = [f"{_POLICIES}:AutoAugment.get_params", f"{_POLICIES}:AutoAugment._augmentation_space"]
PATCHES = [
    _drawing(f"{_V1}:RandomResizedCrop.get_params", _resized_crop, *_MEASURING),
    _drawing(f"{_V2}:RandomResizedCrop.make_params", _resized_crop_v2, f"{_V2}:query_size"),
    _drawing(f"{_V1}:RandomCrop.get_params", _crop, *_MEASURING),
    _drawing(f"{_V1}:RandomHorizontalFlip.forward", _flip("hflip")),
    _drawing(f"{_V1}:RandomVerticalFlip.forward", _flip("vflip")),
    _drawing(f"{_V1}:RandomGrayscale.forward", _grayscale, *_MEASURING),
    _drawing(f"{_V1}:RandomApply.forward", _apply),
    _drawing(f"{_V1}:RandomRotation.get_params", _angle),
    _drawing(f"{_V1}:GaussianBlur.get_params", _sigma),
    _drawing(f"{_V1}:ColorJitter.forward", _jitter, f"{_V1}:ColorJitter.get_params"),
    _drawing(f"{_POLICIES}:AutoAugment.forward", _auto_augment, *_AUTO, *_MEASURING),
    _RAND,
    _TRIVIAL,
]
