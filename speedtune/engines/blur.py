"""Gaussian blur kernels: Pillow's, which is three box blurs per axis, and torchvision's float32 convolution."""

import math

import numpy as np

from speedtune.engines.arithmetic import floats, floor, ints, low_bytes, most
from speedtune.engines.memory import (
    Image,
    clamp,
    copy,
    f32,
    f32x32,
    f64,
    fused,
    inlined,
    kernel,
    put,
    put_f32,
    put_u8,
    total,
    u8,
    u8x32,
)
from speedtune.engines.simd import multiply_add, to_bytes

_PASSES = 3
_ROUNDING = 7.7e-6
"""This bounds the rounding error of one float32 operation on a value below 256."""


@kernel
def _box(radius: float) -> tuple[int, int, int]:
    """Return the integer radius of each box, and the 24-bit weights of the pixels inside it and at its two ends."""
    one = np.float32(1)
    variance = np.float32(radius) * np.float32(radius) / np.float32(_PASSES)
    whole = np.float32(math.floor((np.float64(np.float32(math.sqrt(12.0 * variance + 1.0))) - 1.0) / 2.0))
    part = (whole + whole + one) * (whole * (whole + one) - np.float32(3) * variance)
    reach = whole + part / (np.float32(6) * (variance - (whole + one) * (whole + one)))
    inner = int(np.float32(1 << 24) / (reach + reach + one))
    return int(reach), inner, ((1 << 24) - (2 * int(reach) + 1) * inner) // 2


@kernel
def _box_across(source: Image, result: Image, box: tuple[int, int, int], line: int) -> None:
    address, width, height, channels, stride = source
    reach, inner, ends = box
    margin = (reach + 1) * channels
    for y in range(height):
        row = address + y * stride
        copy(line + margin, row, width * channels)
        for at in range(margin):
            put_u8(line + at, u8(row + at % channels))
            put_u8(line + margin + width * channels + at, u8(row + (width - 1) * channels + at % channels))
        for x in range(0, width * channels, 32):
            summed = ints(u8x32(line + x + channels))
            for tap in range(2, 2 * reach + 2):
                summed = summed + ints(u8x32(line + x + tap * channels))
            outer = ints(u8x32(line + x)) + ints(u8x32(line + x + 2 * margin))
            put(result[0] + y * result[4] + x, low_bytes((summed * inner + outer * ends + (1 << 23)) >> 24))


@kernel
def _box_down(source: Image, result: Image, box: tuple[int, int, int]) -> None:
    address, width, height, channels, stride = source
    reach, inner, ends = box
    for y in range(height):
        above, below = address + max(y - reach - 1, 0) * stride, address + min(y + reach + 1, height - 1) * stride
        for x in range(0, width * channels, 32):
            outer = ints(u8x32(above + x)) + ints(u8x32(below + x))
            summed = outer * 0
            for row in range(y - reach, y + reach + 1):
                summed = summed + ints(u8x32(address + clamp(row, 0, height - 1) * stride + x))
            put(result[0] + y * result[4] + x, low_bytes((summed * inner + outer * ends + (1 << 23)) >> 24))


@kernel
def box_blur(source: Image, result: Image, radius: float, work: int) -> None:
    box, spare = _box(radius), (work, result[1], result[2], result[3], result[4])
    line = work + result[4] * (result[2] + 1)
    _box_across(source, spare, box, line)
    _box_across(spare, result, box, line)
    _box_across(result, spare, box, line)
    _box_down(spare, result, box)
    _box_down(result, spare, box)
    _box_down(spare, result, box)


@inlined
def _reflect(position: int, length: int) -> int:
    return length - 1 - abs(length - 1 - abs(position))


@kernel
def _convolve_at(source: Image, y: int, at: int, columns: int, rows: int, weights: int) -> int:
    """Compute one value as torch does: by fused multiply-adds, row by row of the kernel."""
    address, width, height, channels, stride = source
    x, summed = at // channels, np.float32(0)
    for down in range(rows):
        row = address + _reflect(y + down - rows // 2, height) * stride + at % channels
        for across in range(columns):
            level = u8(row + _reflect(x + across - columns // 2, width) * channels)
            summed = fused(np.float32(level), f32(weights + 4 * (columns + down)) * f32(weights + 4 * across), summed)
    return int(np.rint(summed))


@kernel
def blur(source: Image, result: Image, parameters: int, weights: int) -> None:
    """Blur vertically, then horizontally. Redo in torch's order of summation any value that could round differently."""
    address, width, height, channels, stride = source
    columns, rows = int(f64(parameters)), int(f64(parameters + 8))
    for tap in range(columns + rows):
        put_f32(weights + 4 * tap, f64(parameters + 16 + 8 * tap))
    margin, length = columns // 2 * channels, width * channels
    line, certain = weights + 4 * (columns + rows) + 256, 0.5 - _ROUNDING * (columns * rows + 2 * (columns + rows) + 8)
    doubts, middle = line - 192, line + 4 * margin
    for y in range(height):
        for x in range(0, length, 32):
            summed = floats(u8x32(address)) * 0
            for tap in range(rows):
                levels = u8x32(address + _reflect(y + tap - rows // 2, height) * stride + x)
                summed = multiply_add(levels, f32(weights + 4 * (columns + tap)), summed)
            put(middle + 4 * x, summed)
        for beyond in range(1, columns // 2 + 1):
            for channel in range(channels):
                first, last = middle + 4 * channel, middle + 4 * (length - channels + channel)
                put(first - 4 * beyond * channels, f32(first + 4 * beyond * channels))
                put(last + 4 * beyond * channels, f32(last - 4 * beyond * channels))
        out = result[0] + y * result[4]
        for x in range(0, length, 32):
            summed = f32x32(line + 4 * x) * f32(weights)
            for tap in range(1, columns):
                summed = multiply_add(f32x32(line + 4 * (x + tap * channels)), f32(weights + 4 * tap), summed)
            rounded = floor(summed + 0.5)
            put(out + x, to_bytes(rounded))
            distance = most(summed - rounded, rounded - summed)
            if total(distance >= certain):
                put(doubts, distance)
                for lane in range(min(32, length - x)):
                    if f32(doubts + 4 * lane) >= np.float32(certain):
                        put_u8(out + x + lane, _convolve_at(source, y, x + lane, columns, rows, weights))
