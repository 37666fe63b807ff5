"""Image files to RGB, by the rule of torchvision's ImageFolder: format from the content, EXIF rotation ignored."""

import io
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import IO, Any

import numpy as np
from PIL import Image

UNREADABLE = (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError)

_JPEG = b"\xff\xd8\xff"


def is_16_bit(image: Image.Image) -> bool:
    return image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PNG")


def open_rgb(file: IO[bytes], scale_16_bit: bool) -> Image.Image:
    image: Image.Image = Image.open(file)
    if scale_16_bit and is_16_bit(image):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image.convert("RGB")


def decode(files: Sequence[Any], scale_16_bit: bool) -> list[np.ndarray]:
    """Each file's bytes as height x width x 3."""
    return [_decode(data, scale_16_bit) for data in files]


def _decode(data: Any, scale_16_bit: bool) -> np.ndarray:
    # torchvision gives Pillow's pixels for RGB and gray JPEGs at a quarter of the cost per call.
    if bytes(data[:3]) == _JPEG and (fast := _fast_jpeg_decoder()):
        with suppress(RuntimeError):
            pixels = fast(data)
            if pixels.shape[2] == 3:
                return pixels
            if pixels.shape[2] == 1:
                return np.repeat(pixels, 3, axis=2)
    return np.array(open_rgb(io.BytesIO(data), scale_16_bit))


@cache
def _fast_jpeg_decoder() -> Any:
    """None where torchvision has no JPEG decoder."""
    import torch
    import torchvision  # noqa: F401  (registers the operator)

    def fast(data: Any) -> np.ndarray:
        encoded = torch.frombuffer(bytearray(data), dtype=torch.uint8)
        # The operator itself: its wrapper, torchvision.io.decode_jpeg, is deprecated and warns on every call.
        return torch.ops.image.decode_jpeg.default(encoded, 0, False).numpy().transpose(1, 2, 0)

    sample = io.BytesIO()
    Image.new("RGB", (8, 8)).save(sample, "JPEG")
    try:
        fast(sample.getvalue())
    except (AttributeError, RuntimeError):
        return None
    return fast
