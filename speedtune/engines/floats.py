"""The last step: uint8 images to one contiguous batch, channels first, as uint8 or float32."""

import numpy as np
import torch

from speedtune.pipeline.stages import ToFloat
from speedtune.sources.base import Pixels

_CACHE_BYTES = 1 << 19


def collate(images: Pixels, to_float: ToFloat | None) -> torch.Tensor:
    """Uses NumPy and so one thread: torch's pool would spin on the cores that the workers need."""
    height, width, channels = images[0].shape
    batch: np.ndarray = np.empty((len(images), channels, height, width), np.float32 if to_float else np.uint8)
    if to_float:
        scale, bias = (np.array(values, np.float32).reshape(-1, 1, 1) for values in (to_float.scale, to_float.bias))
    # A piece at a time, so that the second and third pass find it in the cache.
    piece = max(1, _CACHE_BYTES // batch[0].nbytes) if isinstance(images, np.ndarray) else 1
    for start in range(0, len(images), piece):
        given = images[start : start + piece] if isinstance(images, np.ndarray) else images[start][None]
        part = batch[start : start + piece]
        if to_float is None:
            part[...] = given.transpose(0, 3, 1, 2)
        else:
            # Reordering as uint8 and then converting is a third faster than both in one strided pass.
            part[...] = np.ascontiguousarray(given.transpose(0, 3, 1, 2))
            _scale_in_place(part, scale, bias)
    return torch.from_numpy(batch)


def _scale_in_place(values: np.ndarray, scale: np.ndarray, bias: np.ndarray) -> None:
    # NumPy copies rows shorter than its buffer through it, which doubles the cost for small images.
    usual = np.setbufsize(16)
    try:
        values *= scale
        values += bias
    finally:
        np.setbufsize(usual)


def convert_on_device(images: torch.Tensor, to_float: ToFloat) -> torch.Tensor:
    """A channels-first uint8 batch as float32, on the GPU where it is."""
    result = images.to(torch.float32, memory_format=torch.contiguous_format)
    if to_float.divides:  # by a tensor, since a number would be turned into a factor
        return result.div_(torch.full((), 255.0, device=result.device))
    # Plain numbers, since sending a tensor of them would wait for the device.
    scales, biases = (np.broadcast_to(values, images.shape[1]).tolist() for values in (to_float.scale, to_float.bias))
    for channel, scale, bias in zip(result.unbind(1), scales, biases, strict=True):
        channel.mul_(scale).add_(bias)
    return result
