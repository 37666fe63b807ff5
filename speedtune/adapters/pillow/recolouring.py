"""Fast paths for the Pillow calls that change values: `convert`, `point`, `ImageOps`, `ImageEnhance`, Gaussian blur."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter

from speedtune.engines import opcodes
from speedtune.fastpath.images import copied_info, lazy_image, pixels_of
from speedtune.fastpath.patches import Patch
from speedtune.fastpath.pixels import Pixels
from speedtune.fastpath.scope import Scope

_MOST_BLUR = 16
"""Above this radius, Pillow's running sums are faster."""
_ENHANCERS = {
    ImageEnhance.Brightness: opcodes.BRIGHTNESS,
    ImageEnhance.Contrast: opcodes.CONTRAST,
    ImageEnhance.Color: opcodes.SATURATION,
    ImageEnhance.Sharpness: opcodes.SHARPNESS,
}


def recoloured(pixels: Pixels, feature: str, code: int, parameters: tuple[float, ...], *redo: Any) -> Pixels:
    """Record an op that keeps the size and the mode."""
    program = (code, len(parameters), *pixels.size, len(pixels.mode), *parameters)
    return pixels.then(feature, pixels.mode, pixels.size, program, *redo)


def converted(pixels: Pixels, mode: str) -> Pixels:
    if mode == pixels.mode:
        return pixels
    return pixels.then(
        "convert", mode, pixels.size, (opcodes.CONVERT, 0, *pixels.size, len(mode)), _CONVERT.original, mode
    )


def _is_real(value: Any) -> bool:
    return isinstance(value, int | float | np.integer | np.floating) and bool(-1e4 < value < 1e4)


def _convert(scope: Scope, self: Any, mode: Any, matrix: Any, dither: Any, palette: Any, colors: Any) -> Any:
    if mode not in ("RGB", "L") or matrix is not None or dither is not None:
        return NotImplemented
    if (pixels := pixels_of(scope, self)) is None or (mode != pixels.mode and scope.kit is None):
        return NotImplemented
    return lazy_image(converted(pixels, mode), copied_info(self))


def _mapped(scope: Scope, image: Any, code: int, parameters: tuple[float, ...], *redo: Any) -> Any:
    if scope.kit is None or (pixels := pixels_of(scope, image)) is None:
        return NotImplemented
    return lazy_image(recoloured(pixels, "levels", code, parameters, *redo), copied_info(image))


def _point(scope: Scope, self: Any, lut: Any, mode: Any) -> Any:
    if type(lut) not in (list, tuple) or mode is not None or len(lut) != 256 * len(self.mode):
        return NotImplemented
    if set(map(type, lut)) != {int} or not 0 <= min(lut) <= max(lut) <= 255:
        return NotImplemented
    return _mapped(scope, self, opcodes.LOOK_UP, table := tuple(lut), _POINT.original, table)


def _autocontrast(scope: Scope, image: Any, cutoff: Any, ignore: Any, mask: Any, preserve_tone: Any) -> Any:
    if cutoff or ignore is not None or mask is not None or preserve_tone:
        return NotImplemented
    return _mapped(scope, image, opcodes.AUTOCONTRAST, (), _AUTOCONTRAST.original)


def _equalize(scope: Scope, image: Any, mask: Any) -> Any:
    return _mapped(scope, image, opcodes.EQUALIZE, (), _EQUALIZE.original) if mask is None else NotImplemented


def _invert(scope: Scope, image: Any) -> Any:
    return _mapped(scope, image, opcodes.SOLARIZE, (0,), _INVERT.original)


def _solarize(scope: Scope, image: Any, threshold: Any) -> Any:
    if not _is_real(threshold):
        return NotImplemented
    return _mapped(scope, image, opcodes.SOLARIZE, (math.ceil(threshold),), _SOLARIZE.original, threshold)


def _posterize(scope: Scope, image: Any, bits: Any) -> Any:
    if type(bits) is not int or not 1 <= bits <= 8:
        return NotImplemented
    return _mapped(scope, image, opcodes.POSTERIZE, (256 - (1 << 8 - bits),), _POSTERIZE.original, bits)


