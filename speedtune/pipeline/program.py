"""The instructions that ops give for a batch, with every random choice made. Arrays have a row for each sample."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Border:
    """What lies outside an image."""

    mode: str = "constant"
    """It is constant, edge, reflect or symmetric, as in `numpy.pad`."""
    fill: tuple[int, ...] = (0,)

    def key(self) -> str:
        return f"Border(mode='{self.mode}', fill={self.fill})"


@dataclass(frozen=True)
class Crop:
    """Cut out a rectangle, which may reach outside the image."""

    corners: np.ndarray
    """Each row holds a top and a left edge."""
    sizes: np.ndarray
    """Each row holds a height and a width."""
    border: Border | None = None
    """It is None where the rectangle is sure to be inside."""


@dataclass(frozen=True)
class Scale:
    """Resample with antialiasing, as Pillow does."""

    sizes: np.ndarray
    filter: str
    """It is bilinear or bicubic."""


@dataclass(frozen=True)
class Mirror:
    """Flip the chosen samples."""

    chosen: np.ndarray
    axis: int
    """0 turns an image upside down, and 1 swaps left and right."""


Instruction = Crop | Scale | Mirror
Program = list[Instruction]


def sizes_after(program: Program, sizes: np.ndarray) -> np.ndarray:
    return next((each.sizes for each in reversed(program) if not isinstance(each, Mirror)), sizes)
