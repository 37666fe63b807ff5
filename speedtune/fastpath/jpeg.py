"""Decode an ordinary JPEG file straight into the kernels' layout. Pillow pads each pixel, and needs two more copies."""

from contextlib import suppress

import numpy as np

from speedtune.engines.kernels import with_slack
from speedtune.sources import decode

_MARKER, _SCAN, _END = 0xFF, 0xDA, 0xD9
_BLOCK = 2**16


def _end_of_image(data: bytes) -> int:
    """Return the offset of the image's last byte, or 0. A segment of the header may hold a thumbnail's end."""
    at = 2
    while at + 4 < len(data) and data[at] == _MARKER and data[at + 1] != _SCAN:
        at += 2 + int.from_bytes(data[at + 2 : at + 4], "big")
    content = np.frombuffer(data, np.uint8)
    ends = np.flatnonzero(content[at:] == _END) + at
    return int(next(iter(ends[content[ends - 1] == _MARKER]), 0))


def decode_whole(data: bytes) -> np.ndarray | None:
    """Return the RGB or gray pixels that Pillow gives, or None if there is anything unusual about the file."""
    last = _end_of_image(data)
    if last // _BLOCK != (len(data) - 1) // _BLOCK:  # Pillow would stop reading before the end of the file.
        return None
    if (size := decode.jpeg_size(data := data[: last + 1])) is None:
        return None
    with suppress(ValueError):
        is_gray = decode.simplejpeg.decode_jpeg_header(data)[2] == "Gray"
        levels = with_slack(size[0] * size[1] * (1 if is_gray else 3))
        colours = "GRAY" if is_gray else "RGB"
        decode.simplejpeg.decode_jpeg(data, colours, fastdct=False, fastupsample=False, buffer=levels)
        return levels
    return None
