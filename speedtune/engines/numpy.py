"""The NumPy engine: small images as one array, and large ones singly so that each stays in the CPU's cache."""

from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from speedtune.engines.batchwise import BatchEngine
from speedtune.engines.floats import collate
from speedtune.pipeline.program import Border, Instruction, Mirror, Program, Scale, Window
from speedtune.pipeline.stages import ToFloat
from speedtune.sources.base import Pixels

SMALL_BYTES = 80 * 80 * 3
"""Up to this size, Python's cost per image outweighs the copies that working on a whole batch takes."""


class NumpyEngine(BatchEngine):
    name = "numpy"

    def apply(self, images: Pixels, program: Program) -> Pixels:
        return _apply(images, program)

    def render(self, images: Pixels, program: Program, to_float: ToFloat | None, *, stack: bool) -> Any:
        images = _apply(images, program)
        return collate(images, to_float) if stack else [collate([image], to_float)[0] for image in images]


def _stack_if_small(images: Pixels) -> Pixels:
    if isinstance(images, np.ndarray) or images[0].nbytes > SMALL_BYTES or len({image.shape for image in images}) > 1:
        return images
    return np.stack(images)


def _apply(images: Pixels, program: Program) -> Pixels:
    images = _stack_if_small(images)
    while program and isinstance(images, np.ndarray) and images[0].nbytes <= SMALL_BYTES:
        instruction = program[0]
        if isinstance(instruction, Window | Scale) and (instruction.sizes != instruction.sizes[0]).any():
            break
        images, program = _apply_to_all(images, instruction), program[1:]
    if not program:
        return images
    return _stack_if_small([_apply_to_one(image, program, row) for row, image in enumerate(images)])


def _apply_to_all(images: np.ndarray, instruction: Instruction) -> np.ndarray:
    if isinstance(instruction, Mirror):
        # Channels first, where a row reverses quickly and where the batch has to end up anyway.
        planes = np.array(images.transpose(0, 3, 1, 2), order="C")
        if instruction.axis == 1 and planes.shape[3] % 8 == 0:  # eight pixels at a time, by swapping a word's bytes
            words = planes.view(np.uint64)
            words[instruction.chosen] = words[instruction.chosen].byteswap(inplace=True)[..., ::-1]
        else:
            planes[instruction.chosen] = np.flip(planes[instruction.chosen], instruction.axis + 2)
        return planes.transpose(0, 2, 3, 1)
    if isinstance(instruction, Scale):
        return _scale(images, instruction.sizes[0].tolist(), instruction.filter)
    assert isinstance(instruction, Window)
    before = np.maximum(-instruction.corners.min(axis=0), 0)
    after = np.maximum(instruction.corners.max(axis=0) + instruction.sizes[0] - images.shape[1:3], 0)
    padded = _pad(images, before.tolist(), after.tolist(), instruction.border)
    windows = sliding_window_view(padded, (*instruction.sizes[0], images.shape[3]), axis=(1, 2, 3))
    top, left = (instruction.corners + before).T
    return windows[np.arange(len(images)), top, left, 0]


def _apply_to_one(image: np.ndarray, program: Program, row: int) -> np.ndarray:
    for instruction in program:
        if isinstance(instruction, Mirror):
            if instruction.chosen[row]:
                image = image[:, ::-1] if instruction.axis else image[::-1]
        elif isinstance(instruction, Scale):
            image = _scale(image[None], instruction.sizes[row].tolist(), instruction.filter)[0]
        else:
            assert isinstance(instruction, Window)
            image = _window(image, instruction, row)
    return image


def _window(image: np.ndarray, instruction: Window, row: int) -> np.ndarray:
    (top, left), (height, width) = instruction.corners[row].tolist(), instruction.sizes[row].tolist()
    if instruction.border:
        before = [max(-top, 0), max(-left, 0)]
        after = [max(top + height - image.shape[0], 0), max(left + width - image.shape[1], 0)]
        image, top, left = _pad(image[None], before, after, instruction.border)[0], top + before[0], left + before[1]
    return image[top : top + height, left : left + width]


def _pad(images: np.ndarray, before: list[int], after: list[int], border: Border | None) -> np.ndarray:
    if border is None or not any(before + after):
        return images
    if border.mode != "constant":
        return np.pad(images, [(0, 0), *zip(before, after, strict=True), (0, 0)], border.mode)  # type: ignore[call-overload]
    count, height, width, channels = images.shape
    padded = np.empty((count, before[0] + height + after[0], before[1] + width + after[1], channels), np.uint8)
    padded[:] = border.fill[0] if len(border.fill) == 1 else np.full(padded.shape[2:], border.fill, np.uint8)
    padded[:, before[0] : before[0] + height, before[1] : before[1] + width] = images
    return padded


def _scale(images: np.ndarray, size: list[int], filter: str) -> np.ndarray:
    if list(images.shape[1:3]) == size:
        return images
    # torch's vectorised uint8 kernel wants exactly the strides of channels-last, also for a batch of one.
    flat = np.require(images, requirements=["C", "W"]).reshape(-1)
    batch = torch.from_numpy(flat).view(images.shape).permute(0, 3, 1, 2)
    return torch.nn.functional.interpolate(batch, size, mode=filter, antialias=True).numpy().transpose(0, 2, 3, 1)
