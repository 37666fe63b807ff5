"""Run a batch's program on the compiled kernels, in one call that releases the GIL."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from speedtune.engines import opcodes
from speedtune.engines.kernels import address_of, readable
from speedtune.engines.kit import Kit
from speedtune.errors import InputError
from speedtune.pipeline.program import Border, Crop, Instruction, Program, Scale, sizes_after
from speedtune.sources.base import Pixels

Allocate = Callable[[tuple[int, ...], torch.dtype], torch.Tensor]
_FILTERS = {"bilinear": opcodes.BILINEAR, "bicubic": opcodes.BICUBIC}
_JOB_HEADER = 10


def sizes_of(images: Pixels) -> np.ndarray:
    if isinstance(images, np.ndarray):
        return np.full((len(images), 2), images.shape[1:3], np.int64)
    return np.array([image.shape[:2] for image in images], np.int64)


def render(
    kit: Kit, images: Pixels, program: Program, table: np.ndarray | None, allocate: Allocate, stack: bool
) -> Any:
    """Return the transformed images as CHW, stacked or in a list. They are float32 with a `table`, and else uint8."""
    images = readable(images) if isinstance(images, np.ndarray) else list(map(readable, images))
    sizes, channels, dtype = sizes_of(images), images[0].shape[2], torch.uint8 if table is None else torch.float32
    after = sizes_after(program, sizes)
    results: Any
    if not stack:
        results = [allocate((channels, *size), dtype) for size in after.tolist()]
    elif (after == after[0]).all():
        results = allocate((len(images), channels, *after[0].tolist()), dtype)
    else:
        mixed = " and ".join(f"{height}x{width}" for height, width in np.unique(after, axis=0)[:2])
        raise InputError(f"Images of {mixed} cannot share a batch. End the transform with a crop or a fixed resize.")
    jobs = jobs_for(kit, sizes, channels, program, results, table)
    jobs[:, 0] = _addresses(images, address_of)
    kit.kernels.run_jobs(address_of(jobs), len(jobs), jobs.strides[0])
    return results


def as_floats(kit: Kit, levels: torch.Tensor, table: np.ndarray, out: torch.Tensor) -> torch.Tensor:
    """Convert a uint8 NCHW batch to float32 through the lookup table, and write it into `out`."""
    planes, (_, channels, height, width) = readable(levels.numpy()), levels.shape
    numbers, jobs = np.arange(len(levels) * channels), np.zeros((len(levels) * channels, _JOB_HEADER))
    jobs[:, 0], jobs[:, 1:4] = address_of(planes) + height * width * numbers, (height * width, 1, 1)
    jobs[:, 4], jobs[:, 6] = (
        out.data_ptr() + 4 * height * width * numbers,
        address_of(table) + 1024 * (numbers % channels),
    )
    kit.kernels.run_jobs(address_of(jobs), len(jobs), jobs.strides[0])
    return out


def jobs_for(
    kit: Kit, sizes: np.ndarray, channels: int, program: Program, results: Any, table: np.ndarray | None
) -> np.ndarray:
    """Return one kernel job per sample (see `engines/exports.py`) for this thread. The caller sets the sources."""
    columns: list[Any] = [0, sizes[:, 1], sizes[:, 0], channels, _addresses(results, torch.Tensor.data_ptr), True]
    columns += [0 if table is None else address_of(table), 0, 0, 0]
    seen = [sizes]
    for instruction in program:
        columns += _columns(kit, instruction, seen[-1], channels)
        seen.append(sizes_after([instruction], seen[-1]))
    if (every := np.concatenate(seen)).min() < 1:  # The kernels check no bounds.
        raise InputError("The transform leaves an image with no pixels.")
    extent = int(every[:, 1].max()), int(every[:, 0].max())
    columns[7:_JOB_HEADER] = *kit.kernels.scratch(extent), len(columns) - _JOB_HEADER
    jobs = np.empty((len(sizes), len(columns) + 1))
    jobs[:, :-1] = [0 if isinstance(column, np.ndarray) else column for column in columns]
    for place, column in enumerate(columns):
        if isinstance(column, np.ndarray):
            jobs[:, place] = column
    return jobs


def _columns(kit: Kit, instruction: Instruction, sizes: np.ndarray, channels: int) -> list[Any]:
    """Encode an instruction as job columns. Each column is one value for all samples, or an array of one per sample."""
    height, width = sizes.T
    if isinstance(instruction, Crop):
        border, place = instruction.border or Border(), [*instruction.sizes.T[::-1], channels]
        if border.mode == "constant":
            return [opcodes.CROP, 3, *place, *instruction.corners.T[::-1], opcodes.packed(*(border.fill * 3)[:3])]
        return [opcodes.EXTEND, 3, *place, *instruction.corners.T[::-1], opcodes.BORDERS.index(border.mode)]
    if not isinstance(instruction, Scale):
        return [
            np.where(instruction.chosen, opcodes.TRANSPOSE, opcodes.SKIP),
            1,
            width,
            height,
            channels,
            1 - instruction.axis,
        ]
    (new_height, new_width), method = instruction.sizes.T, _FILTERS[instruction.filter]
    is_down_first = kit.facts.is_down_first(width - new_width, height - new_height)
    across = np.where(new_width != width, opcodes.RESIZE_ACROSS, opcodes.SKIP)
    down = np.where(new_height != height, opcodes.RESIZE_DOWN, opcodes.SKIP)
    first = np.where(is_down_first, [down, width, new_height], [across, new_width, height])
    second = np.where(is_down_first, across, down)
    return [first[0], 1, first[1], first[2], channels, method, second, 1, new_width, new_height, channels, method]


def _addresses(images: Any, address: Callable[[Any], int]) -> np.ndarray:
    if isinstance(images, list):
        return np.array(list(map(address, images)))
    return address(images) + images.nbytes // len(images) * np.arange(len(images))
