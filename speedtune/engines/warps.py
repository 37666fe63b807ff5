"""Affine warps in Pillow's arithmetic, which depends on the filter and on whether the axes stay aligned."""

import math
from typing import Any

from speedtune.engines.arithmetic import doubles, ints
from speedtune.engines.memory import (
    Image,
    clamp,
    f64,
    i32,
    inlined,
    kernel,
    narrower,
    put,
    put_i32,
    put_pixel,
    u8x4,
)
from speedtune.engines.opcodes import BILINEAR, NEAREST
from speedtune.engines.simd import shuffler

Matrix = tuple[float, float, float, float, float, float]

_clip = narrower(0)
_first_byte = shuffler([0])


@kernel
def affine(source: Image, result: Image, parameters: int, work: int) -> None:
    """Warp an image as `Image.transform` does."""
    method, fill, at = int(f64(parameters)), int(f64(parameters + 56)), parameters + 8
    matrix = (f64(at), f64(at + 8), f64(at + 16), f64(at + 24), f64(at + 32), f64(at + 40))
    if method != NEAREST:
        _interpolate(source, result, matrix, method, fill)
    elif matrix[1] == 0 and matrix[3] == 0:
        _nearest_aligned(source, result, matrix, fill, work)
    else:
        _nearest_fixed(source, result, matrix, fill)


@kernel
def _nearest_aligned(source: Image, result: Image, matrix: Matrix, fill: int, columns: int) -> None:
    """Warp along the axes by nearest neighbour. Positions are accumulated, to reproduce Pillow's rounding errors."""
    address, width, height, channels, stride = source
    position = matrix[2] + matrix[0] * 0.5
    for x in range(result[1]):
        put_i32(columns + 4 * x, int(position) * channels if 0.0 <= position < width else -1)
        position += matrix[0]
    position = matrix[5] + matrix[4] * 0.5
    for y in range(result[2]):
        is_inside, row, out = 0.0 <= position < height, address + int(position) * stride, result[0] + y * result[4]
        for x in range(result[1]):
            column = i32(columns + 4 * x)
            put_pixel(out + x * channels, i32(row + column) if is_inside and column >= 0 else fill, channels)
        position += matrix[4]


@inlined
def _fixed(value: float) -> int:
    return math.floor(value * 65536.0 + 0.5)


@kernel
def _nearest_fixed(source: Image, result: Image, matrix: Matrix, fill: int) -> None:
    address, width, height, channels, stride = source
    a, b, c, d, e, f = matrix
    step_x, step_y = _fixed(a), _fixed(d)
    for y in range(result[2]):
        at_x, at_y = _fixed(c + a * 0.5 + b * 0.5) + y * _fixed(b), _fixed(f + d * 0.5 + e * 0.5) + y * _fixed(e)
        out = result[0] + y * result[4]
        for x in range(result[1]):
            column, row = at_x >> 16, at_y >> 16
            is_inside = (column | row | (width - 1 - column) | (height - 1 - row)) >= 0
            pixel = i32(address + row * stride + column * channels) if is_inside else fill
            put_pixel(out + x * channels, pixel, channels)
            at_x, at_y = at_x + step_x, at_y + step_y


@inlined
def _level(address: int) -> Any:
    return doubles(ints(u8x4(address)))


@inlined
def _cubic(v1: Any, v2: Any, v3: Any, v4: Any, share: float) -> Any:
    return v2 + share * ((v3 - v1) + share * ((2 * (v1 - v2) + v3 - v4) + share * (v2 - v1 - v3 + v4)))


@inlined
def _cubic_row(row: int, columns: tuple[int, int, int, int], share: float) -> Any:
    if share == 0.0:
        return _level(row + columns[1])
    left, right = _level(row + columns[0]), _level(row + columns[3])
    return _cubic(left, _level(row + columns[1]), _level(row + columns[2]), right, share)


@inlined
def _linear_row(row: int, left: int, right: int, share: float) -> Any:
    first = _level(row + left)
    return first + (_level(row + right) - first) * share


@kernel
def _interpolate(source: Image, result: Image, matrix: Matrix, method: int, fill: int) -> None:
    """Warp with bilinear or bicubic interpolation. A pixel's channels are the lanes of one vector of doubles."""
    address, width, height, channels, stride = source
    a, b, c, d, e, f = matrix
    for y in range(result[2]):
        for x in range(result[1]):
            out = result[0] + y * result[4] + x * channels
            at_x, at_y = a * (x + 0.5) + b * (y + 0.5) + c, d * (x + 0.5) + e * (y + 0.5) + f
            if not (0.0 <= at_x < width and 0.0 <= at_y < height):
                put_pixel(out, fill, channels)
                continue
            column, row = math.floor(at_x - 0.5), math.floor(at_y - 0.5)
            dx, dy = at_x - 0.5 - column, at_y - 0.5 - row
            left, right = max(column, 0) * channels, min(column + 1, width - 1) * channels
            upper, lower = address + max(row, 0) * stride, address + min(row + 1, height - 1) * stride
            if method == BILINEAR:
                value = _linear_row(upper, left, right, dx)
                value = value + (_linear_row(lower, left, right, dx) - value) * dy
            else:
                columns = (max(column - 1, 0) * channels, left, right, min(column + 2, width - 1) * channels)
                value = _cubic_row(upper, columns, dx)
                if dy != 0.0:
                    above = _cubic_row(address + clamp(row - 1, 0, height - 1) * stride, columns, dx)
                    below = _cubic_row(address + clamp(row + 2, 0, height - 1) * stride, columns, dx)
                    value = _cubic(above, value, _cubic_row(lower, columns, dx), below, dy)
            if channels == 1:
                put(out, _first_byte(_clip(ints(value))))
            else:
                put(out, _clip(ints(value)))
