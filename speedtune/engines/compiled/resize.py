"""Resampling with Pillow's antialiased filters: down the rows into floats, then across, rounding once."""

import numpy as np

from speedtune.engines.compiled.simd import item, join, kernel, loader, multiply_add, shuffler, store, to_bytes
from speedtune.pipeline.opcodes import BILINEAR, BOX, LANCZOS

_REACH = (1.0, 2.0, 3.0, 0.5)
"""Of each filter, in pixels."""
_BLOCK = 32
"""Bytes of a row that are blended at a time."""
_ROWS = 4
"""Rows that go across together, and share the loading of each weight."""
_PIXEL = 4
"""Lanes for one pixel. Those beyond its channels hold junk, which the next pixel overwrites."""

_load_block, _load_pixel = loader(_BLOCK), loader(_PIXEL)
_first, _second, _third, _fourth = (shuffler(range(row * _PIXEL, (row + 1) * _PIXEL)) for row in range(_ROWS))


@kernel
def _taps(length: int, target: int, filter: int, offset: float, extent: float) -> tuple[np.ndarray, np.ndarray, int]:
    """For each output line, the first input line that it draws on and the weights from there on; and their count."""
    step = (extent if extent else length) / target
    spread = max(step, 1.0)
    reach, narrowing = spread * _REACH[filter], 1 / spread
    count = min(int(np.ceil(2 * reach)), length)
    starts, weights = np.empty(target, np.int64), np.empty(target * count, np.float32)
    for line in range(target):
        centre = offset + (line + 0.5) * step
        starts[line] = start = min(max(int(centre - reach + 0.5), 0), length - count)
        total = 0.0
        for tap in range(count):
            x = abs(start + tap + 0.5 - centre) * narrowing
            if filter == BILINEAR:
                weight = max(1 - x, 0.0)
            elif filter == BOX:
                weight = 1.0 if -0.5 < (start + tap - centre + 0.5) * narrowing <= 0.5 else 0.0
            elif filter == LANCZOS:
                angle = max(x, 1e-9) * np.pi
                weight = 3 * np.sin(angle) * np.sin(angle / 3) / (angle * angle) if x < 3 else 0.0
            elif x < 1:
                weight = (1.5 * x - 2.5) * x * x + 1
            else:
                weight = ((-0.5 * x + 2.5) * x - 4) * x + 2 if x < 2 else 0.0
            weights[line * count + tap] = weight
            total += weight
        share = 1 / total
        for tap in range(count):
            weights[line * count + tap] *= share
    return starts, weights, count


@kernel
def resize(
    pixels: np.ndarray, channels: int, rows: np.ndarray, left: int, columns: int, scale: np.ndarray
) -> tuple[np.ndarray, int]:
    """Resample `columns` pixels from the offset `left` of each of the `rows`. Gives flat bytes and their stride."""
    height, width, filter = int(scale[1]), int(scale[2]), int(scale[3])
    row_starts, row_weights, row_taps = _taps(len(rows), height, filter, scale[4], scale[6])
    starts, weights, taps = _taps(columns, width, filter, scale[5], scale[7])
    span = columns * channels
    lane, stride = span + _PIXEL, width * channels + _PIXEL
    blend, result = np.zeros(_ROWS * lane, np.float32), np.empty((height + _ROWS) * stride, np.uint8)
    for top in range(0, height, _ROWS):
        for row in range(min(_ROWS, height - top)):
            first, own = item(row_starts, top + row), (top + row) * row_taps
            if span >= _BLOCK:
                for start in range(0, span, _BLOCK):
                    at = left + min(start, span - _BLOCK)  # the last block overlaps the one before
                    block = multiply_add(_load_block(pixels, item(rows, first) + at), item(row_weights, own), 0)
                    for tap in range(1, row_taps):
                        below = _load_block(pixels, item(rows, first + tap) + at)
                        block = multiply_add(below, item(row_weights, own + tap), block)
                    store(blend, row * lane + at - left, block)
            else:
                for at in range(span):
                    total = np.float32(0)
                    for tap in range(row_taps):
                        value = item(pixels, item(rows, first + tap) + left + at)
                        total = multiply_add(value, item(row_weights, own + tap), total)
                    store(blend, row * lane + at, total)
        for x in range(width):
            at, weight = item(starts, x) * channels, item(weights, x * taps)
            one = multiply_add(_load_pixel(blend, at), weight, 0.5)
            two = multiply_add(_load_pixel(blend, at + lane), weight, 0.5)
            three = multiply_add(_load_pixel(blend, at + 2 * lane), weight, 0.5)
            four = multiply_add(_load_pixel(blend, at + 3 * lane), weight, 0.5)
            for tap in range(1, taps):
                at, weight = at + channels, item(weights, x * taps + tap)
                one = multiply_add(_load_pixel(blend, at), weight, one)
                two = multiply_add(_load_pixel(blend, at + lane), weight, two)
                three = multiply_add(_load_pixel(blend, at + 2 * lane), weight, three)
                four = multiply_add(_load_pixel(blend, at + 3 * lane), weight, four)
            packed, to = to_bytes(join(join(one, two), join(three, four))), top * stride + x * channels
            store(result, to, _first(packed))
            store(result, to + stride, _second(packed))
            store(result, to + 2 * stride, _third(packed))
            store(result, to + 3 * stride, _fourth(packed))
    return result, stride
