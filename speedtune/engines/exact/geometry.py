"""Move pixels without changing them: crops, padding, flips and quarter turns."""

from speedtune.engines.compiled.simd import shuffler
from speedtune.engines.exact.memory import Image, clamp, copy, i32, kernel, put, put_pixel, u8x16

_FLIP_LEFT_RIGHT, _FLIP_TOP_BOTTOM, _ROTATE_90, _ROTATE_180, _ROTATE_270, _TRANSPOSE, _TRANSVERSE = range(7)
_mirror_rgb = shuffler([3 * (4 - lane // 3) + lane % 3 for lane in range(15)] + [0])
_mirror_grey = shuffler(range(15, -1, -1))


@kernel
def pad(source: Image, result: Image, left: int, top: int, fill: int) -> None:
    """Crop a box that reaches outside the image."""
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


@kernel
def transpose(source: Image, result: Image, method: int) -> None:
    """Flip or turn an image as `Image.transpose` does."""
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
