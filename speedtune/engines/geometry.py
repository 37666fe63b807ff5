"""Move pixels without changing them: crops, padding, flips and quarter turns."""

from speedtune.engines.memory import Image, clamp, copy, i32, inlined, kernel, put, put_pixel, u8x16
from speedtune.engines.simd import shuffler

_FLIP_LEFT_RIGHT, _FLIP_TOP_BOTTOM, _ROTATE_90, _ROTATE_180, _ROTATE_270, _TRANSPOSE, _TRANSVERSE = range(7)
_EDGE, _REFLECT = 0, 1
_mirror_rgb = shuffler([3 * (4 - lane // 3) + lane % 3 for lane in range(15)] + [0])
_mirror_grey = shuffler(range(15, -1, -1))


@kernel
def pad(source: Image, result: Image, left: int, top: int, fill: int) -> None:
    """Crop a box that reaches outside the image, and fill the outside with a constant colour."""
    address, width, height, channels, stride = source
    first, last = clamp(-left, 0, result[1]), clamp(width - left, 0, result[1])
    for y in range(result[2]):
        row = result[0] + y * result[4]
        is_inside = 0 <= y + top < height and first < last
        for x in range(first if is_inside else 0):
            put_pixel(row + x * channels, fill, channels)
        if is_inside:
            start = address + (y + top) * stride + (first + left) * channels
            copy(row + first * channels, start, (last - first) * channels)
        for x in range(last if is_inside else 0, result[1]):
            put_pixel(row + x * channels, fill, channels)


@inlined
def _folded(at: int, length: int, border: int) -> int:
    """Return the position inside an image whose pixel `numpy.pad` repeats at position `at`."""
    if border == _EDGE or length == 1:
        return clamp(at, 0, length - 1)
    period = 2 * length - (2 if border == _REFLECT else 0)
    at %= period
    return at if at < length else period - at - (0 if border == _REFLECT else 1)


@kernel
def extend(source: Image, result: Image, left: int, top: int, border: int) -> None:
    """Crop a box that reaches outside the image, and fill the outside by edge, reflect or symmetric padding."""
    address, width, height, channels, stride = source
    first, last = clamp(-left, 0, result[1]), clamp(width - left, 0, result[1])
    for y in range(result[2]):
        row, start = result[0] + y * result[4], address + _folded(y + top, height, border) * stride
        for x in range(first):
            put_pixel(row + x * channels, i32(start + _folded(x + left, width, border) * channels), channels)
        copy(row + first * channels, start + (first + left) * channels, max(0, last - first) * channels)
        for x in range(max(first, last), result[1]):
            put_pixel(row + x * channels, i32(start + _folded(x + left, width, border) * channels), channels)


@kernel
def transpose(source: Image, result: Image, method: int) -> None:
    """Flip or rotate an image as `Image.transpose` does."""
    origin, width, height, channels, stride = source
    across, down = channels, stride
    if method in (_FLIP_LEFT_RIGHT, _ROTATE_90, _ROTATE_180, _TRANSVERSE):
        origin, across = origin + (width - 1) * channels, -channels
    if method in (_FLIP_TOP_BOTTOM, _ROTATE_180, _ROTATE_270, _TRANSVERSE):
        origin, down = origin + (height - 1) * stride, -stride
    is_turned = method in (_ROTATE_90, _ROTATE_270, _TRANSPOSE, _TRANSVERSE)
    if is_turned:
        across, down = down, across
    for y in range(result[2]):
        row, start, done = result[0] + y * result[4], origin + y * down, 0
        if not is_turned and across > 0:
            copy(row, start, width * channels)
            continue
        while not is_turned and channels == 3 and done + 5 <= width:
            put(row + 3 * done, _mirror_rgb(u8x16(start - 3 * (done + 4))))
            done += 5
        while not is_turned and channels == 1 and done + 16 <= width:
            put(row + done, _mirror_grey(u8x16(start - done - 15)))
            done += 16
        for x in range(done, result[1]):
            put_pixel(row + x * channels, i32(start + x * across), channels)
