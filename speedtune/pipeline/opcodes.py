"""Instructions as rows of numbers, so that each sample of a batch can have its own. A row begins with its opcode.

| Opcode | Then |
| --- | --- |
| WINDOW | height, width, top, left, border, the fill's red, green and blue |
| SCALE | height, width, filter, and zeros or the top, left, height and width to resample |
| MIRROR | axis |
| ERASE | top, left, height, width, red, green, blue, and which data to write instead, or -1. On floats, at the end |
| FILL | top, left, height, width, red, green, blue |
| WARP | height, width, filter, style, the fill's red, green and blue, and Pillow's eight perspective coefficients |
| BRIGHTNESS, CONTRAST, SATURATION, SHARPNESS, HUE | factor, style |
| GRAY, AUTOCONTRAST, EQUALIZE | 0, style |
| POSTERIZE, SOLARIZE | bits or threshold, style |
| TABLE | which data to look values up in |
| CHANNELS | how many. Gray is repeated, and of RGB the first is kept |
| BLUR | sigma across and down, and the kernel's width and height. As in torchvision |
| BOX_BLUR | sigma across and down. As in Pillow |
"""

from typing import Any

import numpy as np

Row = tuple[float, ...]

WIDTH = 16
NOTHING, ERASE, WINDOW, SCALE, MIRROR, WARP, FILL, CHANNELS, TABLE, BLUR, BOX_BLUR = range(11)
BRIGHTNESS, CONTRAST, SATURATION, SHARPNESS, HUE, GRAY, AUTOCONTRAST, EQUALIZE, POSTERIZE, SOLARIZE = range(11, 21)
NAMES = (
    *("nothing", "erasing", "crop", "resize", "flip", "warp", "erasing", "channels", "table", "blur", "blur"),
    *("brightness", "contrast", "saturation", "sharpness", "hue", "gray", "autocontrast", "equalize", "posterize"),
    "solarize",
)

BORDERS = ("constant", "edge", "reflect", "symmetric")
CONSTANT, EDGE, REFLECT, SYMMETRIC = range(4)
FILTERS = ("bilinear", "bicubic", "lanczos", "box", "nearest", "nearest corner")
"""The last is torch's `nearest`, which goes by a pixel's corner and not by its centre."""
BILINEAR, BICUBIC, LANCZOS, BOX, NEAREST, NEAREST_CORNER = range(6)
PILLOW, BYTES, FLOATS = range(3)
"""Styles: whose arithmetic to follow. torchvision has its own for tensors, and does not round floats down."""
NO_FILL = -1
"""As a warp's red. Tensors then fade to black at their edge, and are not blended with a fill."""


def rows_of(count: int, *columns: Any) -> np.ndarray:
    """One row for each of `count` samples. A column is a number, or an array with one for each."""
    table = np.zeros((count, 1, WIDTH))
    for place, column in enumerate(columns):
        table[:, 0, place] = column
    return table
