"""A pipeline's moves as compiled code, for use inside FFCV's decoder.

FFCV's stock operations resize with another filter than Pillow's, and draw their own random numbers. These give
torchvision's pixels for choices made outside. Crops and flips only edit a list of rows and a list of columns; pixels
are touched when an image is resized, and once at the end.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from speedtune.pipeline.program import Border, Instruction, Scale, Window

_WINDOW, _SCALE, _MIRROR = range(3)
_BORDERS = ("constant", "edge", "reflect", "symmetric")
_CONSTANT, _EDGE, _REFLECT, _SYMMETRIC = range(4)


def encode_program(program: list[Instruction], count: int) -> np.ndarray:
    """A table for each sample, with a row for each move: its kind, then its numbers."""
    programs = np.zeros((count, len(program), 9), np.int64)
    for instruction, row in zip(program, programs.transpose(1, 0, 2), strict=True):
        if isinstance(instruction, Window):
            border = instruction.border or Border()
            row[:, 0], row[:, 1:3], row[:, 3:5] = _WINDOW, instruction.sizes, instruction.corners
            row[:, 5], row[:, 6:] = _BORDERS.index(border.mode), border.fill
        elif isinstance(instruction, Scale):
            row[:, 0], row[:, 1:3], row[:, 3] = _SCALE, instruction.sizes, instruction.filter == "bicubic"
        else:
            row[:, 0], row[:, 1], row[:, 2] = _MIRROR, instruction.axis, instruction.chosen
    return programs


def _compiled(function: Callable[..., Any]) -> Any:
    options = {"nogil": True, "fastmath": True, "error_model": "numpy"}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # there is nowhere to keep the cache
        return numba.njit(**options)(function)


@_compiled
def _cut(lines: np.ndarray, start: int, length: int, border: int) -> np.ndarray:
    """A run of the rows or columns. One that is only fill is -1."""
    count = len(lines)
    cut = np.empty(length, np.int64)
    for place in range(length):
        at = start + place
        if 0 <= at < count:
            cut[place] = lines[at]
        elif border == _CONSTANT:
            cut[place] = -1
        elif border == _EDGE or count == 1:
            cut[place] = lines[0 if at < 0 else count - 1]
        else:
            period = 2 * count - (2 if border == _REFLECT else 0)
            at %= period
            cut[place] = lines[at if at < count else period - at - (border == _SYMMETRIC)]
    return cut


@_compiled
def _is_run(lines: np.ndarray) -> bool:
    for place in range(len(lines)):
        if lines[place] != lines[0] + place:
            return False
    return lines[0] >= 0


@_compiled
def _gather(image: np.ndarray, rows: np.ndarray, columns: np.ndarray, fill: np.ndarray) -> np.ndarray:
    result = np.empty((len(rows), len(columns), image.shape[2]), np.uint8)
    for y in range(len(rows)):
        for x in range(len(columns)):
            for channel in range(image.shape[2]):
                outside = rows[y] < 0 or columns[x] < 0
                result[y, x, channel] = fill[channel] if outside else image[rows[y], columns[x], channel]
    return result


@_compiled
def _taps(length: int, target: int, bicubic: bool) -> tuple[np.ndarray, np.ndarray]:
    """For each output line, the first input line that it draws on and the weights from there on."""
    step = length / target
    spread = max(step, 1.0)
    reach = spread * (2 if bicubic else 1)
    width = min(int(np.ceil(2 * reach)), length)
    starts = np.empty(target, np.uint64)
    weights = np.empty((target, width), np.float32)
    for line in range(target):
        centre = (line + 0.5) * step
        start = min(max(int(centre - reach + 0.5), 0), length - width)
        total = 0.0
        for tap in range(width):
            x = abs(start + tap + 0.5 - centre) / spread
            if not bicubic:
                weight = max(1 - x, 0.0)
            elif x < 1:
                weight = (1.5 * x - 2.5) * x * x + 1
            else:
                weight = ((-0.5 * x + 2.5) * x - 4) * x + 2 if x < 2 else 0.0
            weights[line, tap] = weight
            total += weight
        for tap in range(width):
            weights[line, tap] /= total
        starts[line] = start
    return starts, weights


@_compiled
def _resize(
    image: np.ndarray, top: int, left: int, rows: int, columns: int, height: int, width: int, bicubic: bool
) -> np.ndarray:
    """Resample the rectangle of `rows` x `columns` at `top`, `left`. Down the rows first, which vectorises."""
    channels = image.shape[2]
    lines = image.reshape(image.shape[0], -1)
    row_starts, row_weights = _taps(rows, height, bicubic)
    starts, weights = _taps(columns, width, bicubic)
    result = np.empty((height, width, channels), np.uint8)
    blend = np.empty(columns * channels, np.float32)
    sums = np.empty(width * channels, np.float32)
    zero, half, most = np.float32(0), np.float32(0.5), np.float32(255)
    one, two, three = np.uint64(1), np.uint64(2), np.uint64(3)  # unsigned, so that no index is checked for wrapping
    for y in range(height):
        for at in range(len(blend)):
            blend[at] = zero
        for tap in range(row_weights.shape[1]):
            weight = row_weights[y, tap]
            line = lines[top + np.int64(row_starts[y]) + tap, left * channels :]
            for at in range(len(blend)):
                blend[at] += weight * np.float32(line[at])
        for x in range(width):
            if channels == 3:
                red = green = blue = half
                place = starts[x] * three
                for tap in range(weights.shape[1]):
                    weight = weights[x, tap]
                    red += weight * blend[place]
                    green += weight * blend[place + one]
                    blue += weight * blend[place + two]
                    place += three
                sums[3 * x], sums[3 * x + 1], sums[3 * x + 2] = red, green, blue
            else:
                gray = half
                for tap in range(weights.shape[1]):
                    gray += weights[x, tap] * blend[starts[x] + np.uint64(tap)]
                sums[x] = gray
        target = result[y].reshape(-1)
        for at in range(len(sums)):
            target[at] = np.uint8(np.int32(min(max(sums[at], zero), most)))
    return result


@_compiled
def _write(
    image: np.ndarray, rows: np.ndarray, columns: np.ndarray, fill: np.ndarray, table: np.ndarray, out: np.ndarray
) -> None:
    channels = image.shape[2]
    lines = image.reshape(image.shape[0], -1)
    for channel in range(channels):
        values = table[channel]
        blank = values[fill[channel]]
        for y in range(len(rows)):
            line = np.uint64(max(rows[y], 0))
            for x in range(len(columns)):
                if rows[y] < 0 or columns[x] < 0:
                    out[channel, y, x] = blank
                else:
                    out[channel, y, x] = values[lines[line, np.uint64(columns[x] * channels + channel)]]


@_compiled
def render(image: np.ndarray, program: np.ndarray, table: np.ndarray, out: np.ndarray) -> None:
    """Run one sample's moves, and write it channels first. `table` holds each channel's output for 0 to 255."""
    rows, columns = np.arange(image.shape[0]), np.arange(image.shape[1])
    fill = program[0, 6:] if len(program) else np.zeros(3, np.int64)
    for number in range(len(program)):
        instruction = program[number]
        if instruction[0] == _MIRROR:
            if instruction[2] and instruction[1]:
                columns = columns[::-1].copy()
            elif instruction[2]:
                rows = rows[::-1].copy()
            continue
        if instruction[0] == _SCALE:
            flatten = not (_is_run(rows) and _is_run(columns))
        else:  # the lists can stand for one fill colour at a time
            flatten = instruction[5] == _CONSTANT and (rows.min() < 0 or columns.min() < 0)
        if flatten:
            image = _gather(image, rows, columns, fill)
            rows, columns = np.arange(len(rows)), np.arange(len(columns))
        if instruction[0] == _SCALE:
            image = _resize(
                image, rows[0], columns[0], len(rows), len(columns), instruction[1], instruction[2], instruction[3] == 1
            )
            rows, columns = np.arange(instruction[1]), np.arange(instruction[2])
        else:
            rows, columns = (
                _cut(rows, instruction[3], instruction[1], instruction[5]),
                _cut(columns, instruction[4], instruction[2], instruction[5]),
            )
            if instruction[5] == _CONSTANT:
                fill = instruction[6:]
    _write(image, rows, columns, fill, table, out)
