"""Decode an ordinary JPEG file straight into the kernels' layout. Pillow pads each pixel, and needs two more copies."""

from contextlib import suppress

import numpy as np

from speedtune.engines.kernels import with_slack
from speedtune.sources import decode

_APPLICATION_SEGMENTS = range(0xE0, 0xF0)


def decode_whole(data: bytes) -> np.ndarray | None:
    """Return the RGB or gray pixels that Pillow gives, or None if there is anything unusual about the file."""
    if (size := decode.jpeg_size(data)) is None:
        return None
    at = 2
    while at + 4 < len(data) and data[at] == 0xFF and data[at + 1] in _APPLICATION_SEGMENTS:  # One may be a thumbnail.
        at += 2 + int.from_bytes(data[at + 2 : at + 4], "big")
    if data.find(b"\xff\xd9", at) != len(data) - 2:  # Pillow would stop reading before the end.
        return None
    with suppress(ValueError):
        is_gray = decode.simplejpeg.decode_jpeg_header(data)[2] == "Gray"
        levels = with_slack(size[0] * size[1] * (1 if is_gray else 3))
        colours = "GRAY" if is_gray else "RGB"
        decode.simplejpeg.decode_jpeg(data, colours, fastdct=False, fastupsample=False, buffer=levels)
        return levels
    return None
