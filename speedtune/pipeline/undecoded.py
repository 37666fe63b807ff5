"""Decode images after their crops have been drawn, so that JPEG rows below a crop are never decoded."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from speedtune.pipeline.program import Crop, Program
from speedtune.sources.decode import decode_top, jpeg_size


class Undecoded:
    """The image files of one batch. JPEG sizes come from their headers, and other files are decoded at once."""

    def __init__(self, files: Sequence[Any], decode: Callable[[int], np.ndarray]) -> None:
        """Read the sizes of `files`. `decode(i)` must return the whole of image `i`."""
        self._files, self._decode, sizes = files, decode, list(map(jpeg_size, files))
        self._whole = {place: decode(place) for place, size in enumerate(sizes) if size is None}
        self.sizes = np.array([size or self._whole[place].shape[:2] for place, size in enumerate(sizes)], np.int64)

    def decoded_for(self, program: Program) -> list[np.ndarray]:
        first, bottoms = program[0] if program else None, self.sizes[:, 0]
        if isinstance(first, Crop) and first.border is None:
            bottoms = (first.corners + first.sizes)[:, 0]
        return [self._top(place, bottom) for place, bottom in enumerate(bottoms.tolist())]

    def _top(self, place: int, rows: int) -> np.ndarray:
        if place in self._whole:
            return self._whole[place]
        with suppress(ValueError):
            return decode_top(self._files[place], int(self.sizes[place, 0]), rows)
        return self._decode(place)
