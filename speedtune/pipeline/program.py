"""The instructions that an op gives an engine, with every random choice already made. Arrays have a row a sample."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from speedtune.pipeline.opcodes import BORDERS, ERASE, FILTERS, MIRROR, SCALE, WIDTH, WINDOW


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
    """One of `FILTERS`. Only the compiled engine takes others than bilinear and bicubic."""
    boxes: np.ndarray | None = None
    """For that engine too: the top, left, height and width to resample, if that is not quite all."""


@dataclass(frozen=True)
class Mirror:
    chosen: np.ndarray
    axis: int
    """0 turns an image upside down, and 1 swaps left and right."""


@dataclass(frozen=True)
class Rows:
    """Any instructions, as `opcodes` describes them. Only the compiled engine takes these."""

    table: np.ndarray
    """Samples x rows x `WIDTH`."""
    data: Sequence[np.ndarray] = ()
    sizes: np.ndarray | None = None
    """Afterwards, if they change."""


Instruction = Window | Scale | Mirror | Rows
Program = list[Instruction]


def sizes_after(program: Program, sizes: np.ndarray) -> np.ndarray:
    changed = (each.sizes for each in reversed(program) if not isinstance(each, Mirror) and each.sizes is not None)
    return next(changed, sizes)


def erases(program: Program) -> bool:
    """Whether it writes to the floats, which must then be made at once."""
    return any(isinstance(each, Rows) and (each.table[..., 0] == ERASE).any() for each in program)


def as_rows(program: Program, count: int) -> np.ndarray:
    lengths = [each.table.shape[1] if isinstance(each, Rows) else 1 for each in program]
    table, start = np.zeros((count, sum(lengths), WIDTH)), 0
    for each, length in zip(program, lengths, strict=True):
        if isinstance(each, Rows):
            table[:, start : start + length] = each.table
        elif isinstance(each, Window):
            row, border = table[:, start], each.border or Border()
            row[:, 0], row[:, 1:3], row[:, 3:5] = WINDOW, each.sizes, each.corners
            row[:, 5], row[:, 6:9] = BORDERS.index(border.mode), border.fill
        elif isinstance(each, Scale):
            row = table[:, start]
            row[:, 0], row[:, 1:3], row[:, 3] = SCALE, each.sizes, FILTERS.index(each.filter)
            row[:, 4:8] = 0 if each.boxes is None else each.boxes
        else:
            table[:, start, 0], table[:, start, 1] = each.chosen * MIRROR, each.axis
        start += length
    return table
