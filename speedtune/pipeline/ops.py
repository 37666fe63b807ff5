"""The geometric ops of a pipeline. Each draws its choices for a whole batch, from torchvision's distributions.

Libraries are handed the choices and never draw their own, so one seed gives one augmentation in all of them.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from speedtune.errors import InputError
from speedtune.pipeline.program import Border, Mirror, Program, Scale, Window

Size = tuple[int, int]
Margins = tuple[int, int, int, int]
"""Left, top, right and bottom."""


def _each(size: Size, sizes: np.ndarray) -> np.ndarray:
    return np.full(sizes.shape, size, np.int64)


def up_to(most: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Uniform whole numbers from 0 to `most`. `rng.integers` takes several times as long with an array of bounds."""
    return (rng.random(most.shape) * (most + 1)).astype(np.int64)


def ten_rectangles(
    sizes: np.ndarray, scale: tuple[float, float], ratio: tuple[float, float], rng: np.random.Generator
) -> np.ndarray:
    """Heights and widths for each image, by their share of its area and their width over height."""
    tries = (len(sizes), 10)
    area = sizes.prod(axis=1, keepdims=True) * rng.uniform(*scale, tries)
    aspect = np.exp(rng.uniform(np.log(ratio[0]), np.log(ratio[1]), tries))
    return np.rint(np.sqrt(np.stack([area / aspect, area * aspect], 2))).astype(np.int64)


class Op(ABC):
    random: ClassVar[bool] = False

    @abstractmethod
    def draw(self, sizes: np.ndarray, rng: np.random.Generator) -> Program:
        """For images of these heights and widths. The instructions' kinds and order depend on neither argument."""

    def key(self) -> str:
        """Its line in the keys of results and copies, which never changes. Only the ops of this file have one."""
        raise NotImplementedError


@dataclass(frozen=True)
class Resize(Op):
    size: tuple[int, ...]
    """Height and width, or the shorter side alone."""
    filter: str
    max_size: int | None = None

    def key(self) -> str:
        return f"Resize(size={self.size}, filter='{self.filter}', max_size={self.max_size})"

    def draw(self, sizes: np.ndarray, rng: np.random.Generator) -> Program:
        if len(self.size) == 2:
            return [Scale(_each((self.size[0], self.size[1]), sizes), self.filter)]
        short = np.full(len(sizes), self.size[0])
        long = short * sizes.max(axis=1) // sizes.min(axis=1)
        if self.max_size is not None:
            short = np.where(long > self.max_size, self.max_size * short // long, short)
            long = np.minimum(long, self.max_size)
        upright = (sizes[:, 1] <= sizes[:, 0])[:, None]
        return [Scale(np.where(upright, np.stack([long, short], 1), np.stack([short, long], 1)), self.filter)]


@dataclass(frozen=True)
class CenterCrop(Op):
    size: Size

    def key(self) -> str:
        return f"CenterCrop(size={self.size})"

    def draw(self, sizes: np.ndarray, rng: np.random.Generator) -> Program:
        spare = sizes - self.size
        corners = np.where(spare >= 0, np.rint(spare / 2), -(-spare // 2)).astype(np.int64)
        return [Window(corners, _each(self.size, sizes), Border())]


@dataclass(frozen=True)
class Pad(Op):
    margins: Margins
    border: Border

    def key(self) -> str:
        return f"Pad(margins={self.margins}, border={self.border.key()})"

    def draw(self, sizes: np.ndarray, rng: np.random.Generator) -> Program:
        left, top, right, bottom = self.margins
        return [Window(_each((-top, -left), sizes), sizes + np.array([top + bottom, left + right]), self.border)]


@dataclass(frozen=True)
class RandomCrop(Op):
    random = True
    size: Size
    margins: Margins
    pad_if_needed: bool
    border: Border

    def key(self) -> str:
        padding = f"margins={self.margins}, pad_if_needed={self.pad_if_needed}, border={self.border.key()}"
        return f"RandomCrop(size={self.size}, {padding})"

    def padded(self, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where each image starts inside its padded form, and that form's size."""
        left, top, right, bottom = self.margins
        padded = sizes + np.array([top + bottom, left + right])
        lacking = np.maximum(np.array(self.size) - padded, 0) * self.pad_if_needed
        return lacking + np.array([top, left]), padded + 2 * lacking

    def draw(self, sizes: np.ndarray, rng: np.random.Generator) -> Program:
        start, padded = self.padded(sizes)
        spare = padded - self.size
        if spare.min() < 0:
            small = padded[spare.min(axis=1).argmin()].tolist()
            raise InputError(f"RandomCrop{self.size} is larger than an image of {small[0]}x{small[1]}.")
        border = self.border if any(self.margins) or self.pad_if_needed else None
        return [Window(up_to(spare, rng) - start, _each(self.size, sizes), border)]


@dataclass(frozen=True)
class RandomResizedCrop(Op):
    random = True
    size: Size
    scale: tuple[float, float]
    ratio: tuple[float, float]
    filter: str

    def key(self) -> str:
        return f"RandomResizedCrop(size={self.size}, scale={self.scale}, ratio={self.ratio}, filter='{self.filter}')"

    def draw(self, sizes: np.ndarray, rng: np.random.Generator) -> Program:
        # Ten tries each; the first that fits counts, and with none the crop is the largest central one.
        tried = ten_rectangles(sizes, self.scale, self.ratio, rng)
        fits = np.asarray(((tried > 0) & (tried <= sizes[:, None])).all(axis=2))
        found = fits.any(axis=1, keepdims=True)
        heights, widths = sizes.T
        central = np.minimum(sizes, np.rint(np.stack([widths / self.ratio[0], heights * self.ratio[1]], 1)))
        crops = np.where(found, tried[np.arange(len(sizes)), fits.argmax(axis=1)], central.astype(np.int64))
        corners = np.where(found, up_to(sizes - crops, rng), (sizes - crops) // 2)
        return [Window(corners, crops), Scale(_each(self.size, sizes), self.filter)]


@dataclass(frozen=True)
class Flip(Op):
    random = True
    axis: int
    p: float

    def key(self) -> str:
        return f"Flip(axis={self.axis}, p={self.p})"

    def draw(self, sizes: np.ndarray, rng: np.random.Generator) -> Program:
        return [Mirror(rng.random(len(sizes)) < self.p, self.axis)]
