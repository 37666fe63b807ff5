"""Image files that are decoded once a program is drawn, and only as far down and as finely as it needs."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from speedtune.pipeline.program import Program, Scale, Window
from speedtune.sources.decode import decode_top, jpeg_size

_SPARE = 2
"""A smaller scale must leave this many pixels for each one of the result, along both sides."""
_MOST_HALVINGS = 3
_SMOOTH = ("bilinear", "bicubic", "lanczos")


class Undecoded:
    def __init__(self, files: Sequence[Any], decode: Callable[[int], np.ndarray]) -> None:
        """`decode` gives all of the image at a place in `files`."""
        self._files, self._decode, sizes = files, decode, list(map(jpeg_size, files))
        self._whole = {place: decode(place) for place, size in enumerate(sizes) if size is None}
        self.sizes = np.array([size or self._whole[place].shape[:2] for place, size in enumerate(sizes)], np.int64)

    def decoded_for(self, program: Program) -> tuple[list[np.ndarray], Program]:
        """The pixels, and a program that gives the same from them."""
        first = program[0] if program else None
        is_cropped = isinstance(first, Window) and first.border is None
        window = first if isinstance(first, Window) and is_cropped else Window(np.zeros_like(self.sizes), self.sizes)
        scale, rest = next(iter(program[is_cropped:]), None), program[is_cropped + 1 :]
        shrinks = np.ones(len(self.sizes), np.int64)
        if isinstance(scale, Scale) and scale.filter in _SMOOTH:
            room = (window.sizes / (_SPARE * scale.sizes)).min(axis=1)
            shrinks = 2 ** np.log2(room).clip(0, _MOST_HALVINGS).astype(np.int64)
        bottoms = (window.corners + window.sizes)[:, 0].tolist()
        images = [self._top(place, bottom, shrinks) for place, bottom in enumerate(bottoms)]
        if not isinstance(scale, Scale) or (shrinks == 1).all():
            return images, program
        starts, extents = window.corners / shrinks[:, None], window.sizes / shrinks[:, None]
        corners, ends = np.floor(starts).astype(np.int64), np.ceil(starts + extents).astype(np.int64)
        exact = Scale(scale.sizes, scale.filter, np.hstack([starts - corners, extents]))
        return images, [Window(corners, ends - corners), exact, *rest]

    def _top(self, place: int, rows: int, shrinks: np.ndarray) -> np.ndarray:
        if place not in self._whole:
            height, width = self.sizes[place].tolist()
            with suppress(ValueError):
                return decode_top(self._files[place], (height, width), rows, int(shrinks[place]))
        shrinks[place] = 1
        return self._whole[place] if place in self._whole else self._decode(place)
