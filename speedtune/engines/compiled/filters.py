"""Sharpness and blurs, on planes."""

import numpy as np

from speedtune.engines.compiled.arithmetic import LANES, floats, floor, ints, load
from speedtune.engines.compiled.colour import SLACK, blend, new_planes
from speedtune.engines.compiled.geometry import cut, offsets
from speedtune.engines.compiled.simd import copy, item, kernel, multiply_add, store, to_bytes
from speedtune.pipeline.opcodes import EDGE, REFLECT

_SIGMAS = 4.5
"""A Gaussian's weights beyond this many add up to less than a hundredth of a level."""
_BOX_PASSES = 3


@kernel
def sharpen(planes: np.ndarray, height: int, width: int, factor: float, style: int) -> np.ndarray:
    """A blend with a smoothed copy. The outermost pixels stay."""
    if min(height, width) < 3:
        return planes
    length = len(planes) - SLACK
    result = new_planes(length)
    for at in range(width + 1, length - width - 1, LANES):
        own = ints(load(planes, at))
        total = own * 4
        for row in range(at - width, at + 2 * width, width):
            total = total + ints(load(planes, row - 1)) + ints(load(planes, row)) + ints(load(planes, row + 1))
        store(result, at, blend(floor(floats(total) * (1 / 13) + 0.5), floats(own), factor, style))
    for line in range(length // width):
        start = line * width
        if 0 < line % height < height - 1:
            result[start], result[start + width - 1] = planes[start], planes[start + width - 1]
        else:
            copy(result, start, planes, start, width)
    return result


@kernel
def _convolve(
    values: np.ndarray, height: int, width: int, weights: np.ndarray, across: bool, border: int, rounds: bool
) -> np.ndarray:
    """One plane of floats along one axis."""
    reach, result = len(weights) // 2, np.empty(len(values), np.float32)
    lines = cut(offsets(width, 1), -reach, width + 2 * reach, border)
    line = np.zeros(len(lines) + 2 * LANES, np.float32)
    source, starts = line, offsets(len(weights), 1)
    if not across:
        source, starts = values, cut(offsets(height, width), -reach, height + 2 * reach, border)
    for y in range(height):
        if across:
            for x in range(0, width, LANES):
                store(line, reach + x, load(values, y * width + x))
            for x in range(reach):
                store(line, x, item(values, y * width + item(lines, x)))
                store(line, reach + width + x, item(values, y * width + item(lines, reach + width + x)))
        first = 0 if across else y
        for x in range(0, width, 2 * LANES):
            at, weight = item(starts, first) + x, item(weights, 0)
            one, two = load(source, at) * weight, load(source, at + LANES) * weight
            for tap in range(1, len(weights)):
                at, weight = item(starts, first + tap) + x, item(weights, tap)
                one = multiply_add(load(source, at), weight, one)
                two = multiply_add(load(source, at + LANES), weight, two)
            store(result, y * width + x, floor(one + 0.5) if rounds else one)
            store(result, y * width + x + LANES, floor(two + 0.5) if rounds else two)
    for at in range(height * width, len(result)):
        result[at] = 0  # what lay here could be slow to compute with
    return result


@kernel
def _gaussian(sigma: float, taps: int) -> np.ndarray:
    reach = min(taps // 2, int(_SIGMAS * sigma))
    weights, total = np.empty(2 * reach + 1, np.float32), 0.0
    for tap in range(len(weights)):
        weights[tap] = np.exp(-0.5 * ((tap - reach) / sigma) ** 2)
        total += weights[tap]
    for tap in range(len(weights)):
        weights[tap] /= total
    return weights


@kernel
def _box(sigma: float) -> np.ndarray:
    """With lighter ends, so that its passes together have this sigma (Gwosdek and others, 2011)."""
    variance = sigma * sigma / _BOX_PASSES
    whole = np.floor((np.sqrt(12 * variance + 1) - 1) / 2)
    end = (2 * whole + 1) * (whole * (whole + 1) - 3 * variance) / (6 * (variance - (whole + 1) * (whole + 1)))
    weights = np.empty(2 * int(whole) + 3, np.float32)
    for tap in range(len(weights)):
        weights[tap] = (1.0 if 0 < tap < len(weights) - 1 else end) / (2 * (whole + end) + 1)
    return weights


@kernel
def blur(planes: np.ndarray, height: int, width: int, row: np.ndarray, by_boxes: bool) -> np.ndarray:
    size, length = height * width, len(planes) - SLACK
    result = new_planes(length)
    for start in range(0, length, size):
        values = np.zeros(size + SLACK, np.float32)
        for at in range(0, size, LANES):
            store(values, at, floats(load(planes, start + at)))
        for axis in range(2):
            weights = _box(row[1 + axis]) if by_boxes else _gaussian(row[1 + axis], int(row[3 + axis]))
            for _ in range(_BOX_PASSES if by_boxes else 1):
                values = _convolve(values, height, width, weights, axis == 0, EDGE if by_boxes else REFLECT, by_boxes)
        for at in range(0, size, LANES):
            store(result, start + at, to_bytes(load(values, at) + 0.5))
    return result
