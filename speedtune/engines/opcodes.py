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
"""It goes from RGB to L, or from L to RGB."""
LOOK_UP = 6
"""The parameters are 256 levels for each channel."""
POSTERIZE, SOLARIZE, AUTOCONTRAST, EQUALIZE = 7, 8, 9, 10
"""The first takes a bit mask, and the second the first level to invert."""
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
"""It does nothing, so that the programs of a batch can have one length."""

BORDERS = ("edge", "reflect", "symmetric")
NEAREST, LANCZOS, BILINEAR, BICUBIC, BOX = range(5)
"""These have Pillow's numbers."""

FUSES, WRAPS = 1, 2
"""Builds of torch differ in whether `uniform_` fuses its multiply and add, and turns its upper bound into the lower."""


def packed(red: int, green: int = 0, blue: int = 0) -> int:
    """Return a fill colour as one parameter."""
    return red | green << 8 | blue << 16
