"""Decode COCO's run-length masks a run at a time. pycocotools writes them a pixel at a time."""

from itertools import cycle
from typing import Any

import numpy as np

from speedtune.fastpath.cached_calls import checked
from speedtune.fastpath.patches import Patch
from speedtune.fastpath.scope import Scope

_LEAST_PIXELS_A_BYTE = 100
"""A mask with a longer code than this allows has so many runs that the library is faster."""


def _runs(code: bytes) -> list[int]:
    """Return the runs' lengths. Each is signed, five bits to a character, and from the fourth on a difference."""
    runs, value, shift = list[int](), 0, 0
    for character in code:
        value, shift = value | (character - 48 & 0x1F) << shift, shift + 5
        if not character - 48 & 0x20:
            value -= (character - 48 & 0x10) << shift - 4
            runs.append(value + runs[-2] if len(runs) > 2 else value)
            value = shift = 0
    return [] if shift else runs


def _decode(scope: Scope, rleObjs: Any) -> Any:
    masks = rleObjs if type(rleObjs) is list else [rleObjs]
    (height, width), pieces = masks[0]["size"], list[bytes]()
    for mask in masks:
        if type(mask) is not dict or type(mask["counts"]) not in (bytes, str) or list(mask["size"]) != [height, width]:
            return NotImplemented
        code = mask["counts"].encode() if type(mask["counts"]) is str else mask["counts"]
        if len(code) * _LEAST_PIXELS_A_BYTE > height * width or not 48 <= min(code) <= max(code) < 112:
            return NotImplemented
        if min(runs := _runs(code)) < 0 or sum(runs) != height * width:
            return NotImplemented
        pieces += map(bytes.__mul__, cycle((b"\0", b"\1")), runs)
    decoded = np.frombuffer(bytearray().join(pieces), np.uint8).reshape((height, width, len(masks)), order="F")
    return checked(scope, "masks", decoded if masks is rleObjs else decoded[:, :, 0], lambda: _DECODE.original(rleObjs))


_DECODE = Patch("pycocotools.mask:decode", _decode, "masks")
PATCHES = [_DECODE]
