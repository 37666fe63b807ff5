"""Resize with Pillow's arithmetic: 22-bit fixed-point weights, and rounding to uint8 after each pass."""

import math

from speedtune.engines.arithmetic import ints
from speedtune.engines.memory import (
    Image,
    clamp,
    f64,
    i32,
    i32x8,
    inlined,
    kernel,
    narrower,
    put,
    put_i32,
    put_u8,
    u8,
    u8x8,
    u8x32,
)
from speedtune.engines.opcodes import BICUBIC, BILINEAR, BOX
from speedtune.engines.simd import join, shuffler

_BITS = 22
_HALF = 1 << (_BITS - 1)
_narrow = narrower(_BITS)
_first_taps = shuffler(8 * row + lane for row in range(4) for lane in (0, 1, 2, 3))
_second_taps = shuffler(8 * row + lane for row in range(4) for lane in (3, 4, 5, 6))
_row0, _row1, _row2, _row3 = (shuffler(range(4 * row, 4 * row + 4)) for row in range(4))


@inlined
def _sinc(x: float) -> float:
    return 1.0 if x == 0.0 else math.sin(x * math.pi) / (x * math.pi)


@inlined
def _weight(method: int, x: float) -> float:
    if method == BILINEAR:
        return max(0.0, 1.0 - abs(x))
    if method == BICUBIC:
        x = abs(x)
        if x < 1.0:
            return (1.5 * x - 2.5) * x * x + 1
        return (((x - 5) * x + 8) * x - 4) * -0.5 if x < 2.0 else 0.0
    if method == BOX:
        return 1.0 if -0.5 < x <= 0.5 else 0.0
    return _sinc(x) * _sinc(x / 3) if -3.0 <= x < 3.0 else 0.0


@kernel
def _plan(length: int, count: int, method: int, work: int) -> tuple[int, int]:
    """Write a filter record for each of `count` output positions. Return the records' address and the size of one.

    A record holds the first source position, the number of taps, and their weights.
    """
    scale = length / count
    stretch = max(scale, 1.0)
    support = stretch * (1.0 if method == BILINEAR else 2.0 if method == BICUBIC else 0.5 if method == BOX else 3.0)
    most, inverse = 2 * math.ceil(support) + 1, 1.0 / stretch
    records, size = work + 8 * most, 4 * (most + 2)
    for position in range(count):
        centre, record = (position + 0.5) * scale, records + position * size
        first = max(0, int(centre - support + 0.5))
        taps, summed = min(length, int(centre + support + 0.5)) - first, 0.0
        for tap in range(taps):
            weight = _weight(method, (tap + first - centre + 0.5) * inverse)
            put(work + 8 * tap, weight)
            summed += weight
        for tap in range(taps):
            weight = f64(work + 8 * tap) / summed if summed != 0.0 else f64(work + 8 * tap)
            put_i32(record + 8 + 4 * tap, int(weight * (1 << _BITS) + (-0.5 if weight < 0 else 0.5)))
        put_i32(record, first)
        put_i32(record + 4, taps)
    return records, size


@kernel
def resize_down(source: Image, result: Image, method: int, work: int) -> None:
    """Change the height of an image."""
    address, width, height, channels, stride = source
    records, size = _plan(height, result[2], method, work)
    for y in range(result[2]):
        record, row = records + y * size, result[0] + y * result[4]
        start, taps = address + i32(record) * stride, i32(record + 4)
        for x in range(0, width * channels, 32):
            summed = ints(u8x32(address)) * 0 + _HALF
            for tap in range(taps):
                summed = summed + ints(u8x32(start + tap * stride + x)) * i32(record + 8 + 4 * tap)
            put(row + x, _narrow(summed))


@kernel
def resize_across(source: Image, result: Image, method: int, work: int) -> None:
    """Change the width of an image."""
    address, width, height, channels, stride = source
    records, size = _plan(width, result[1], method, work)
    if channels == 3:
        _across_rgb(source, result, records, size)
        return
    for y in range(height):
        for x in range(result[1]):
            record, summed = records + x * size, _HALF
            start = address + y * stride + i32(record)
            for tap in range(i32(record + 4)):
                summed += u8(start + tap) * i32(record + 8 + 4 * tap)
            put_u8(result[0] + y * result[4] + x, clamp(summed >> _BITS, 0, 255))


@kernel
def _pair_weights(width: int, count: int, records: int, size: int) -> tuple[int, int]:
    """Lay the weights out as vectors of two RGB pixels each. Return their address, and the vectors per output pixel.

    Every pixel gets the same number, so the inner loop has a fixed length. At the right edge, zero weights go in front.
    """
    most = 1
    for x in range(count):
        most = max(most, i32(records + x * size + 4))
    vectors, pairs = (records + count * size + 63) // 64 * 64, (most + 1) // 2
    for x in range(count):
        record = records + x * size
        first = min(i32(record), width - most)
        for slot in range(2 * pairs):
            tap = slot + first - i32(record)
            weight = i32(record + 8 + 4 * tap) if 0 <= tap < i32(record + 4) else 0
            place = vectors + 32 * (x * pairs + slot // 2) + 12 * (slot % 2)
            for lane in range(3):
                put_i32(place + 4 * lane, weight)
        put_i32(record, first)
    return vectors, pairs


@kernel
def _across_rgb(source: Image, result: Image, records: int, size: int) -> None:
    address, width, height, _, stride = source
    vectors, pairs = _pair_weights(width, result[1], records, size)
    for y in range(0, height, 4):
        y1, y2, y3 = min(y + 1, height - 1), min(y + 2, height - 1), min(y + 3, height - 1)
        row0, row1, row2, row3 = (
            address + y * stride,
            address + y1 * stride,
            address + y2 * stride,
            address + y3 * stride,
        )
        weights, out, step = vectors, result[0] + y * result[4], result[4]
        for x in range(result[1]):
            at = 3 * i32(records + x * size)
            weight = i32x8(weights)
            sum0, sum1 = ints(u8x8(row0 + at)) * weight, ints(u8x8(row1 + at)) * weight
            sum2, sum3 = ints(u8x8(row2 + at)) * weight, ints(u8x8(row3 + at)) * weight
            for pair in range(1, pairs):
                at, weight = at + 6, i32x8(weights + 32 * pair)
                sum0, sum1 = sum0 + ints(u8x8(row0 + at)) * weight, sum1 + ints(u8x8(row1 + at)) * weight
                sum2, sum3 = sum2 + ints(u8x8(row2 + at)) * weight, sum3 + ints(u8x8(row3 + at)) * weight
            sums = join(join(sum0, sum1), join(sum2, sum3))
            pixels = _narrow(_first_taps(sums) + _second_taps(sums) + _HALF)
            put(out, _row0(pixels))
            put(out + step, _row1(pixels))
            put(out + 2 * step, _row2(pixels))
            put(out + 3 * step, _row3(pixels))
            weights, out = weights + 32 * pairs, out + 3
