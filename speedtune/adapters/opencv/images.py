"""Cache the results of OpenCV's `imread` and `imdecode`."""

from typing import Any

import cv2
import numpy as np

from speedtune.fastpath.cached_calls import Site, cached_call, version_of
from speedtune.fastpath.patches import Patch
from speedtune.fastpath.scope import Scope
from speedtune.fastpath.values import Content, file_content

_READING, _DECODING = Site("imread"), Site("imdecode")


def _imread(scope: Scope, filename: Any, flags: Any = cv2.IMREAD_COLOR) -> Any:
    def inputs() -> Any:
        # Older releases reject a `Path`, so a cache hit must not make one succeed.
        return version_of("cv2"), flags, type(filename).__name__, file_content(filename)

    return cached_call(scope, _READING, inputs, lambda: _IMREAD.original(filename, flags))


def _imdecode(scope: Scope, buf: Any, flags: Any) -> Any:
    if type(buf) is not np.ndarray or buf.dtype != np.uint8 or not buf.flags.c_contiguous:
        return NotImplemented

    def inputs() -> Any:
        return version_of("cv2"), flags, buf.shape, Content(buf.data)

    return cached_call(scope, _DECODING, inputs, lambda: _IMDECODE.original(buf, flags))


_IMREAD = Patch("cv2:imread", _imread, None, peer=cv2.haveImageWriter)
_IMDECODE = Patch("cv2:imdecode", _imdecode, None, peer=cv2.haveImageReader)
PATCHES = [_IMREAD, _IMDECODE]
