"""Carry out moves on uint8 images: small ones as one array, large ones singly so that each stays in the CPU's cache."""

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from speedtune.pipeline.program import Border, Mirror, Move, Scale, Window
from speedtune.sources.base import Pixels

SMALL_BYTES = 80 * 80 * 3
"""Up to this size, Python's cost per image outweighs the copies that working on a whole batch takes."""


def sizes_of(images: Pixels) -> np.ndarray:
    if isinstance(images, np.ndarray):
        return np.full((len(images), 2), images.shape[1:3], np.int64)
    return np.array([image.shape[:2] for image in images], np.int64)


def stack_if_small(images: Pixels) -> Pixels:
    if isinstance(images, np.ndarray) or images[0].nbytes > SMALL_BYTES or not same_shape(images):
        return images
    return np.stack(images)


def same_shape(images: Pixels) -> bool:
    return isinstance(images, np.ndarray) or len({image.shape for image in images}) == 1


def apply_moves(images: Pixels, moves: list[Move]) -> Pixels:
    """The result may be views of `images`, which are never written to."""
    images = stack_if_small(images)
    while moves and isinstance(images, np.ndarray) and images[0].nbytes <= SMALL_BYTES:
        move = moves[0]
        if not isinstance(move, Mirror) and (move.sizes != move.sizes[0]).any():
            break
        images, moves = _move_all(images, move), moves[1:]
    if not moves:
        return images
    return stack_if_small([_move_one(image, moves, row) for row, image in enumerate(images)])


def _move_all(images: np.ndarray, move: Move) -> np.ndarray:
    if isinstance(move, Mirror):
        # Channels first, where a row reverses quickly and where the batch has to end up anyway.
        planes = np.array(images.transpose(0, 3, 1, 2), order="C")
        if move.axis == 1 and planes.shape[3] % 8 == 0:  # eight pixels at a time, by swapping a word's bytes
            words = planes.view(np.uint64)
            words[move.chosen] = words[move.chosen].byteswap(inplace=True)[..., ::-1]
        else:
            planes[move.chosen] = np.flip(planes[move.chosen], move.axis + 2)
        return planes.transpose(0, 2, 3, 1)
    if isinstance(move, Scale):
        return _scale(images, move.sizes[0].tolist(), move.filter)
    before = np.maximum(-move.corners.min(axis=0), 0)
    after = np.maximum(move.corners.max(axis=0) + move.sizes[0] - images.shape[1:3], 0)
    padded = _pad(images, before.tolist(), after.tolist(), move.border)
    windows = sliding_window_view(padded, (*move.sizes[0], images.shape[3]), axis=(1, 2, 3))
    top, left = (move.corners + before).T
    return windows[np.arange(len(images)), top, left, 0]


def _move_one(image: np.ndarray, moves: list[Move], row: int) -> np.ndarray:
    for move in moves:
        if isinstance(move, Mirror):
            if move.chosen[row]:
                image = image[:, ::-1] if move.axis else image[::-1]
        elif isinstance(move, Scale):
            image = _scale(image[None], move.sizes[row].tolist(), move.filter)[0]
        else:
            image = _window(image, move, row)
    return image


def _window(image: np.ndarray, move: Window, row: int) -> np.ndarray:
    (top, left), (height, width) = move.corners[row].tolist(), move.sizes[row].tolist()
    if move.border:
        before = [max(-top, 0), max(-left, 0)]
        after = [max(top + height - image.shape[0], 0), max(left + width - image.shape[1], 0)]
        image, top, left = _pad(image[None], before, after, move.border)[0], top + before[0], left + before[1]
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