def _filter(scope: Scope, self: Any, filter: Any) -> Any:
    if scope.kit is None or type(filter) is not ImageFilter.GaussianBlur or vars(filter).keys() != {"radius"}:
        return NotImplemented
    radius: Any = filter.radius
    if type(radius) not in (int, float) or not 0.01 < radius <= _MOST_BLUR:
        return NotImplemented
    if (pixels := pixels_of(scope, self, copies=True)) is None:
        return NotImplemented
    redo = _FILTER.original, ImageFilter.GaussianBlur(radius)
    return lazy_image(recoloured(pixels, "box_blur", opcodes.BOX_BLUR, (radius,), *redo), copied_info(self))


def _degenerate(image: Image.Image, kind: Any) -> Image.Image:
    return kind(image).degenerate


def _enhanced(image: Image.Image, kind: Any, factor: float) -> Image.Image:
    return Image.blend(kind(image).degenerate, image, factor)


def _enhancer(kind: Any) -> Callable[..., Any]:
    """Return a fast enhancer `__init__`. It records `degenerate` as the op at factor 0, which `_blend` detects."""
    code = _ENHANCERS[kind]

    def start(scope: Scope, self: Any, image: Any) -> Any:
        if scope.kit is None or (pixels := pixels_of(scope, image)) is None or pixels is not image._im:
            return NotImplemented
        if (code == opcodes.SATURATION and pixels.mode == "L") or (code == opcodes.SHARPNESS and min(pixels.size) < 3):
            return NotImplemented
        info = copied_info(image) if code in (opcodes.SATURATION, opcodes.SHARPNESS) else {}
        self.image = image
        if code == opcodes.SATURATION:
            self.intermediate_mode = "L"
        self.degenerate = lazy_image(recoloured(pixels, "enhance", code, (0,), _degenerate, kind), info)
        pixels.uses -= 1
        return None

    return start


def _blend(scope: Scope, im1: Any, im2: Any, alpha: Any) -> Any:
    if type(im1._im) is not Pixels or type(im2._im) is not Pixels or not _is_real(alpha):
        return NotImplemented
    base, pixels = pixels_of(scope, im1), pixels_of(scope, im2)
    if base is None or pixels is None:
        return NotImplemented
    if base is pixels:
        return lazy_image(pixels, copied_info(im1))
    if base.parent is not pixels or base.redo[0] is not _degenerate:
        return NotImplemented
    kind, factor = base.redo[1], float(alpha)
    made = recoloured(pixels, "enhance", _ENHANCERS[kind], (factor,), _enhanced, kind, factor)
    return lazy_image(made, copied_info(im1))


_TABLES = ["PIL.ImageOps:_lut", "PIL.Image:Image.point", "PIL.Image:Image.histogram"]
_ENHANCING = ["PIL.Image:new", "PIL.Image:Image.convert", "PIL.Image:Image.filter", "PIL.Image:Image.histogram"]
_ENHANCING += ["PIL.Image:blend", "PIL.ImageStat:Stat.__init__", "PIL.ImageFilter:SMOOTH.filter"]

_CONVERT = Patch("PIL.Image:Image.convert", _convert, "convert")
_POINT = Patch("PIL.Image:Image.point", _point, "levels")
_AUTOCONTRAST = Patch("PIL.ImageOps:autocontrast", _autocontrast, "levels", _TABLES)
_EQUALIZE = Patch("PIL.ImageOps:equalize", _equalize, "levels", _TABLES)
_INVERT = Patch("PIL.ImageOps:invert", _invert, "levels", _TABLES)
_SOLARIZE = Patch("PIL.ImageOps:solarize", _solarize, "levels", _TABLES)
_POSTERIZE = Patch("PIL.ImageOps:posterize", _posterize, "levels", _TABLES)
_FILTER = Patch("PIL.Image:Image.filter", _filter, "box_blur", ["PIL.ImageFilter:GaussianBlur.filter"])
PATCHES = [
    *(_CONVERT, _POINT, _AUTOCONTRAST, _EQUALIZE, _INVERT, _SOLARIZE, _POSTERIZE, _FILTER),
    *(
        Patch(f"PIL.ImageEnhance:{kind.__name__}.__init__", _enhancer(kind), "enhance", _ENHANCING)
        for kind in _ENHANCERS
    ),
    Patch("PIL.Image:blend", _blend, "enhance"),
]
