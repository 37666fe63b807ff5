"""Decode images to RGB as torchvision's ImageFolder does: the content sets the format, and EXIF rotation is ignored."""

import io
from contextlib import suppress
from importlib.util import find_spec
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

if _HAS_SIMPLEJPEG := find_spec("simplejpeg") is not None:  # It has no wheel for the newest Python.
    import simplejpeg

UNREADABLE = (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError)

_START, _END = b"\xff\xd8\xff", b"\xff\xd9"
_BASELINE_FRAME, _SCAN = 0xC0, 0xDA
_NEIGHBOURS = 16
"""A pixel's colour may be interpolated from this many rows below it."""


def is_16_bit(image: Image.Image) -> bool:
    return image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PNG")


def open_rgb(file: IO[bytes], scale_16_bit: bool) -> Image.Image:
    image: Image.Image = Image.open(file)
    if scale_16_bit and is_16_bit(image):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image.convert("RGB")


def upright(content: bytes) -> bytes:
    """Return an image file as it is or, if it has an orientation tag, turned as `datasets` turns it, without loss."""
    with suppress(*UNREADABLE), Image.open(io.BytesIO(content)) as image:  # A bad image is reported with the others.
        if image.getexif().get(ExifTags.Base.Orientation, 1) in range(2, 9):
            turned = ImageOps.exif_transpose(image)
            turned.save(file := io.BytesIO(), "TIFF" if turned.mode in ("CMYK", "F") else "PNG", compress_level=0)
            return file.getvalue()
    return content


def decode(data: Any, scale_16_bit: bool) -> np.ndarray:
    """Decode a file's bytes to an array of height x width x 3."""
    if jpeg_size(data):
        with suppress(ValueError):  # The fallback, Pillow, reports the fault or tolerates it.
            return simplejpeg.decode_jpeg(data, fastdct=False, fastupsample=False)
    return np.array(open_rgb(io.BytesIO(data), scale_16_bit))


def jpeg_size(data: Any) -> tuple[int, int] | None:
    """Return the height and width of a whole RGB or gray JPEG, which simplejpeg decodes as Pillow does, or None."""
    if _HAS_SIMPLEJPEG and bytes(data[:3]) == _START and bytes(data[-2:]) == _END:
        with suppress(ValueError, KeyError):
            height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
            if colours in ("YCbCr", "Gray") and height * width <= (Image.MAX_IMAGE_PIXELS or height * width):
                return height, width
    return None


def decode_top(data: Any, height: int, rows: int) -> np.ndarray:
    """Decode at least the first `rows` of a JPEG that `jpeg_size` accepts, or raise `ValueError`."""
    if (wanted := rows + _NEIGHBOURS) < height and (place := _place_of_height(data)):
        # The decoder stops where the header says that the image ends, and only warns of what follows.
        data = bytearray(data)
        data[place : place + 2] = wanted.to_bytes(2, "big")
    return simplejpeg.decode_jpeg(data, fastdct=False, fastupsample=False, strict=False)


def _place_of_height(data: Any) -> int | None:
    content, at = memoryview(data), 2
    while at + 9 < len(content) and content[at] == 0xFF and content[at + 1] not in (_SCAN, 0xFF):
        if content[at + 1] == _BASELINE_FRAME:
            return at + 5
        at += 2 + int.from_bytes(content[at + 2 : at + 4], "big")
    return None
