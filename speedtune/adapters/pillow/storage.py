"""Patch the places where Pillow accesses an image's pixels, so that lazy images are materialised when needed."""

import builtins
import io
import sys
from pathlib import PosixPath
from typing import Any

import PIL

from speedtune.fastpath.checks import PIXELS
from speedtune.fastpath.escape import discards
from speedtune.fastpath.images import materialise, open_lazily, pixels_of
from speedtune.fastpath.patches import CALLER_DEPTH, Patch
from speedtune.fastpath.pixels import Pixels
from speedtune.fastpath.scope import Scope


def _storage(scope: Scope | None, self: Any) -> Any:
    """Materialise a lazy image. Every pixel access that is not recorded as an op comes through here, on any thread."""
    if type(getattr(self, "_im", None)) is Pixels:
        materialise(self)
    return NotImplemented


def _load(scope: Scope, self: Any) -> Any:
    """Load a file lazily. `load` returns a pixel accessor, so the image stays lazy only if the caller discards that."""
    if self._im is None:
        open_lazily(scope, self)
    is_lazy = type(self._im) is Pixels and self.palette is None
    return None if is_lazy and discards(sys._getframe(CALLER_DEPTH)) else NotImplemented


def _load_plain(scope: Scope, self: Any) -> Any:
    is_lazy = type(self._im) is Pixels and self.palette is None
    return None if is_lazy and discards(sys._getframe(CALLER_DEPTH)) else NotImplemented


def _tobytes(scope: Scope, self: Any, encoder_name: Any, *args: Any) -> Any:
    if self._im is not None and type(self._im) is not Pixels:
        return NotImplemented
    if (pixels := pixels_of(scope, self)) is None:
        return NotImplemented
    if encoder_name != "raw" or args not in ((), (self.mode,)):
        # Another layout can expose the unused fourth byte of an RGB pixel, which each of Pillow's ops sets differently.
        self._im = pixels.replay()._im
        return NotImplemented
    return NotImplemented if scope.checks.is_due(PIXELS) else pixels.levels().tobytes()


def _open(scope: Scope, fp: Any, mode: Any, formats: Any) -> Any:
    """Give Pillow a file that has been read ahead, or time how long the storage takes to open it."""
    if type(fp) not in _PATHS or mode != "r" or builtins.open is not io.open:
        return NotImplemented
    if (fetched := scope.fetched(path := str(fp))) is None:
        with scope.opening(path):
            return _OPEN.original(fp, mode, formats)
    image: Any = NotImplemented
    try:
        if fetched.data.startswith((b"\xff\xd8\xff", b"\x89PNG")):
            image = _OPEN.original(fetched.file, mode, formats)
            image.filename, image._exclusive_fp = path, True
    except PIL.UnidentifiedImageError:  # Pillow is to raise it again, with the path in its message.
        pass
    finally:
        if image is NotImplemented:
            fetched.file.close()
    return image


_PATHS = (str, PosixPath) if int(PIL.__version__.split(".")[0]) >= 12 else (str,)
"""An older Pillow resolves the links in a `Path`."""
_OPEN = Patch("PIL.Image:open", _open, None, has_effects=True)
PATCHES = [
    _OPEN,
    Patch("PIL.Image:Image.im", _storage, None, has_effects=True, always=True),
    Patch("PIL.Image:Image.load", _load_plain, None),
    Patch("PIL.ImageFile:ImageFile.load", _load, None),
    Patch("PIL.Image:Image.tobytes", _tobytes, None),
]
