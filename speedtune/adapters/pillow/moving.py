"""Fast paths for the Pillow calls that move pixels: copies, crops, padding, flips, resizing and affine warps."""

from collections import Counter
from typing import Any

import numpy as np
from PIL import Image

from speedtune.engines import opcodes
from speedtune.fastpath.decoding import Encoded
from speedtune.fastpath.images import copied_info, fits, lazy_image, pixels_of
from speedtune.fastpath.patches import Patch
from speedtune.fastpath.pixels import Pixels, Resized
from speedtune.fastpath.scope import Scope

_FIXED_POINT_RANGE = 32000
_MOST_ASPECT = 100
"""Some Pillow releases use another resize algorithm when height exceeds width by more than this factor."""
_RESAMPLING = (opcodes.NEAREST, opcodes.LANCZOS, opcodes.BILINEAR, opcodes.BICUBIC, opcodes.BOX)
_shorter_sides: Counter[int | None] = Counter()
"""This counts how often whole images have been resized to each shorter side. The key None holds the total."""


def _are_whole(values: Any, count: int) -> bool:
    if type(values) not in (tuple, list) or len(values) != count:
        return False
    return all(type(value) is int or isinstance(value, np.integer) for value in values)


def _are_real(values: Any) -> bool:
    return all(isinstance(value, int | float | np.integer | np.floating) and -1e9 < value < 1e9 for value in values)


def _fill(colour: Any, mode: str) -> int | None:
    """Return a colour packed for the kernels, or None if it is in a format that only Pillow handles."""
    if colour is None or (type(colour) is int and colour == 0):
        return 0
    levels = (colour,) if type(colour) is int else colour
    if type(levels) is not tuple or not _are_whole(levels, len(mode)) or not 0 <= min(levels) <= max(levels) <= 255:
        return None
    return opcodes.packed(*map(int, levels))


def _copy(scope: Scope, self: Any) -> Any:
    if (pixels := pixels_of(scope, self)) is None:
        return NotImplemented
    return lazy_image(pixels, copied_info(self))


def _crop(scope: Scope, self: Any, box: Any) -> Any:
    if scope.kit is None or type(box) not in (tuple, list) or (pixels := pixels_of(scope, self)) is None:
        return NotImplemented
    left, top, right, bottom = box
    if not (type(left) is type(top) is type(right) is type(bottom) is int):
        if not _are_real(box):
            return NotImplemented
        left, top, right, bottom = (int(round(edge)) for edge in box)  # noqa: RUF046, for NumPy's numbers
    size, limit = (right - left, bottom - top), Image.MAX_IMAGE_PIXELS
    if not fits(size) or abs(left) + abs(top) > 2**24 or (limit is not None and size[0] * size[1] > limit):
        return NotImplemented
    program = (opcodes.CROP, 3, *size, len(pixels.mode), left, top, 0)
    made = pixels.then("crop", pixels.mode, size, program, _CROP.original, (left, top, right, bottom))
    if pixels.feature == "crop" and min(left, top, pixels.size[0] - right, pixels.size[1] - bottom) >= 0:
        _merge_crops(pixels, made, left, top)
    return lazy_image(made, copied_info(self))


def _merge_crops(outer: Pixels, inner: Pixels, left: int, top: int) -> None:
    """Make a crop of a padded image one op, so that the padding which it leaves out is never written."""
    before = outer.parent
    if before and before.source is outer.source and outer.program[: len(before.program)] == before.program:
        *_, channels, x, y, colour = outer.program
        inner.program = (*before.program, opcodes.CROP, 3, *inner.size, channels, x + left, y + top, colour)
        inner.extent = max(before.extent[0], inner.size[0]), max(before.extent[1], inner.size[1])


def _expand(scope: Scope, image: Any, border: Any, fill: Any) -> Any:
    edges = (
        (border,) * 4 if type(border) is int else border * 2 if type(border) is tuple and len(border) == 2 else border
    )
    if scope.kit is None or type(edges) is not tuple or not _are_whole(edges, 4) or fill is None:
        return NotImplemented
    if (pixels := pixels_of(scope, image)) is None or (colour := _fill(fill, pixels.mode)) is None:
        return NotImplemented
    left, top, right, bottom = map(int, edges)
    size = (left + pixels.size[0] + right, top + pixels.size[1] + bottom)
    if not fits(size) or abs(left) + abs(top) > 2**24:
        return NotImplemented
    program = (opcodes.CROP, 3, *size, len(pixels.mode), -left, -top, colour)
    return lazy_image(pixels.then("crop", pixels.mode, size, program, _EXPAND.original, border, fill), {})


