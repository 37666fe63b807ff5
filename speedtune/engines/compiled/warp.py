"""Affine and perspective transforms, on planes."""

from typing import Any

import numpy as np

from speedtune.engines.compiled.arithmetic import (
    LANES,
    counting,
    doubles,
    floats,
    floor,
    gather,
    ints,
    least,
    low_bytes,
    most,
    where,
)
from speedtune.engines.compiled.colour import SLACK, new_planes
from speedtune.engines.compiled.simd import copy, inner_kernel, item, kernel, store, to_bytes
from speedtune.pipeline.opcodes import BICUBIC, NEAREST, NO_FILL, PILLOW

_MARGIN = 3


@inner_kernel
def _fixed(value: float) -> float:
    return np.floor(value * 65536 + 0.5) / 65536


@kernel
def _padded(planes: np.ndarray, height: int, width: int, repeats_edge: bool) -> np.ndarray:
    stride, lines, channels = width + 2 * _MARGIN, height + 2 * _MARGIN, (len(planes) - SLACK) // (height * width)
    result = np.zeros(channels * lines * stride + SLACK, np.uint8)
    for line in range(channels * lines):
        y = line % lines - _MARGIN
        start, to = (line // lines * height + min(max(y, 0), height - 1)) * width, line * stride + _MARGIN
        if repeats_edge or 0 <= y < height:
            copy(result, to, planes, start, width)
        for x in range(_MARGIN if repeats_edge else 0):
            result[to - 1 - x], result[to + width + x] = planes[start], planes[start + width - 1]
    return result


@inner_kernel
def _cubic(before: Any, start: Any, end: Any, after: Any, share: Any) -> Any:
    """Pillow's warps take a sharper curve than its resize."""
    rise, fall = before - start, end - after
    return start + share * (end - before + share * (rise * 2 + fall - share * (rise + fall)))


@inner_kernel
def _across(source: np.ndarray, places: Any, share: Any, cubic: bool) -> Any:
    words = gather(source, places - 1)
    start, end = floats((words >> 8) & 255), floats((words >> 16) & 255)
    if cubic:
        return _cubic(floats(words & 255), start, end, floats(words >> 24), share)
    return start + (end - start) * share


@inner_kernel
def _interpolated(source: np.ndarray, places: Any, stride: int, right: Any, down: Any, cubic: bool) -> Any:
    start, end = _across(source, places, right, cubic), _across(source, places + stride, right, cubic)
    if cubic:
        before, after = (
            _across(source, places - stride, right, cubic),
            _across(source, places + 2 * stride, right, cubic),
        )
        return _cubic(before, start, end, after, down)
    return start + (end - start) * down


@kernel
def warp(planes: np.ndarray, height: int, width: int, channels: int, row: np.ndarray) -> np.ndarray:
    new_height, new_width, filter, style = int(row[1]), int(row[2]), int(row[3]), int(row[4])
    a, b, c, d, e, f, g, h = row[8], row[9], row[10], row[11], row[12], row[13], row[14], row[15]
    is_affine, has_fill = g == 0 and h == 0, row[5] != NO_FILL
    if style == PILLOW and filter == NEAREST and is_affine and (b != 0 or d != 0):  # which Pillow does in fixed point
        c, f = _fixed(c + a * 0.5 + b * 0.5), _fixed(f + d * 0.5 + e * 0.5)
        a, b, d, e = _fixed(a), _fixed(b), _fixed(d), _fixed(e)
        c, f = c - (a + b) * 0.5, f - (d + e) * 0.5
    source, margin = planes, 0
    if filter != NEAREST:
        source, margin = _padded(planes, height, width, style == PILLOW), _MARGIN
    stride, span = width + 2 * margin, new_width + LANES
    plane = (height + 2 * margin) * stride
    result, lines = new_planes(channels * new_height * new_width), new_planes(channels * span)
    for y in range(new_height):
        for x in range(0, new_width, LANES):
            xs = doubles(counting() + x) + 0.5
            across, down = xs * a + b * (y + 0.5) + c, xs * d + e * (y + 0.5) + f
            if not is_affine:
                depth = xs * g + h * (y + 0.5) + 1
                across, down = across / depth, down / depth
            inside = (across >= 0) & (across < width) & (down >= 0) & (down < height)
            if filter == NEAREST:
                places = ints(where(inside, down, 0)) * stride + ints(where(inside, across, 0))
                for channel in range(channels):
                    fill = int(item(row, 5 + channel)) if has_fill else 0
                    values = where(inside, gather(source, places + channel * plane), fill)
                    store(lines, channel * span + x, low_bytes(values))
                continue
            left, top = least(most(across - 0.5, -2), width), least(most(down - 0.5, -2), height)
            right, lower = floats(left - floor(left)), floats(top - floor(top))
            places = (ints(floor(top)) + margin) * stride + ints(floor(left)) + margin
            cover = floats(most(least(least(left + 1, width - left), 1), 0))
            cover = cover * floats(most(least(least(top + 1, height - top), 1), 0))
            for channel in range(channels):
                colour = item(row, 5 + channel)
                levels = _interpolated(source, places + channel * plane, stride, right, lower, filter == BICUBIC)
                if style == PILLOW:
                    levels = where(inside, levels, colour)
                else:
                    levels = ((levels - colour) * cover + colour if has_fill else levels) + 0.5
                store(lines, channel * span + x, to_bytes(levels))
        for channel in range(channels):
            copy(result, (channel * new_height + y) * new_width, lines, channel * span, new_width)
    return result
