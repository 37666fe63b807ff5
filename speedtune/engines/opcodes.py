"""The program that the kernels run on one image.

A program is a flat sequence of doubles. Each op in it is its code, the number of its parameters, the width, height and
channel count of its result, and then those parameters.
"""

HEADER = 5
SLACK = 64
"""The kernels may read this many bytes past the end of an image."""

CROP = 0
"""The parameters are the left and top edge, which may lie outside the image, and a fill colour."""
TRANSPOSE = 1
"""The parameter is a member of Pillow's `Transpose`."""
RESIZE_ACROSS, RESIZE_DOWN = 2, 3
"""The parameter is a member of Pillow's `Resampling`."""
AFFINE = 4
"""The parameters are a member of Pillow's `Resampling`, the six coefficients, and a fill colour."""
CONVERT = 5
"""This op converts RGB to L, or L to RGB."""
LOOK_UP = 6
"""The parameters are a lookup table of 256 values for each channel."""
POSTERIZE, SOLARIZE, AUTOCONTRAST, EQUALIZE = 7, 8, 9, 10
"""`POSTERIZE` takes a bit mask, and `SOLARIZE` the lowest value to invert. The other two take no parameters."""
BRIGHTNESS, CONTRAST, SATURATION, SHARPNESS = 11, 12, 13, 14
"""The parameter is the factor."""
HUE = 15
"""The parameter is added to each hue byte."""
BOX_BLUR = 16
"""The parameter is the radius of Pillow's `GaussianBlur`."""
BLUR = 17
"""The parameters are the width and height of torchvision's kernel, and then its weights across and down."""

EXTEND = 18
"""The parameters are the left and top edge of a crop that reaches outside the image, and an index in `BORDERS`."""
SKIP = 19
"""This op does nothing. It lets all the programs of a batch have the same length."""

PERMUTE = 20
"""The parameters are the source channels of red, green and blue."""

BORDERS = ("edge", "reflect", "symmetric")
NEAREST, LANCZOS, BILINEAR, BICUBIC, BOX = range(5)
"""These match the values of Pillow's `Resampling`."""

FUSES, WRAPS = 1, 2
"""These flags say whether this torch build's `uniform_` fuses its multiply-add, and wraps `high` around to `low`."""


def packed(red: int, green: int = 0, blue: int = 0) -> int:
    """Return a fill colour as one parameter."""
    return red | green << 8 | blue << 16