def _transpose(scope: Scope, self: Any, method: Any) -> Any:
    if scope.kit is None or not isinstance(method, int) or not 0 <= method <= 6:
        return NotImplemented
    if (pixels := pixels_of(scope, self)) is None:
        return NotImplemented
    size = pixels.size if method in (0, 1, 3) else (pixels.size[1], pixels.size[0])
    program = (opcodes.TRANSPOSE, 1, *size, len(pixels.mode), int(method))
    made = pixels.then("transpose", pixels.mode, size, program, _TRANSPOSE.original, method)
    return lazy_image(made, copied_info(self))


def _resize(scope: Scope, self: Any, size: Any, resample: Any, box: Any, reducing_gap: Any) -> Any:
    method = opcodes.BICUBIC if resample is None else resample
    if scope.kit is None or box is not None or reducing_gap is not None or not _are_whole(size, 2):
        return NotImplemented
    new_width, new_height = size = int(size[0]), int(size[1])
    if not isinstance(method, int) or method not in _RESAMPLING or not fits(size):
        return NotImplemented
    if (pixels := pixels_of(scope, self, copies=method != opcodes.NEAREST)) is None:
        return NotImplemented
    (width, height), channels, method = pixels.size, len(pixels.mode), int(method)
    if size == pixels.size:
        return lazy_image(pixels, copied_info(self))
    if height > _MOST_ASPECT * width or not fits((max(width, new_width), max(height, new_height))):
        return NotImplemented
    program: tuple[float, ...]
    if method == opcodes.NEAREST:
        program = (opcodes.AFFINE, 8, *size, channels, method, width / new_width, 0, 0, 0, height / new_height, 0, 0)
    else:
        is_down_first = scope.kit.facts.is_down_first(width - new_width, height - new_height)
        across = (opcodes.RESIZE_ACROSS, 1, new_width, new_height if is_down_first else height, channels, method)
        down = (opcodes.RESIZE_DOWN, 1, width if is_down_first else new_width, new_height, channels, method)
        passes = across * (new_width != width), down * (new_height != height)
        program = passes[1] + passes[0] if is_down_first else passes[0] + passes[1]
    made = pixels.then("resize", pixels.mode, size, program, _RESIZE.original, size, method)
    if scope.cache and type(pixels.source) is Encoded and pixels.is_whole and new_width * new_height < width * height:
        _shorter_sides.update((None, min(size)))
        is_usual = _shorter_sides[min(size)] >= max(3, _shorter_sides[None] / 4)
        made.rebase(Resized(made, is_usual=is_usual))
    return lazy_image(made, copied_info(self))


def _transform(
    scope: Scope, self: Any, size: Any, method: Any, data: Any, resample: Any, fill: Any, fillcolor: Any
) -> Any:
    if scope.kit is None or not isinstance(method, int) or method != Image.Transform.AFFINE:
        return NotImplemented
    if not isinstance(resample, int) or resample not in (opcodes.NEAREST, opcodes.BILINEAR, opcodes.BICUBIC):
        return NotImplemented
    if not _are_whole(size, 2) or type(data) not in (tuple, list) or not _are_real(data[:6]):
        return NotImplemented
    a, b, c, d, e, f = matrix = tuple(map(float, data[:6]))
    width, height = size = int(size[0]), int(size[1])
    reach = max(abs(a) * width + abs(b) * height + abs(c), abs(d) * width + abs(e) * height + abs(f))
    if not fits(size) or reach > _FIXED_POINT_RANGE / 1.5:
        return NotImplemented
    pixels = pixels_of(scope, self, copies=resample != opcodes.NEAREST)
    if pixels is None or (colour := _fill(fillcolor, pixels.mode)) is None:
        return NotImplemented
    program = (opcodes.AFFINE, 8, *size, len(pixels.mode), int(resample), *matrix, colour)
    redo = _TRANSFORM.original, size, method, matrix, resample, 1, fillcolor
    return lazy_image(pixels.then("affine", pixels.mode, size, program, *redo), copied_info(self))


_CROP = Patch("PIL.Image:Image.crop", _crop, "crop", ["PIL.Image:Image._crop", "PIL.Image:_decompression_bomb_check"])
_EXPAND = Patch("PIL.ImageOps:expand", _expand, "crop", ["PIL.Image:new", "PIL.Image:Image.paste"])
_TRANSPOSE = Patch("PIL.Image:Image.transpose", _transpose, "transpose")
_RESIZE = Patch("PIL.Image:Image.resize", _resize, "resize")
_TRANSFORM = Patch("PIL.Image:Image.transform", _transform, "affine", ["PIL.Image:new"])
PATCHES = [Patch("PIL.Image:Image.copy", _copy, None), _CROP, _EXPAND, _TRANSPOSE, _RESIZE, _TRANSFORM]
