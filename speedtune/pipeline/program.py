"""The instructions that an op gives an engine, with every random choice already made. Arrays have a row a sample."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Border:
    """What lies outside an image."""

    mode: str = "constant"
    """constant, edge, reflect or symmetric, as in `numpy.pad`."""
    fill: tuple[int, ...] = (0,)

    def key(self) -> str:
        return f"Border(mode='{self.mode}', fill={self.fill})"


@dataclass(frozen=True)
class Window:
    """Cut out a rectangle, which may reach outside the image."""

    corners: np.ndarray
    """Top and left."""
    sizes: np.ndarray
    """Height and width."""
    border: Border | None = None
    """None where the rectangle is sure to be inside."""


@dataclass(frozen=True)
class Scale:
    """Resample with antialiasing, as Pillow does."""

    sizes: np.ndarray
    filter: str
    """bilinear or bicubic."""


@dataclass(frozen=True)
class Mirror:
    chosen: np.ndarray
    axis: int
    """0 turns an image upside down, and 1 swaps left and right."""


Instruction = Window | Scale | Mirror
Program = list[Instruction]


def sizes_after(program: Program, sizes: np.ndarray) -> np.ndarray:
    return next((instruction.sizes for instruction in reversed(program) if not isinstance(instruction, Mirror)), sizes)
