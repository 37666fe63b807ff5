"""Ops that rotate, shear, shift or tilt an image, and keep its size."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from speedtune.pipeline.augment import Range, RowOp
from speedtune.pipeline.opcodes import WARP, rows_of
from speedtune.pipeline.ops import up_to

Pair = tuple[Any, Any]
"""Across and down: numbers, or arrays with one for each sample."""


@dataclass(frozen=True)
class Sampling:
    """How a warp makes its pixels."""

    filter: int
    style: int
    fill: tuple[float, ...]

    def rows(self, sizes: np.ndarray, *coefficients: Any) -> np.ndarray:
        return rows_of(len(sizes), WARP, *sizes.T, self.filter, self.style, *self.fill, *coefficients)

    def affine(self, sizes: np.ndarray, centre: Pair, degrees: Any, shift: Pair, scale: Any, shear: Pair) -> np.ndarray:
        """With the meaning that torchvision's `affine` gives them. The rows hold the way back, from result to image."""
        turn, lean, tilt = np.radians(degrees), np.tan(np.radians(shear[0])), np.radians(shear[1])
        e, d = np.cos(turn - tilt) / np.cos(tilt) / scale, -np.sin(turn - tilt) / np.cos(tilt) / scale
        b, a = e * lean + np.sin(turn) / scale, d * lean + np.cos(turn) / scale
        x, y = centre[0] + shift[0], centre[1] + shift[1]
        return self.rows(sizes, a, b, centre[0] - a * x - b * y, d, e, centre[1] - d * x - e * y)


@dataclass(frozen=True)
class Affine(RowOp):
    sampling: Sampling
    degrees: Range
    centre: tuple[float, float] | None = None
    shift: tuple[float, float] = (0.0, 0.0)
    """The greatest, as shares of the width and the height."""
    scale: Range = (1.0, 1.0)
    shear: tuple[Range, Range] = ((0.0, 0.0), (0.0, 0.0))

    def rows(self, sizes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        ranges = self.degrees, self.scale, *self.shear
        degrees, scale, across, down = (rng.uniform(*each, len(sizes)) for each in ranges)
        sides = sizes.T[::-1]
        right, lower = np.rint(rng.uniform(-1, 1, sides.shape) * sides * np.array(self.shift)[:, None])
        centre = self.centre or (sides[0] / 2, sides[1] / 2)
        return self.sampling.affine(sizes, centre, degrees, (right, lower), scale, (across, down))


_CORNERS = np.array([(0, 0), (1, 0), (1, 1), (0, 1)])


@dataclass(frozen=True)
class Perspective(RowOp):
    sampling: Sampling
    distortion: float

    def rows(self, sizes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        sides = sizes[:, None, ::-1].repeat(4, axis=1)
        corners = _CORNERS * (sides - 1)
        moved = corners + (1 - 2 * _CORNERS) * up_to((self.distortion * (sides // 2)).astype(np.int64), rng)
        equations = np.zeros((len(sizes), 4, 2, 8))
        equations[:, :, 0, 0:2] = equations[:, :, 1, 3:5] = moved
        equations[:, :, 0, 2] = equations[:, :, 1, 5] = 1
        equations[..., 6:] = -corners[..., None] * moved[:, :, None]
        solved = np.linalg.pinv(equations.reshape(-1, 8, 8)) @ corners.reshape(-1, 8, 1)  # corners may coincide
        return self.sampling.rows(sizes, *solved[..., 0].T)
