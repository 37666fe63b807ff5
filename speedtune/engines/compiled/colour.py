"""Changes of colour, on planes: an image's channels one after the other, with `SLACK` bytes to spare at the end.

A vector may run past a plane's end into the next. So whatever mixes channels goes backwards, into new planes.
"""

from typing import Any

import numpy as np

from speedtune.engines.compiled.arithmetic import (
    LANES,
    doubles,
    floats,
    floor,
    ints,
    least,
    load,
    low_bytes,
    most,
    where,
)
from speedtune.engines.compiled.simd import inner_kernel, item, kernel, store, to_bytes
from speedtune.pipeline.opcodes import BYTES, FLOATS, PILLOW

SLACK = 4 * LANES


@kernel
def new_planes(length: int) -> np.ndarray:
    return np.empty(length + SLACK, np.uint8)


@inner_kernel
def blend(start: Any, end: Any, factor: float, style: int) -> Any:
    return to_bytes(start + (end - start) * factor + (0.5 if style == FLOATS else 0.0))


@inner_kernel
def _rgb(planes: np.ndarray, at: int, size: int) -> tuple[Any, Any, Any]:
    return floats(load(planes, at)), floats(load(planes, at + size)), floats(load(planes, at + 2 * size))


@inner_kernel
def _luma(red: Any, green: Any, blue: Any, style: int) -> Any:
    if style == PILLOW:  # whole numbers, which float32 holds exactly
        return floor((red * 19595 + green * 38470 + blue * 7471 + 32768) * (1 / 65536))
    luma = red * 0.2989 + green * 0.587 + blue * 0.114
    return floor(luma) if style == BYTES else luma


@kernel
def towards(planes: np.ndarray, level: float, factor: float, style: int) -> None:
    """Brightness is a blend with black, and contrast one with the mean."""
    for at in range(0, len(planes) - SLACK, LANES):
        store(planes, at, blend(level, floats(load(planes, at)), factor, style))


@kernel
def saturate(planes: np.ndarray, size: int, factor: float, style: int) -> np.ndarray:
    result = new_planes(3 * size)
    for at in range((size - 1) // LANES * LANES, -1, -LANES):
        red, green, blue = _rgb(planes, at, size)
        luma = _luma(red, green, blue, style)
        store(result, at, blend(luma, red, factor, style))
        store(result, at + size, blend(luma, green, factor, style))
        store(result, at + 2 * size, blend(luma, blue, factor, style))
    return result


@kernel
def mean_level(planes: np.ndarray, size: int, channels: int, style: int) -> float:
    if channels == 3:
        gray = new_planes(size)
        for at in range(0, size, LANES):
            red, green, blue = _rgb(planes, at, size)
            store(gray, at, to_bytes(_luma(red, green, blue, style) + 0.5))
        planes = gray
    total = 0
    for at in range(size):
        total += item(planes, at)
    return np.floor(total / size + 0.5) if style == PILLOW else total / size


@inner_kernel
def _channel(sector: Any, value: Any, chroma: Any, rounding: float) -> Any:
    sector = where(sector >= 6, sector - 6, sector)
    return to_bytes(value - chroma * most(least(least(sector, 4 - sector), 1), 0) + rounding)


@kernel
def shift_hue(planes: np.ndarray, size: int, shift: float, style: int) -> np.ndarray:
    """Pillow holds hue and saturation in a byte each."""
    result = new_planes(3 * size)
    rounding = 0.001 if style == BYTES else 0.5
    for at in range((size - 1) // LANES * LANES, -1, -LANES):
        red, green, blue = _rgb(planes, at, size)
        value = most(most(red, green), blue)
        chroma = value - least(least(red, green), blue)
        span = most(chroma, 1)
        is_red, is_green = red >= value, green >= value
        ahead = (value - where(is_red, blue, where(is_green, red, green))) / span
        behind = (value - where(is_red, green, where(is_green, blue, red))) / span
        third = where(is_red, 0, where(is_green, span * 0 + 2, 4))
        if style == PILLOW:  # with its mix of floats and doubles, whose last bits decide which byte a hue becomes
            turn = doubles(floats(doubles(third) + doubles(ahead) - doubles(behind))) / 6 + 1
            hue = floats((ints(doubles(floats(turn - floor(turn))) * 255) + int(shift * 255)) & 255) * (6 / 255)
            chroma = floats(ints(doubles(chroma / most(value, 1)) * 255)) * value * (1 / 255)
        else:
            hue = third + ahead - behind + shift % 1 * 6
            hue = where(hue < 0, hue + 6, hue)
            hue = where(hue >= 6, hue - 6, hue)
            chroma = chroma * (1.00391 if style == BYTES else 1.0)  # torchvision multiplies by 255.999
            value = value * (1.00391 if style == BYTES else 1.0)
        store(result, at, _channel(hue + 5, value, chroma, rounding))
        store(result, at + size, _channel(hue + 3, value, chroma, rounding))
        store(result, at + 2 * size, _channel(hue + 1, value, chroma, rounding))
    return result


@kernel
def posterize(planes: np.ndarray, bits: int) -> None:
    for at in range(0, len(planes) - SLACK, LANES):
        store(planes, at, load(planes, at) & (256 - (1 << (8 - bits))))


@kernel
def solarize(planes: np.ndarray, threshold: float) -> None:
    first = int(np.ceil(min(max(threshold, 0.0), 256.0)))
    for at in range(0, len(planes) - SLACK, LANES):
        values = ints(load(planes, at))
        store(planes, at, low_bytes(where(values < first, values, 255 - values)))


@inner_kernel
def look_up(plane: np.ndarray, table: np.ndarray) -> None:
    for at in range(len(plane)):
        store(plane, at, item(table, item(plane, at)))


@kernel
def autocontrast(plane: np.ndarray, style: int) -> None:
    low, high = np.uint8(255), np.uint8(0)
    for at in range(len(plane)):
        low, high = min(low, item(plane, at)), max(high, item(plane, at))
    if high > low:
        table, scale = np.empty(256, np.uint8), 255.0 / (high - low)
        for level in range(low, high + 1):
            stretched = level * scale + -np.float64(low) * scale
            table[level] = min(max(int(stretched + (0.0, 1e-6, 0.5)[style]), 0), 255)
        look_up(plane, table)


@kernel
def equalize(plane: np.ndarray) -> None:
    counts, table, top = np.zeros(256, np.int64), np.empty(256, np.uint8), 255
    for at in range(len(plane)):
        counts[item(plane, at)] += 1
    while not counts[top]:
        top -= 1
    step = (len(plane) - counts[top]) // 255
    if step:
        below = step // 2
        for level in range(top + 1):
            table[level] = min(int(below / step), 255)
            below += counts[level]
        look_up(plane, table)
