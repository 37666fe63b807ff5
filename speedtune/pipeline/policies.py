"""torchvision's AutoAugment, RandAugment and TrivialAugmentWide. Their magnitudes come from the user's own object."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from speedtune.pipeline import opcodes
from speedtune.pipeline.augment import RowOp
from speedtune.pipeline.warps import Sampling

KINDS = {
    **dict.fromkeys(["ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate"], opcodes.WARP),
    "Brightness": opcodes.BRIGHTNESS,
    "Color": opcodes.SATURATION,
    "Contrast": opcodes.CONTRAST,
    "Sharpness": opcodes.SHARPNESS,
    "Posterize": opcodes.POSTERIZE,
    "Solarize": opcodes.SOLARIZE,
    "Invert": opcodes.SOLARIZE,
    "AutoContrast": opcodes.AUTOCONTRAST,
    "Equalize": opcodes.EQUALIZE,
    "Identity": opcodes.NOTHING,
}
NAMES = list(KINDS)
_OPCODES = np.array(list(KINDS.values()))
_IS_A_FACTOR = (_OPCODES >= opcodes.BRIGHTNESS) & (_OPCODES <= opcodes.SHARPNESS)


@dataclass(frozen=True)
class Space:
    """Kinds are numbered as in `NAMES`."""

    kinds: tuple[int, ...]
    signed: tuple[bool, ...]
    """For every kind."""
    sampling: Sampling
    magnitudes: Callable[[int, int], np.ndarray] = field(compare=False)
    """For a height and width: every kind x the bins."""
    example: bytes = b""
    """Those of one size, so that two spaces can be compared."""


@dataclass(frozen=True)
class Policy(RowOp):
    space: Space

    @abstractmethod
    def choose(self, count: int, bins: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray | int]:
        """For each sample, its kinds in order and their bins."""

    def rows(self, sizes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        space, is_uniform = self.space, (sizes == sizes[0]).all()
        tables = np.array([space.magnitudes(*size) for size in sizes[: 1 if is_uniform else None].tolist()])
        kinds, bins = self.choose(len(sizes), tables.shape[2], rng)
        values = tables[0 if is_uniform else np.arange(len(sizes))[:, None], kinds, bins]
        values = np.where(np.array(space.signed)[kinds] & (rng.random(kinds.shape) < 0.5), -values, values)
        table = np.zeros((*kinds.shape, opcodes.WIDTH))
        table[..., 0], table[..., 1] = _OPCODES[kinds], values + _IS_A_FACTOR[kinds]
        table[..., 2] = space.sampling.style
        warps = np.nonzero(table[..., 0] == opcodes.WARP)
        table[warps] = self._warps(sizes[warps[0]], kinds[warps], values[warps])[:, 0]
        return table

    def _warps(self, sizes: np.ndarray, kinds: np.ndarray, values: np.ndarray) -> np.ndarray:
        shear_x, shear_y, right, down, degrees = (kinds == np.arange(5)[:, None]) * values
        x, y = sizes.T[::-1] / 2 * (kinds >= 2)  # a shear is about the top left corner
        shear = np.degrees(np.arctan(shear_x)), np.degrees(np.arctan(shear_y))
        return self.space.sampling.affine(sizes, (x, y), -degrees, (np.trunc(right), np.trunc(down)), 1.0, shear)


@dataclass(frozen=True)
class RandAugment(Policy):
    count: int
    bin: int | None
    """None for any, as in TrivialAugmentWide."""

    def choose(self, count: int, bins: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray | int]:
        kinds = rng.choice(self.space.kinds, (count, self.count))
        return kinds, rng.integers(bins, size=kinds.shape) if self.bin is None else self.bin


@dataclass(frozen=True)
class AutoAugment(Policy):
    pairs: tuple[tuple[tuple[int, float, int], ...], ...]
    """Each step's kind, probability and bin."""

    def choose(self, count: int, bins: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray | int]:
        kinds, chances, levels = np.array(self.pairs)[rng.integers(len(self.pairs), size=count)].transpose(2, 0, 1)
        kinds = np.where(rng.random(chances.shape) < chances, kinds, NAMES.index("Identity"))
        return kinds.astype(np.int64), levels.astype(np.int64)
