"""Transform steps that run on a whole batch. Each draws the same random numbers as its torchvision step.

Libraries are given the random choices and never draw their own, so one seed gives the same augmentation in all of them.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from speedtune.engines.draws import Draws, as_float32, logarithms
from speedtune.errors import InputError
from speedtune.pipeline.program import Border, Crop, Mirror, Program, Scale

Size = tuple[int, int]
Margins = tuple[int, int, int, int]
"""The order is left, top, right, bottom."""


def _each(size: Size, sizes: np.ndarray) -> np.ndarray:
    return np.full(sizes.shape, size, np.int64)


class Op(ABC):
    """One geometric step of the user's transform, described by its settings."""

    random: ClassVar[bool] = False

    def count_draws(self, size: Size) -> int | None:
        """Return how many random numbers the op draws for an image of this size, or None if that count is random."""
        return 0

    def choose(self, draws: Draws, size: Size) -> tuple[Any, ...]:
        """Draw the random choices for one image, or as arrays for a whole batch if `draws` is `side_by_side`."""
        return ()

    def sizes_after(self, sizes: np.ndarray) -> np.ndarray:
        """Return the output height and width of each image. These never depend on a random choice."""
        return sizes

    @abstractmethod
    def program(self, sizes: np.ndarray, choices: np.ndarray) -> Program:
        """Return the op's instructions for a batch. Their types and order depend on neither argument."""

    @abstractmethod
    def key(self) -> str:
        """Return the op's part of the keys of results and copies. Stored keys depend on it, so it must not change."""


@dataclass(frozen=True)
class Resize(Op):
    size: tuple[int, ...]
    """The size is (height, width), or only the length of the shorter side."""
    filter: str
    max_size: int | None = None

    def key(self) -> str:
        return f"Resize(size={self.size}, filter='{self.filter}', max_size={self.max_size})"

    def sizes_after(self, sizes: np.ndarray) -> np.ndarray:
        if len(self.size) == 2:
            return _each((self.size[0], self.size[1]), sizes)
        short = np.full(len(sizes), self.size[0])
        long = short * sizes.max(axis=1) // sizes.min(axis=1)
        if self.max_size is not None:
            short = np.where(long > self.max_size, self.max_size * short // long, short)
            long = np.minimum(long, self.max_size)
        upright = (sizes[:, 1] <= sizes[:, 0])[:, None]
        return np.where(upright, np.stack([long, short], 1), np.stack([short, long], 1))

    def program(self, sizes: np.ndarray, choices: np.ndarray) -> Program:
        return [Scale(self.sizes_after(sizes), self.filter)]


@dataclass(frozen=True)
class _ToSize(Op):
    size: Size

    def sizes_after(self, sizes: np.ndarray) -> np.ndarray:
        return _each(self.size, sizes)


@dataclass(frozen=True)
class CenterCrop(_ToSize):
    def key(self) -> str:
        return f"CenterCrop(size={self.size})"

    def program(self, sizes: np.ndarray, choices: np.ndarray) -> Program:
        spare = sizes - self.size
        corners = np.where(spare >= 0, np.rint(spare / 2), -(-spare // 2)).astype(np.int64)
        return [Crop(corners, _each(self.size, sizes), Border())]


@dataclass(frozen=True)
class Pad(Op):
    margins: Margins
    border: Border

    def key(self) -> str:
        return f"Pad(margins={self.margins}, border={self.border.key()})"

    def sizes_after(self, sizes: np.ndarray) -> np.ndarray:
        left, top, right, bottom = self.margins
        return sizes + np.array([top + bottom, left + right])

    def program(self, sizes: np.ndarray, choices: np.ndarray) -> Program:
        return [Crop(_each((-self.margins[1], -self.margins[0]), sizes), self.sizes_after(sizes), self.border)]


@dataclass(frozen=True)
class RandomCrop(_ToSize):
    """A crop at a random position, after optional padding."""

    random = True
    margins: Margins
    pad_if_needed: bool
    border: Border
    is_v2: bool = False
    """v2 draws nothing for an axis that the crop fills exactly. v1 skips its draws only if the crop fills both."""

    def key(self) -> str:
        padding = f"margins={self.margins}, pad_if_needed={self.pad_if_needed}, border={self.border.key()}"
        return f"RandomCrop(size={self.size}, {padding})"

    def _room(self, size: Size, axis: int) -> tuple[int, int]:
        """Return the padding before the image along an axis, and by how much the padded image exceeds the crop."""
        before, after = self.margins[1 - axis :: 2]
        spare = size[axis] + before + after - self.size[axis]
        if spare < 0 and not self.pad_if_needed:
            raise InputError(f"RandomCrop{self.size} is larger than an image of {size[0]}x{size[1]}.")
        return before - min(0, spare), abs(spare)

    def sizes_after(self, sizes: np.ndarray) -> np.ndarray:
        for axis in (0, 1):
            self._room(sizes[sizes[:, axis].argmin()].tolist(), axis)
        return _each(self.size, sizes)

    def count_draws(self, size: Size) -> int:
        sides = sum(self._room(size, axis)[1] > 0 for axis in (0, 1))
        return sides if self.is_v2 else 2 * bool(sides)

    def choose(self, draws: Draws, size: Size) -> tuple[Any, ...]:
        rooms = self._room(size, 0), self._room(size, 1)
        always = not self.is_v2 and (rooms[0][1] or rooms[1][1])
        return tuple((draws.below(spare + 1) if spare or always else 0) - before for before, spare in rooms)

    def program(self, sizes: np.ndarray, choices: np.ndarray) -> Program:
        return [
            Crop(choices, _each(self.size, sizes), self.border if any(self.margins) or self.pad_if_needed else None)
        ]


@dataclass(frozen=True)
class RandomResizedCrop(_ToSize):
    random = True
    scale: tuple[float, float]
    ratio: tuple[float, float]
    filter: str

    def key(self) -> str:
        return f"RandomResizedCrop(size={self.size}, scale={self.scale}, ratio={self.ratio}, filter='{self.filter}')"

    def count_draws(self, size: Size) -> None:
        return None

    def choose(self, draws: Draws, size: Size) -> tuple[Any, ...]:
        return draws.box((size[1], size[0]), self.scale, self.ratio, logarithms(*self.ratio))

    def program(self, sizes: np.ndarray, choices: np.ndarray) -> Program:
        return [Crop(choices[:, :2], choices[:, 2:]), Scale(_each(self.size, sizes), self.filter)]


@dataclass(frozen=True)
class Flip(Op):
    random = True
    axis: int
    p: float

    def key(self) -> str:
        return f"Flip(axis={self.axis}, p={self.p})"

    def count_draws(self, size: Size) -> int:
        return 1

    def choose(self, draws: Draws, size: Size) -> tuple[Any, ...]:
        return (draws.rand() < as_float32(self.p),)

    def program(self, sizes: np.ndarray, choices: np.ndarray) -> Program:
        return [Mirror(choices[:, 0] != 0, self.axis)]
