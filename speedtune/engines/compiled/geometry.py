"""One sample's crops, flips and resizes.

An image is flat bytes, with a list of its rows' offsets and a list of its columns' offsets. Crops, borders and flips
only edit those lists, where -1 stands for the fill colour. Pixels are touched by a resize, and once at the end.
"""

import numpy as np

from speedtune.engines.compiled.output import BLOCK, write
from speedtune.engines.compiled.resize import resize
from speedtune.engines.compiled.simd import kernel
from speedtune.engines.compiled.tables import INTERLEAVED
from speedtune.pipeline.opcodes import CONSTANT, EDGE, MIRROR, NEAREST, REFLECT, SCALE, SYMMETRIC, WINDOW


@kernel
def offsets(count: int, stride: int) -> np.ndarray:
    lines = np.empty(count, np.int64)
    for place in range(count):
        lines[place] = place * stride
    return lines


@kernel
def _reverse(lines: np.ndarray) -> None:
    last = len(lines) - 1
    for place in range(len(lines) // 2):
        lines[place], lines[last - place] = lines[last - place], lines[place]


@kernel
def cut(lines: np.ndarray, start: int, length: int, border: int) -> np.ndarray:
    """A run of the rows or columns, which may reach outside them."""
    count = len(lines)
    run = np.empty(length, np.int64)
    for place in range(length):
        at = start + place
        if 0 <= at < count:
            run[place] = lines[at]
        elif border == CONSTANT:
            run[place] = -1
        elif border == EDGE or count == 1:
            run[place] = lines[0 if at < 0 else count - 1]
        else:
            period = 2 * count - (2 if border == REFLECT else 0)
            at %= period
            run[place] = lines[at if at < count else period - at - (border == SYMMETRIC)]
    return run


@kernel
def _nearest(lines: np.ndarray, length: int, by_centres: bool) -> np.ndarray:
    """With the rounding errors of Pillow, or else of torch, which decide where two lines are equally near."""
    picked, step = np.empty(length, np.int64), len(lines) / length
    centre = step * 0.5
    for place in range(length):
        at = int(centre) if by_centres else int(np.float32(place) * np.float32(step))
        picked[place], centre = lines[min(at, len(lines) - 1)], centre + step
    return picked


@kernel
def _has_fill(lines: np.ndarray) -> bool:
    found = False
    for place in range(len(lines)):
        found |= lines[place] < 0
    return found


@kernel
def _is_contiguous(columns: np.ndarray, channels: int) -> bool:
    same = True
    for place in range(len(columns)):
        same &= columns[place] == columns[0] + place * channels
    return same


@kernel
def render(
    pixels: np.ndarray,
    height: int,
    width: int,
    channels: int,
    program: np.ndarray,
    affine: np.ndarray,
    form: int,
    out: np.ndarray,
) -> None:
    rows, columns = offsets(height, width * channels), offsets(width, channels)
    fill = np.empty(BLOCK * channels, np.uint8)
    for number in range(len(program)):
        opcode, first, second = int(program[number, 0]), int(program[number, 1]), int(program[number, 2])
        filter, border = int(program[number, 3]), int(program[number, 5])
        if opcode == MIRROR:
            _reverse(columns if first else rows)
        if opcode != WINDOW and (opcode != SCALE or (first == len(rows) and second == len(columns))):
            continue
        if opcode == SCALE and filter >= NEAREST:
            rows, columns = _nearest(rows, first, filter == NEAREST), _nearest(columns, second, filter == NEAREST)
            continue
        # The lists can stand for one fill colour at a time, and a resize reads each row as it lies.
        if (opcode == SCALE and not _is_contiguous(columns, channels)) or (
            (opcode == SCALE or border == CONSTANT) and (_has_fill(rows) or _has_fill(columns))
        ):
            written = np.empty(len(rows) * len(columns) * channels, np.uint8)
            write(pixels, channels, rows, columns, fill, affine, np.int64(INTERLEAVED), written)
            pixels, rows, columns = (
                written,
                offsets(len(rows), len(columns) * channels),
                offsets(len(columns), channels),
            )
        if opcode == SCALE:
            pixels, stride = resize(pixels, channels, rows, columns[0], len(columns), program[number])
            rows, columns = offsets(first, stride), offsets(second, channels)
        else:
            rows = cut(rows, int(program[number, 3]), first, border)
            columns = cut(columns, int(program[number, 4]), second, border)
            if border == CONSTANT:
                for place in range(0, len(fill), channels):
                    for channel in range(channels):
                        fill[place + channel] = program[number, 6 + channel]
    write(pixels, channels, rows, columns, fill, affine, form, out)
