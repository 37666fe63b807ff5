"""Write an image's listed rows and columns into a batch: flipped, split into channels and normalised in one pass."""

import numpy as np

from speedtune.engines.compiled.simd import item, kernel, loader, scale_and_shift, shuffler, store
from speedtune.engines.compiled.tables import INTERLEAVED, PLANAR

_BLOCK = 16
"""Pixels that are written at a time."""

_load_gray, _load_colour = loader(_BLOCK), loader(3 * _BLOCK)
_flip_gray = shuffler(reversed(range(_BLOCK)))
_flip_colour = shuffler(3 * pixel + channel for pixel in reversed(range(_BLOCK)) for channel in range(3))
_red, _green, _blue = (shuffler(range(channel, 3 * _BLOCK, 3)) for channel in range(3))


@kernel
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
    return start, end, step < 0


@kernel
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
    """`out` is bytes, also where floats are written to it."""
    width, plane, last = len(columns), len(rows) * len(columns), len(affine) - 1
    scales = affine[0, 0], affine[min(1, last), 0], affine[last, 0]
    biases = affine[0, 1], affine[min(1, last), 1], affine[last, 1]
    run_start, run_end, backwards = _middle_run(columns, channels)
    for y in range(len(rows)):
        row = item(rows, y)
        start, end = (run_start, run_end) if row >= 0 and run_end - run_start >= _BLOCK else (0, 0)
        for block in range(start, end, _BLOCK):
            x = min(block, end - _BLOCK)  # the last block overlaps the one before
            at, to = row + item(columns, x + _BLOCK - 1 if backwards else x), y * width + x
            if channels == 1:
                gray = _flip_gray(_load_gray(pixels, at)) if backwards else _load_gray(pixels, at)
                if form in (INTERLEAVED, PLANAR):
                    store(out, to, gray)
                else:
                    store(out, 4 * to, scale_and_shift(gray, scales[0], biases[0]))
                continue
            colour = _flip_colour(_load_colour(pixels, at)) if backwards else _load_colour(pixels, at)
            if form == INTERLEAVED:
                store(out, 3 * to, colour)
            elif form == PLANAR:
                store(out, to, _red(colour))
                store(out, to + plane, _green(colour))
                store(out, to + 2 * plane, _blue(colour))
            else:
                store(out, 4 * to, scale_and_shift(_red(colour), scales[0], biases[0]))
                store(out, 4 * (to + plane), scale_and_shift(_green(colour), scales[1], biases[1]))
                store(out, 4 * (to + 2 * plane), scale_and_shift(_blue(colour), scales[2], biases[2]))
        # What is left on both sides of the run: borders, or all of a narrow row.
        for channel in range(channels):
            scale, bias = item(affine, 2 * min(channel, last)), item(affine, 2 * min(channel, last) + 1)
            for rest in range(width - (end - start)):
                x = rest if rest < start else rest + end - start
                column, to = item(columns, x), y * width + x
                value = item(fill, channel) if row < 0 or column < 0 else item(pixels, row + column + channel)
                if form == INTERLEAVED:
                    store(out, channels * to + channel, value)
                elif form == PLANAR:
                    store(out, to + channel * plane, value)
                else:
                    store(out, 4 * (to + channel * plane), scale_and_shift(value, scale, bias))
