"""Write an image's listed rows and columns into a batch: flipped, split into channels and normalised in one pass."""

import numpy as np

from speedtune.engines.compiled.simd import (
    inner_kernel,
    item,
    loader,
    scale_and_shift,
    shuffler,
    shuffler_of_three,
    store,
)
from speedtune.engines.compiled.tables import INTERLEAVED, PLANAR

BLOCK = 16
"""Pixels that are written at a time."""

_load, _flip = loader(BLOCK), shuffler(reversed(range(BLOCK)))
_red, _green, _blue = (shuffler_of_three(range(channel, 3 * BLOCK, 3)) for channel in range(3))
_FLIPPED = [3 * pixel + channel for pixel in reversed(range(BLOCK)) for channel in range(3)]
_head, _middle, _tail = (shuffler_of_three(_FLIPPED[third * BLOCK :][:BLOCK]) for third in range(3))


@inner_kernel
def _middle_run(columns: np.ndarray, channels: int) -> tuple[int, int, bool]:
    """The start and end of the neighbouring columns around the middle one, and whether they run backwards."""
    start = len(columns) // 2
    end = start + 1
    if end >= len(columns) or columns[start] < 0 or abs(columns[end] - columns[start]) != channels:
        return 0, 0, False
    step = columns[end] - columns[start]
    while end < len(columns) and columns[end] >= 0 and columns[end] - columns[end - 1] == step:
        end += 1
    while start > 0 and columns[start - 1] >= 0 and columns[start] - columns[start - 1] == step:
        start -= 1
    return (start, end, step < 0) if end - start >= BLOCK else (0, 0, False)


@inner_kernel
def _write_block(
    pixels: np.ndarray,
    at: int,
    backwards: bool,
    channels: int,
    affine: tuple[float, ...],
    form: int,
    out: np.ndarray,
    to: int,
    plane: int,
) -> None:
    first = _load(pixels, at)
    if channels == 1:
        gray = _flip(first) if backwards else first
        if form in (INTERLEAVED, PLANAR):
            store(out, to, gray)
        else:
            store(out, 4 * to, scale_and_shift(gray, affine[0], affine[1]))
        return
    parts = first, _load(pixels, at + BLOCK), _load(pixels, at + 2 * BLOCK)
    if form == INTERLEAVED:
        if backwards:
            parts = _head(*parts), _middle(*parts), _tail(*parts)
        store(out, 3 * to, parts[0])
        store(out, 3 * to + BLOCK, parts[1])
        store(out, 3 * to + 2 * BLOCK, parts[2])
        return
    red, green, blue = _red(*parts), _green(*parts), _blue(*parts)
    if backwards:
        red, green, blue = _flip(red), _flip(green), _flip(blue)
    if form == PLANAR:
        store(out, to, red)
        store(out, to + plane, green)
        store(out, to + 2 * plane, blue)
    else:
        store(out, 4 * to, scale_and_shift(red, affine[0], affine[1]))
        store(out, 4 * (to + plane), scale_and_shift(green, affine[2], affine[3]))
        store(out, 4 * (to + 2 * plane), scale_and_shift(blue, affine[4], affine[5]))


@inner_kernel
def write(
    pixels: np.ndarray,
    channels: int,
    rows: np.ndarray,
    columns: np.ndarray,
    fill: np.ndarray,
    affine: np.ndarray,
    form: int,
    out: np.ndarray,
) -> None:
    """`fill` is a block of pixels in the fill colour. `out` is bytes, also where floats are written to it."""
    width, plane, last = len(columns), len(rows) * len(columns), len(affine) - 1
    green = min(1, last)
    factors = affine[0, 0], affine[0, 1], affine[green, 0], affine[green, 1], affine[last, 0], affine[last, 1]
    start, end, backwards = _middle_run(columns, channels)
    is_fill_around = end > start
    for x in range(width):
        is_fill_around &= start <= x < end or item(columns, x) < 0
    for y in range(len(rows)):
        row, line = item(rows, y), y * width
        # Blocks overlap where a stretch is no multiple of them, so the fill goes first.
        if width >= BLOCK and (row < 0 or is_fill_around):
            x, gap = 0, width if row < 0 else start
            while (x := x if x < gap else max(x, end)) < width:
                _write_block(fill, 0, False, channels, factors, form, out, line + min(x, width - BLOCK), plane)
                x += BLOCK
        else:
            for rest in range(width - (end - start)):
                x = rest if rest < start else rest + end - start
                column = item(columns, x)
                for channel in range(channels):
                    value = item(fill, channel) if row < 0 or column < 0 else item(pixels, row + column + channel)
                    if form == INTERLEAVED:
                        store(out, channels * (line + x) + channel, value)
                    elif form == PLANAR:
                        store(out, line + x + channel * plane, value)
                    else:
                        scale, bias = item(affine, 2 * min(channel, last)), item(affine, 2 * min(channel, last) + 1)
                        store(out, 4 * (line + x + channel * plane), scale_and_shift(value, scale, bias))
        for block in range(start, end if row >= 0 else 0, BLOCK):
            x = min(block, end - BLOCK)
            at = row + item(columns, x + BLOCK - 1 if backwards else x)
            _write_block(pixels, at, backwards, channels, factors, form, out, line + x, plane)
