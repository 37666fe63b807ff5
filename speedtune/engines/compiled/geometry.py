"""One sample's program.

An image is flat bytes, with a list of its rows' offsets and a list of its columns' offsets. Crops, borders and flips
only edit those lists, where -1 stands for the fill colour. Pixels are touched by a resize, and once at the end.
"""

import numpy as np

from speedtune.engines.compiled.output import BLOCK, write
from speedtune.engines.compiled.resize import resize
from speedtune.engines.compiled.simd import kernel
from speedtune.engines.compiled.tables import CONSTANT, EDGE, INTERLEAVED, MIRROR, REFLECT, SCALE, SYMMETRIC


@kernel
def _offsets(count: int, stride: int) -> np.ndarray:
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
def _cut(lines: np.ndarray, start: int, length: int, border: int) -> np.ndarray:
    """A run of the rows or columns, which may reach outside them."""
    count = len(lines)
    cut = np.empty(length, np.int64)
    for place in range(length):
        at = start + place
        if 0 <= at < count:
            cut[place] = lines[at]
        elif border == CONSTANT:
            cut[place] = -1
        elif border == EDGE or count == 1:
            cut[place] = lines[0 if at < 0 else count - 1]
        else:
            period = 2 * count - (2 if border == REFLECT else 0)
            at %= period
            cut[place] = lines[at if at < count else period - at - (border == SYMMETRIC)]
    return cut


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
    rows, columns = _offsets(height, width * channels), _offsets(width, channels)
    fill = np.empty(BLOCK * channels, np.uint8)
    for number in range(len(program)):
        opcode, first, second = program[number, 0], program[number, 1], program[number, 2]
        if opcode == MIRROR:
            if second:
                _reverse(columns if first else rows)
            continue
        if opcode == SCALE and first == len(rows) and second == len(columns):
            continue
        border = program[number, 5]
        # The lists can stand for one fill colour at a time, and a resize reads each row as it lies.
        if (opcode == SCALE and not _is_contiguous(columns, channels)) or (
            (opcode == SCALE or border == CONSTANT) and (_has_fill(rows) or _has_fill(columns))
        ):
            written = np.empty(len(rows) * len(columns) * channels, np.uint8)
            write(pixels, channels, rows, columns, fill, affine, np.int64(INTERLEAVED), written)
            pixels, rows, columns = (
                written,
                _offsets(len(rows), len(columns) * channels),
                _offsets(len(columns), channels),
            )
        if opcode == SCALE:
            is_bicubic = program[number, 3] == 1
            pixels, stride = resize(pixels, channels, rows, columns[0], len(columns), first, second, is_bicubic)
            rows, columns = _offsets(first, stride), _offsets(second, channels)
        else:
            rows = _cut(rows, program[number, 3], first, border)
            columns = _cut(columns, program[number, 4], second, border)
            if border == CONSTANT:
                for place in range(0, len(fill), channels):
                    for channel in range(channels):
                        fill[place + channel] = program[number, 6 + channel]
    write(pixels, channels, rows, columns, fill, affine, form, out)
