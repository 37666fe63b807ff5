"""Fast paths for the PIL image ops that torchvision computes in NumPy or torch: hue, channels, greyscale and blur."""

import sys
from typing import Any

import torch

from speedtune.adapters.pillow.recolouring import converted, recoloured
from speedtune.engines import opcodes
from speedtune.fastpath.drawing import is_number
from speedtune.fastpath.images import lazy_image, pixels_of
from speedtune.fastpath.patches import Patch
from speedtune.fastpath.scope import Scope
from speedtune.system.torch_internals import torch_is_plain

_ON_PILLOW, _ON_TENSORS = "torchvision.transforms._functional_pil", "torchvision.transforms._functional_tensor"
_V1, _V2 = "torchvision.transforms.functional", "torchvision.transforms.v2.functional._misc"
_WIDEST_KERNEL = 51


def _adjust_hue(scope: Scope, img: Any, hue_factor: Any) -> Any:
    if scope.kit is None or not is_number(hue_factor) or abs(hue_factor) > 0.5 or img.mode != "RGB":
        return NotImplemented
    if (pixels := pixels_of(scope, img, copies=True)) is None:
        return NotImplemented
    return lazy_image(
        recoloured(pixels, "hue", opcodes.HUE, (int(hue_factor * 255) % 256,), _HUE.original, hue_factor), {}
    )


def _to_grayscale(scope: Scope, img: Any, num_output_channels: Any) -> Any:
    if scope.kit is None or num_output_channels != 3 or (pixels := pixels_of(scope, img)) is None:
        return NotImplemented
    return lazy_image(converted(converted(pixels, "L"), "RGB"), {})


def _permute(scope: Scope, image: Any, permutation: Any) -> Any:
    order = permutation.tolist() if type(permutation) is torch.Tensor else permutation
    if scope.kit is None or list(map(type, order)) != [int] * 3 or not {0, 1, 2}.issuperset(order):
        return NotImplemented
    if image.mode != "RGB" or (pixels := pixels_of(scope, image, copies=True)) is None:
        return NotImplemented
    return lazy_image(recoloured(pixels, "permute", opcodes.PERMUTE, tuple(order), _PERMUTE.original, list(order)), {})


def _convolves_as_probed() -> bool:
    """Return whether torch would convolve through oneDNN, in full float32."""
    backend: Any = torch.backends.mkldnn
    precision = getattr(getattr(backend, "conv", None), "fp32_precision", "none")
    return (
        backend.enabled and precision in ("none", "ieee") and not torch.is_autocast_enabled("cpu") and torch_is_plain()
    )


def _blurred(scope: Scope, patch: Patch, module: str, image: Any, kernel_size: Any, sigma: Any) -> Any:
    sides = [kernel_size] * 2 if type(kernel_size) is int else kernel_size
    sigmas = [float(sigma)] * 2 if is_number(sigma) else sigma
    if scope.kit is None or any(type(pair) not in (tuple, list) or len(pair) != 2 for pair in (sides, sigmas)):
        return NotImplemented
    if not all(type(side) is int and side % 2 and 3 <= side <= _WIDEST_KERNEL for side in sides):
        return NotImplemented
    if not all(is_number(each) and each > 1e-3 for each in sigmas) or not _convolves_as_probed():
        return NotImplemented
    pixels = pixels_of(scope, image, copies=True) if getattr(image, "mode", None) == "RGB" else None
    if pixels is None or any(side >= length for side, length in zip(sides, pixels.size, strict=True)):
        return NotImplemented
    weigh, cpu = sys.modules[module]._get_gaussian_kernel1d, torch.device("cpu")
    across = weigh(sides[0], sigmas[0], torch.float32, cpu).tolist()
    is_round = sides[0] == sides[1] and sigmas[0] == sigmas[1]
    down = across if is_round else weigh(sides[1], sigmas[1], torch.float32, cpu).tolist()
    redo = patch.original, list(sides), list(sigmas)
    return lazy_image(recoloured(pixels, "blur", opcodes.BLUR, (*sides, *across, *down), *redo), {})


def _blur(scope: Scope, img: Any, kernel_size: Any, sigma: Any) -> Any:
    return _blurred(scope, _BLUR, _ON_TENSORS, img, kernel_size, sigma)


def _blur_v2(scope: Scope, image: Any, kernel_size: Any, sigma: Any) -> Any:
    return _blurred(scope, _BLUR_V2, _V2, image, kernel_size, sigma)


def _blurring(module: str, *names: str) -> list[str]:
    return [f"{module}:{name}" for name in ("_get_gaussian_kernel1d", "_get_gaussian_kernel2d", *names)]


_CONVERTING = ["PIL.Image:Image.convert", "PIL.Image:fromarray"]
_HUE = Patch(f"{_ON_PILLOW}:adjust_hue", _adjust_hue, "hue", [*_CONVERTING, "PIL.Image:merge", "PIL.Image:Image.split"])
_BLUR = Patch(
    f"{_V1}:gaussian_blur",
    _blur,
    "blur",
    [*_blurring(_ON_TENSORS, "gaussian_blur"), f"{_V1}:pil_to_tensor", f"{_V1}:to_pil_image"],
)
_BLUR_V2 = Patch(f"{_V2}:_gaussian_blur_image_pil", _blur_v2, "blur", _blurring(_V2, "gaussian_blur_image"))
_COLOUR = "torchvision.transforms.v2.functional._color"
_PERMUTING = [f"{_COLOUR}:{name}" for name in ("pil_to_tensor", "permute_channels_image", "to_pil_image")]
_PERMUTE = Patch(f"{_COLOUR}:_permute_channels_image_pil", _permute, "permute", _PERMUTING)
PATCHES = [_HUE, _PERMUTE, _BLUR, _BLUR_V2, Patch(f"{_ON_PILLOW}:to_grayscale", _to_grayscale, "convert", _CONVERTING)]
