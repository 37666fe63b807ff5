"""The arrays through which Python tells the kernels what to do. The kernels check no bounds, so these do."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from speedtune.errors import InputError
from speedtune.pipeline.program import Border, Program, Scale, Window
from speedtune.pipeline.stages import ToFloat

WINDOW, SCALE, MIRROR = range(3)
"""Opcodes."""
BORDERS = ("constant", "edge", "reflect", "symmetric")
CONSTANT, EDGE, REFLECT, SYMMETRIC = range(4)
INTERLEAVED, PLANAR, PLANAR_FLOAT = range(3)
"""How a result is written: uint8 with channels last, uint8 with channels first, or float32 with channels first."""


def planar_form(to_float: ToFloat | None) -> int:
    return PLANAR_FLOAT if to_float else PLANAR


def addresses(images: np.ndarray | Sequence[np.ndarray]) -> np.ndarray:
    """Of contiguous images."""
    if isinstance(images, np.ndarray):
        return images.ctypes.data + images[0].nbytes * np.arange(len(images))
    return np.array([image.ctypes.data for image in images], np.int64)


def samples(sources: np.ndarray | int, shapes: np.ndarray, results: np.ndarray) -> np.ndarray:
    """A row a sample: its image's address, height, width and channels, and its result's address."""
    if shapes.min() < 1 or not set(shapes[:, 2].tolist()) <= {1, 3}:
        raise InputError("An image must have at least one pixel, and one or three channels.")
    table = np.empty((len(shapes), 5), np.int64)
    table[:, 0], table[:, 1:4], table[:, 4] = sources, shapes, results
    return table


def programs(program: Program, count: int) -> np.ndarray:
    """A table for each sample, with a row for each instruction: its opcode, then its numbers."""
    tables = np.zeros((count, len(program), 9), np.int64)
    for instruction, row in zip(program, tables.transpose(1, 0, 2), strict=True):
        if isinstance(instruction, Window | Scale) and instruction.sizes.min() < 1:
            raise InputError("The transform leaves an image with no pixels.")
        if isinstance(instruction, Window):
            border = instruction.border or Border()
            row[:, 0], row[:, 1:3], row[:, 3:5] = WINDOW, instruction.sizes, instruction.corners
            row[:, 5], row[:, 6:] = BORDERS.index(border.mode), border.fill
        elif isinstance(instruction, Scale):
            row[:, 0], row[:, 1:3], row[:, 3] = SCALE, instruction.sizes, instruction.filter == "bicubic"
        else:
            row[:, 0], row[:, 1], row[:, 2] = MIRROR, instruction.axis, instruction.chosen
    return tables


@lru_cache(maxsize=64)
def affine(to_float: ToFloat | None, channels: int) -> np.ndarray:
    """A row a channel: its scale and bias."""
    to_float = to_float or ToFloat((1.0,))
    if max(len(to_float.scale), len(to_float.bias)) > channels:
        raise InputError("Normalize has three values, and the images have one channel.")
    table = np.empty((channels, 2), np.float32)
    table[:, 0], table[:, 1] = to_float.scale, to_float.bias
    return table
