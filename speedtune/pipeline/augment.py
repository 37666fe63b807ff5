"""Ops that change colours, filter or erase, and those that choose among other ops. All keep an image's size."""

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np

from speedtune.pipeline import opcodes
from speedtune.pipeline.opcodes import rows_of
from speedtune.pipeline.ops import Op, ten_rectangles, up_to
from speedtune.pipeline.program import Program, Rows, as_rows

Range = tuple[float, float]


class RowOp(Op):
    random = True

    @abstractmethod
    def rows(self, sizes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Samples x rows x numbers, in new memory."""

    def draw(self, sizes: np.ndarray, rng: np.random.Generator) -> Program:
        return [Rows(self.rows(sizes, rng))]


@dataclass(frozen=True)
class Fixed(RowOp):
    """The same rows for every sample."""

    same: tuple[opcodes.Row, ...]

    def rows(self, sizes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return np.concatenate([rows_of(len(sizes), *row) for row in self.same], axis=1)


@dataclass(frozen=True)
class Adjust(RowOp):
    """One of a colour jitter's parts."""

    opcode: int
    factors: Range
    style: int

    def rows(self, sizes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return rows_of(len(sizes), self.opcode, rng.uniform(*self.factors, len(sizes)), self.style)


@dataclass(frozen=True)
class GaussianBlur(RowOp):
    kernel: tuple[int, int]
    """Width and height."""
    sigmas: Range

    def rows(self, sizes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        sigmas = rng.uniform(*self.sigmas, len(sizes))
        return rows_of(len(sizes), opcodes.BLUR, sigmas, sigmas, *self.kernel)


def _rows_of_all(ops: tuple[Op, ...], sizes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return as_rows([instruction for op in ops for instruction in op.draw(sizes, rng)], len(sizes))


@dataclass(frozen=True)
class Apply(RowOp):
    """All of the ops, or none."""

    ops: tuple[Op, ...]
    p: float

    def rows(self, sizes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        table = _rows_of_all(self.ops, sizes, rng)
        table[rng.random(len(sizes)) >= self.p] = opcodes.NOTHING
        return table


def _side_by_side(ops: tuple[Op, ...], sizes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Samples x ops x rows x numbers."""
    parts = [_rows_of_all((op,), sizes, rng) for op in ops]
    table = np.zeros((len(sizes), len(ops), max((part.shape[1] for part in parts), default=0), opcodes.WIDTH))
    for place, part in enumerate(parts):
        table[:, place, : part.shape[1]] = part
    return table


@dataclass(frozen=True)
class Choice(RowOp):
    ops: tuple[Op, ...]
    shares: tuple[float, ...]

    def rows(self, sizes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        chosen = rng.choice(len(self.ops), len(sizes), p=self.shares)
        return _side_by_side(self.ops, sizes, rng)[np.arange(len(sizes)), chosen]


@dataclass(frozen=True)
class Shuffle(RowOp):
    """All of the ops, in any order."""

    ops: tuple[Op, ...]

    def rows(self, sizes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        orders = rng.random((len(sizes), len(self.ops))).argsort(axis=1)
        table = _side_by_side(self.ops, sizes, rng)[np.arange(len(sizes))[:, None], orders]
        return table.reshape(len(sizes), table.shape[1] * table.shape[2], opcodes.WIDTH)


@dataclass(frozen=True)
class Erase(Op):
    random = True
    opcode: int
    """ERASE on floats, and FILL on bytes."""
    p: float
    scale: Range
    ratio: Range
    colour: tuple[float, ...] | None
    """None for noise."""

    def draw(self, sizes: np.ndarray, rng: np.random.Generator) -> Program:
        # Ten tries each; the first that fits counts, and with none nothing is erased.
        count, tried = len(sizes), ten_rectangles(sizes, self.scale, self.ratio, rng)[..., ::-1]
        fits = np.asarray((tried < sizes[:, None]).all(axis=2))
        boxes, chosen = tried[np.arange(count), fits.argmax(axis=1)], fits.any(axis=1) & (rng.random(count) < self.p)
        corners = up_to(sizes - boxes, rng)
        noise = [] if self.colour else [rng.standard_normal((3, *box), np.float32) for box in boxes[chosen].tolist()]
        which = chosen.cumsum() - 1 if noise else -1
        return [
            Rows(rows_of(count, self.opcode * chosen, *corners.T, *boxes.T, *self.colour or (0, 0, 0), which), noise)
        ]
