"""Draw the same random numbers from a generator as torch's calls would, without making a tensor for each."""

import ctypes
import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, Self

import numpy as np
import torch

from speedtune.engines.kernels import address_of
from speedtune.engines.kit import Kit
from speedtune.system.torch_internals import generator_address

ATTEMPTS = 10
"""torchvision tries this many random boxes before it gives up."""


@lru_cache(256)
def as_float32(number: float) -> float:
    """Round a Python number to float32, as torch does when it is compared with a float32 tensor."""
    return float(np.float32(number))


@lru_cache(64)
def logarithms(low: float, high: float) -> list[float]:
    return torch.log(torch.tensor((low, high))).tolist()


class Draws:
    """Random draws from a torch generator. Each method advances it exactly as the torch call that it names would."""

    def __init__(self, kit: Kit, generator: torch.Generator = torch.default_generator) -> None:
        self._kit, self._generator = kit, generator
        self._word: Callable[[int], Any] = kit.kernels.word
        self._uniform, self._variant = kit.kernels.uniform, kit.facts.uniform_variant
        self._state = generator_address(generator) + kit.facts.twister_offset

    def holds_the_seed(self) -> bool:
        """Return whether the generator's state is at the memory offset that the probe found."""
        return ctypes.c_uint64.from_address(self._state).value == self._generator.initial_seed()

    def side_by_side(self, samples: int, each: int) -> Self:
        """Pre-draw `each` numbers per sample, and return draws whose `rand` and `below` give one value per sample."""
        words = np.empty((samples, each), np.uint32)
        self._kit.kernels.words(self._state, address_of(words) if words.size else 0, words.size)
        columns, twin = iter(words.T.astype(np.int64)), object.__new__(type(self))
        twin._word, twin._state = lambda state: next(columns), 0
        return twin

    def rand(self) -> Any:
        """Draw as `torch.rand(1)` does."""
        return (self._word(self._state) & 0xFFFFFF) / 0x1000000

    def below(self, count: int) -> Any:
        """Draw as `torch.randint(count, (1,))` does, for a count below 2 ** 24."""
        return self._word(self._state) % count

    def uniform(self, low: float, high: float) -> float:
        """Draw as `torch.empty(1).uniform_(low, high)` does."""
        return self._uniform(self._state, low, high, self._variant)

    def order(self, count: int) -> list[int]:
        """Draw as `torch.randperm(count)` does."""
        items = list(range(count))
        for at in range(count - 1):
            other = at + self._word(self._state) % (count - at)
            items[at], items[other] = items[other], items[at]
        return items

    def sides(self, area: float, scale: Any, log_ratio: Any) -> tuple[int, int]:
        """Draw a share of `area` and an aspect ratio. Return the sides sqrt(area * ratio) and sqrt(area / ratio)."""
        area, exponent = area * self.uniform(scale[0], scale[1]), self.uniform(log_ratio[0], log_ratio[1])
        ratio = math.exp(exponent)
        one, other = math.sqrt(area * ratio), math.sqrt(area / ratio)
        # torch's `exp` can differ from Python's in the last bits, which matters only when rounding near a half.
        if abs(one % 1 - 0.5) < 1e-6 * one or abs(other % 1 - 0.5) < 1e-6 * other:
            ratio = torch.exp(torch.tensor([exponent])).item()
            one, other = math.sqrt(area * ratio), math.sqrt(area / ratio)
        return round(one), round(other)

    def box(self, size: tuple[int, int], scale: Any, ratio: Any, log_ratio: Any) -> tuple[int, int, int, int]:
        """Draw the top, left, height and width of a `RandomResizedCrop`, for an image of this width and height."""
        width, height = size
        for _ in range(ATTEMPTS):
            across, down = self.sides(width * height, scale, log_ratio)
            if 0 < across <= width and 0 < down <= height:
                return self.below(height - down + 1), self.below(width - across + 1), down, across
        across = round(height * ratio[1]) if width / height > ratio[1] else width
        down = round(width / ratio[0]) if width / height < ratio[0] else height
        return (height - down) // 2, (width - across) // 2, down, across
