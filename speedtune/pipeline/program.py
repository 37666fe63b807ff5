"""The instructions for one batch, with every random choice already made. Each array has one row per sample."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Border:
    """The padding outside an image. `mode` is constant, edge, reflect or symmetric, as in `numpy.pad`."""

    mode: str = "constant"
    fill: tuple[int, ...] = (0,)

    def key(self) -> str:
        return f"Border(mode='{self.mode}', fill={self.fill})"


@dataclass(frozen=True)
class Crop:
    """An instruction to cut out a rectangle at `corners` (top, left) of `sizes` (height, width). It may overhang."""

    corners: np.ndarray
    sizes: np.ndarray
    border: Border | None = None
    """None means that the rectangle always lies inside the image."""


@dataclass(frozen=True)
class Scale:
    """An instruction to resize with antialiasing, as Pillow does. `filter` is bilinear or bicubic."""

    sizes: np.ndarray
    filter: str


@dataclass(frozen=True)
class Mirror:
    """An instruction to flip the chosen samples: upside down for axis 0, and left to right for axis 1."""

    chosen: np.ndarray
    axis: int


Instruction = Crop | Scale | Mirror
Program = list[Instruction]


def sizes_after(program: Program, sizes: np.ndarray) -> np.ndarray:
    return next((each.sizes for each in reversed(program) if not isinstance(each, Mirror)), sizes)
