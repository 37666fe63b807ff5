"""Describe how a uint8 image becomes a tensor: the dtype, the memory layout and a 256-entry lookup table per channel.

Scaling and normalising are not reimplemented here. The library's own steps run on a small image that holds every uint8
value, and their result is the table.
"""

import copy
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch

from speedtune.engines.kernels import address_of
from speedtune.fastpath.fallback import or_else
from speedtune.fastpath.pixels import core_image, image_of
from speedtune.fastpath.scope import using

_HEIGHT, _WIDTH = 8, 32
_MOST_BRANCHES = 64
"""This caps the tables per form, since a step whose settings keep changing is not worth one."""


class Form:
    """The output format of a sequence of steps that map each value independently. With no steps, it is a PIL image."""

    def __init__(self, mode: str, steps: tuple[Callable[[Any], Any], ...] = ()) -> None:
        self.mode, self.steps, self.channels = mode, steps, len(mode)
        self._following: dict[Hashable, Form | None] = {}
        self._stacked: dict[int, tuple[int, ...]] = {}
        if steps:
            self._measure()

    def then(self, settings: Hashable, step: Callable[[Any], Any]) -> "Form | None":
        """Return the form after `step`, cached under `settings`, or None if the kernels cannot write it."""
        if settings not in self._following:
            if len(self._following) >= _MOST_BRANCHES:
                return None
            # If the step fails here, it will raise its error again on the real image.
            self._following[settings] = or_else(lambda: Form(self.mode, (*self.steps, copy.deepcopy(step))), None)
        return self._following[settings]

    def apply(self, image: Any) -> Any:
        """Run the library's own steps on an image, with the fast path off."""
        with using(None):
            for step in self.steps:
                image = step(image)
        return image

    def strides(self, height: int, width: int) -> tuple[int, ...]:
        return self._scaled(self._strides, height, width)

    def stacked_strides(self, count: int, height: int, width: int) -> tuple[int, ...]:
        """Return the strides that `torch.stack` chooses for `count` such tensors."""
        if (count := min(count, 2)) not in self._stacked:
            self._stacked[count] = torch.stack([self._sample] * count).stride()
        return self._scaled(self._stacked[count], height, width)

    def _scaled(self, strides: tuple[int, ...], height: int, width: int) -> tuple[int, ...]:
        area = _HEIGHT * _WIDTH
        return tuple(
            stride // area * height * width if stride >= area else stride // _WIDTH * width or stride
            for stride in strides
        )

    def _measure(self) -> None:
        levels = np.arange(256, dtype=np.uint8).repeat(self.channels)
        self._sample = self.apply(image_of(core_image(self.mode, (_WIDTH, _HEIGHT), levels.data)))
        self.kind, plain = type(self._sample), self._sample.as_subclass(torch.Tensor)
        self.dtype, self._strides = plain.dtype, plain.stride()
        values = np.array(plain.numpy().reshape(self.channels, 256), order="C")
        is_levels = self.dtype is torch.uint8 and (values == np.arange(256)).all()
        if plain.shape != (self.channels, _HEIGHT, _WIDTH) or not (is_levels or self.dtype is torch.float32):
            raise ValueError("The kernels write only levels and float32.")
        if not (plain.is_contiguous() or plain.permute(1, 2, 0).is_contiguous()):
            raise ValueError("The kernels write only planes and interleaved channels.")
        self.table = None if is_levels else values
        self.table_address = 0 if is_levels else address_of(values)


IMAGES = {mode: Form(mode) for mode in ("RGB", "L")}
