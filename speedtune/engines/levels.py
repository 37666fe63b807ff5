"""Kernels that map each uint8 value of a channel to another, as `Image.point` and `ImageOps` do."""

from speedtune.engines.arithmetic import ints, low_bytes, where
from speedtune.engines.memory import Image, f64, i32, kernel, put, put_i32, put_u8, u8, u8x32


@kernel
def posterize(source: Image, result: Image, mask: int) -> None:
    for y in range(source[2]):
        for x in range(0, source[1] * source[3], 32):
            put(result[0] + y * result[4] + x, u8x32(source[0] + y * source[4] + x) & mask)


@kernel
def solarize(source: Image, result: Image, threshold: int) -> None:
    for y in range(source[2]):
        for x in range(0, source[1] * source[3], 32):
            values = ints(u8x32(source[0] + y * source[4] + x))
            put(result[0] + y * result[4] + x, low_bytes(where(values < threshold, values, 255 - values)))


@kernel
def _apply(source: Image, result: Image, table: int) -> None:
    address, width, height, channels, stride = source
    for y in range(height):
        row, out = address + y * stride, result[0] + y * result[4]
        if channels == 1:
            for x in range(width):
                put_u8(out + x, u8(table + u8(row + x)))
            continue
        for x in range(0, 3 * width, 3):
            red, green, blue = (
                u8(table + u8(row + x)),
                u8(table + 256 + u8(row + x + 1)),
                u8(table + 512 + u8(row + x + 2)),
            )
            put_i32(out + x, red | green << 8 | blue << 16)


@kernel
def look_up(source: Image, result: Image, parameters: int, table: int) -> None:
    for level in range(256 * source[3]):
        put_u8(table + level, int(f64(parameters + 8 * level)))
    _apply(source, result, table)


@kernel
def _count(source: Image, counts: int) -> None:
    address, width, height, channels, stride = source
    for level in range(256 * channels):
        put_i32(counts + 4 * level, 0)
    for y in range(height):
        for x in range(width):
            pixel = address + y * stride + x * channels
            red = counts + 4 * u8(pixel)
            put_i32(red, i32(red) + 1)
            if channels == 3:
                green, blue = counts + 1024 + 4 * u8(pixel + 1), counts + 2048 + 4 * u8(pixel + 2)
                put_i32(green, i32(green) + 1)
                put_i32(blue, i32(blue) + 1)


@kernel
def stretch(source: Image, result: Image, equalizes: bool, work: int) -> None:
    """Apply `ImageOps.equalize` or `ImageOps.autocontrast`, with their default arguments."""
    _count(source, work + 1024)
    for channel in range(source[3]):
        counts, low, high = work + 1024 * (channel + 1), 0, 255
        while not i32(counts + 4 * low):
            low += 1
        while not i32(counts + 4 * high):
            high -= 1
        step = (source[1] * source[2] - i32(counts + 4 * high)) // 255
        below, scale = step // 2, 255.0 / max(1, high - low)
        for level in range(256):
            mapped = level
            if equalizes and step:
                mapped, below = below // step, below + i32(counts + 4 * level)
            elif not equalizes and high > low:
                mapped = int(level * scale + -low * scale)
            put_u8(work + 256 * channel + level, min(max(mapped, 0), 255))
    _apply(source, result, work)
