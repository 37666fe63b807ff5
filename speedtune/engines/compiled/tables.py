"""The arrays through which Python tells the kernels what to do. The kernels check no bounds, so these do."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from speedtune.errors import InputError
from speedtune.pipeline.opcodes import TABLE
from speedtune.pipeline.program import Program, Rows, Scale, Window, as_rows
from speedtune.pipeline.stages import ToFloat

INTERLEAVED, PLANAR, PLANAR_FLOAT = range(3)
"""How a result is written: uint8 with channels last, uint8 with channels first, or float32 with channels first."""
_NO_TABLES = np.empty((0, 3, 256), np.uint8)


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
    if any(isinstance(each, Window | Scale) and each.sizes.min() < 1 for each in program):
        raise InputError("The transform leaves an image with no pixels.")
    return as_rows(program, count)


def lookup_tables(program: Program) -> np.ndarray:
    """Only a program's first instruction has any."""
    if not (program and isinstance(first := program[0], Rows) and first.data):
        return _NO_TABLES
    tables = np.empty((len(first.data), 3, 256), np.uint8)
    for number in first.table[first.table[..., 0] == TABLE][:, 1].astype(int):
        tables[number] = first.data[number]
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
