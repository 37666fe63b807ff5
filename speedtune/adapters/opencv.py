"""Cache the results of OpenCV's `imread` and `imdecode`."""

from collections.abc import Callable
from typing import Any

import cv2
import numpy as np

from speedtune.fastpath.cached_reads import Content, cached_read, file_content
from speedtune.fastpath.patches import Patch
from speedtune.fastpath.scope import Scope


def _read(scope: Scope, patch: Patch, source: Any, flags: Any, content: Callable[[], Content | None]) -> Any:
    if type(flags) is not int:
        return NotImplemented
    settings = cv2.__version__, cv2.__file__, flags
    result = cached_read(scope, patch.target.attribute, settings, content, lambda: (patch.original(source, flags), 0))
    return result if result is NotImplemented else result[0]


def _imread(scope: Scope, filename: Any, flags: Any = cv2.IMREAD_COLOR) -> Any:
    # Older releases reject a `Path`, so a cache hit must not make one succeed.
    is_accepted = isinstance(filename, str) or _takes_paths
    return _read(scope, _IMREAD, filename, flags, lambda: file_content(filename) if is_accepted else None)


def _imdecode(scope: Scope, buf: Any, flags: Any) -> Any:
    if type(buf) is not np.ndarray or buf.dtype != np.uint8 or buf.shape not in ((buf.size,), (buf.size, 1)):
        return NotImplemented
    return _read(scope, _IMDECODE, buf, flags, lambda: Content(buf.data) if buf.flags.c_contiguous else None)


_takes_paths = tuple(map(int, cv2.__version__.split(".")[:2])) >= (4, 10)
_IMREAD = Patch("cv2:imread", _imread, None, peer=cv2.haveImageWriter)
_IMDECODE = Patch("cv2:imdecode", _imdecode, None, peer=cv2.haveImageReader)
PATCHES = [_IMREAD, _IMDECODE]
