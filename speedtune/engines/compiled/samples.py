"""One sample's rows. Runs of crops, flips and resizes go to `geometry`, and all others work on planes."""

import numpy as np

from speedtune.engines.compiled import colour
from speedtune.engines.compiled.colour import new_planes
from speedtune.engines.compiled.filters import blur, sharpen
from speedtune.engines.compiled.geometry import render
from speedtune.engines.compiled.simd import copy, inner_kernel, item, kernel, scale_and_shift, store
from speedtune.engines.compiled.tables import INTERLEAVED, PLANAR
from speedtune.engines.compiled.warp import warp
from speedtune.pipeline import opcodes as op


@inner_kernel
def shape_after(rows: np.ndarray, start: int, end: int, height: int, width: int, channels: int) -> tuple[int, int, int]:
    for number in range(start, end):
        opcode = rows[number, 0]
        if opcode == op.CHANNELS:
            channels = int(rows[number, 1])
        elif opcode == op.WINDOW or opcode == op.SCALE or opcode == op.WARP:
            height, width = int(rows[number, 1]), int(rows[number, 2])
    return height, width, channels


@inner_kernel
def interleave(planes: np.ndarray, size: int, channels: int, out: np.ndarray) -> None:
    if channels == 1:
        copy(out, 0, planes, 0, size)
        return
    for at in range(size):
        store(out, 3 * at, item(planes, at))
        store(out, 3 * at + 1, item(planes, at + size))
        store(out, 3 * at + 2, item(planes, at + 2 * size))


@kernel
def _changed(
    planes: np.ndarray, height: int, width: int, channels: int, row: np.ndarray, tables: np.ndarray
) -> np.ndarray:
    """The planes after one row. They may be the same ones."""
    opcode, value, style, size = int(row[0]), row[1], int(row[2]), height * width
    if opcode == op.WARP:
        return warp(planes, height, width, channels, row)
    if opcode == op.BLUR or opcode == op.BOX_BLUR:
        return blur(planes, height, width, row, opcode == op.BOX_BLUR)
    if opcode == op.SHARPNESS:
        return sharpen(planes, height, width, value, style)
    if (opcode == op.SATURATION or opcode == op.GRAY) and channels == 3:
        return colour.saturate(planes, size, value, style)
    if opcode == op.HUE and channels == 3:
        return colour.shift_hue(planes, size, value, style)
    if opcode == op.CHANNELS and value != channels:
        result = new_planes(int(value) * size)
        for channel in range(int(value)):
            copy(result, channel * size, planes, 0, size)
        return result
    if opcode == op.BRIGHTNESS or opcode == op.CONTRAST:
        level = colour.mean_level(planes, size, channels, style) if opcode == op.CONTRAST else 0.0
        colour.towards(planes, level, value, style)
    elif opcode == op.POSTERIZE:
        colour.posterize(planes, int(value))
    elif opcode == op.SOLARIZE:
        colour.solarize(planes, value)
    for channel in range(channels):
        plane = planes[channel * size : (channel + 1) * size]
        if opcode == op.AUTOCONTRAST:
            colour.autocontrast(plane, style)
        elif opcode == op.EQUALIZE:
            colour.equalize(plane)
        elif opcode == op.TABLE:
            colour.look_up(plane, tables[int(value), channel])
        elif opcode == op.FILL:
            for y in range(int(row[1]), min(int(row[1] + row[3]), height)):
                for x in range(int(row[2]), min(int(row[2] + row[4]), width)):
                    plane[y * width + x] = row[5 + channel]
    return planes


@kernel
def run(
    pixels: np.ndarray,
    height: int,
    width: int,
    channels: int,
    rows: np.ndarray,
    tables: np.ndarray,
    affine: np.ndarray,
    form: int,
    out: np.ndarray,
) -> None:
    start = 0
    while True:
        end = start
        while end < len(rows) and rows[end, 0] <= op.MIRROR:
            end += 1
        is_last, shape = end == len(rows), shape_after(rows, start, end, height, width, channels)
        planes = out if is_last else new_planes(shape[0] * shape[1] * channels)
        render(pixels, height, width, channels, rows[start:end], affine, form if is_last else PLANAR, planes)
        if is_last:
            return
        height, width, channels = shape
        while end < len(rows) and not op.WINDOW <= rows[end, 0] <= op.MIRROR:
            if rows[end, 0] > op.MIRROR:
                planes = _changed(planes, height, width, channels, rows[end], tables)
                height, width, channels = shape_after(rows, end, end + 1, height, width, channels)
            end += 1
        size, start = height * width, end
        if end == len(rows) and form != INTERLEAVED:
            break
        pixels = out if end == len(rows) else new_planes(channels * size)
        interleave(planes, size, channels, pixels)
        if end == len(rows):
            return
    if form == PLANAR:
        copy(out, 0, planes, 0, channels * size)
        return
    for channel in range(channels):
        scale, bias = affine[channel, 0], affine[channel, 1]
        for at in range(channel * size, (channel + 1) * size):
            store(out, 4 * at, scale_and_shift(item(planes, at), scale, bias))
