"""Load JPEG and PNG files through the call cache, and leave each image object as Pillow's own `load` would.

New content is decoded at once, so that an error is raised where Pillow would raise it. Content that has been decoded
before is lazy: it is read from the cache, or decoded again, only when its pixels are needed.
"""

import io
import os
import stat
import threading
from typing import Any

import numpy as np
import PIL
from PIL import Image, ImageFile

from speedtune.cache.calls import key_of
from speedtune.engines.kernels import with_slack
from speedtune.engines.opcodes import SLACK
from speedtune.fastpath.checks import READS
from speedtune.fastpath.jpeg import decode_whole
from speedtune.fastpath.pixels import Origin, Pixels, Size, core_image
from speedtune.fastpath.scope import Scope, using
from speedtune.fastpath.stamps import MOST_BYTES, is_settled
from speedtune.system.signals import is_from_a_handler
from speedtune.system.targets import all_stock

_BYTES_A_PIXEL = {"L": 1, "P": 1, "LA": 2, "I;16": 2, "RGB": 3, "RGBA": 4, "CMYK": 4}
_LOADING = ("__init__", "_open", "load", "load_prepare", "load_read", "load_end")
is_stock = {
    "JPEG": all_stock(*(f"PIL.JpegImagePlugin:JpegImageFile.{name}" for name in _LOADING)),
    "PNG": all_stock(*(f"PIL.PngImagePlugin:PngImageFile.{name}" for name in _LOADING)),
}
_TOGGLING = threading.Lock()
VERSION = PIL.__version__, os.stat(Image.core.__file__).st_mtime_ns


class Encoded(Origin):
    """The bytes of an image file, with the settings for decoding it."""

    def __init__(self, kind: Any, mode: str, size: Size, data: bytes, marker: bytes, settings: Any = None) -> None:
        """Describe an encoded image. Without `settings`, it is decoded with those that opening the file gives."""
        super().__init__(mode, size)
        self.length = size[0] * size[1] * _BYTES_A_PIXEL[mode]
        self._kind, self._data, self._settings = kind, data, settings
        self._forgives = bool(ImageFile.LOAD_TRUNCATED_IMAGES)
        self.marker = marker
        """After a successful decode, the cache holds the file offset at which it ended under this key."""
        self.key, self.end = marker[::-1], 0

    @classmethod
    def of(cls, image: Any, data: bytes) -> "Encoded":
        """Describe an opened image, whose settings `draft` may have changed."""
        settings = image.tile[0], image.decoderconfig, image.decodermaxblock
        named = image._mode, image._size, *settings[0], *settings[1:], bool(ImageFile.LOAD_TRUNCATED_IMAGES)
        return cls(type(image), image._mode, image._size, data, key_of((VERSION, named), data), settings)

    def replay(self) -> Image.Image:
        with using(None):
            image = self._kind(file := io.BytesIO(self._data))
            if self._settings:
                tile, image.decoderconfig, image.decodermaxblock = self._settings
                image._mode, image._size, image.tile = self.mode, self.size, [tile]
            if self._forgives:
                _load_if_now_forbidden(image)
            image.load()
        self.end = file.tell()
        return image

    def compute(self, scope: Scope) -> np.ndarray:
        is_plain = self.mode in ("RGB", "L") and not (self._settings and self._settings[1])  # `draft` sets that.
        if is_plain and self._kind.format == "JPEG" and scope.kit and "jpeg" not in scope.off:
            levels, seconds = scope.ahead.levels_of(self._data) if scope.ahead else (None, 0.0)
            self.seconds += seconds
            levels = decode_whole(self._data) if levels is None else levels
            if levels is not None and len(levels) == self.length + SLACK:
                self.end = len(self._data)
                scope.counts["jpeg"] += 1
                return levels
        with using(None):
            return with_slack(self.length, self.replay().tobytes())


def _load_if_now_forbidden(image: Image.Image) -> None:
    """Load an image with truncation allowed, as it was when the user called `load`, if they have since forbidden it."""
    with _TOGGLING:
        if not ImageFile.LOAD_TRUNCATED_IMAGES:
            ImageFile.LOAD_TRUNCATED_IMAGES = True
            try:
                image.load()
            finally:
                ImageFile.LOAD_TRUNCATED_IMAGES = False


def load(scope: Scope, image: Any) -> bool:
    """Do what `image.load()` would and return True, or return False and leave the image for Pillow to load."""
    if not (scope.cache or scope.kit):
        return False
    if "decode" in scope.off or not is_stock[image.format]():
        scope.leaves("decode", "differed" if "decode" in scope.off else "patched")
        return False
    if not scope.cache and (image.format != "JPEG" or image._mode not in ("RGB", "L")):
        return False
    if len(image.tile) != 1 or image._mode not in _BYTES_A_PIXEL or getattr(image, "is_animated", False):
        scope.leaves("decode", "image-format")
        return False
    try:
        if (content := _content(scope, image.fp)) is None:
            scope.leaves("decode", "file-object")
            return False
        data, is_lasting = content
        source = Encoded.of(image, data)
        end = scope.cache.read(source.marker) if scope.cache else None
        scope.hold(len(data) + (0 if end else source.length))
        if end is None:
            source.buffer = source.timed(scope)
        if end is None and scope.cache:
            scope.cache.write(source.marker, b"%d" % source.end, has_returned=True)
            scope.counts["misses"] += 1
        source.has_returned = bool(end and scope.cache and (is_lasting or scope.cache.returns(source.marker)))
        source.may_store = source.has_returned or is_lasting
        position = _after_png_data(data, image.tile[0][2]) if image.format == "PNG" else int(end or source.end)
    except Exception as error:
        if is_from_a_handler(error):
            raise
        return False
    if position is None:
        return False
    is_plain = source.mode in ("RGB", "L") and image.palette is None
    image._im = Pixels(scope, source) if is_plain else _storage(scope, source)
    _finish(image, position)
    scope.counts["decode"] += 1
    scope.counts["known"] += source.has_returned
    return True


def _content(scope: Scope, file: Any) -> tuple[bytes, bool] | None:
    """Return a file's bytes and whether it will likely be reread, or None for a file object that may be user code."""
    if type(file) is io.BytesIO:
        return file.getvalue(), scope.has_lasting_bytes
    if type(file) is not io.BufferedReader or type(file.raw) is not io.FileIO:
        return None
    status = os.fstat(file.fileno())
    if not stat.S_ISREG(status.st_mode) or status.st_size > MOST_BYTES:
        return None
    file.seek(0)
    scope.admission.source_bytes += status.st_size
    return file.read(), is_settled(status)


def _after_png_data(data: bytes, offset: int) -> int | None:
    """Return the offset at which the data of the last IDAT chunk ends, or None if the file is truncated."""
    chunk = offset - 8
    while data[chunk + 4 : chunk + 8] == b"IDAT":
        chunk += 12 + int.from_bytes(data[chunk : chunk + 4], "big")
    return chunk - 4 if offset < chunk <= len(data) - 12 else None


def _storage(scope: Scope, source: Encoded) -> Any:
    """Return Pillow's own storage for an image whose mode the kernels do not support."""
    levels = source.levels(scope).data[: source.length]
    if source.buffer is None and scope.checks.is_due(READS):
        with scope.checks.checking(READS):
            theirs = source.compute(scope).data[: source.length]
        if theirs != levels:
            scope.differs("decode")
        levels = theirs
    return core_image(source.mode, source.size, levels)


def _finish(image: Any, position: int) -> None:
    """Update the image as the end of Pillow's `load` does. A PNG may have text and other chunks after its pixels."""
    image.map, image.tile, image.readonly = None, [], 0
    image.fp.seek(position)
    if image.format == "PNG":
        image._PngImageFile__idat = 0
        image.load_end()
    if image._exclusive_fp and image._close_exclusive_fp_after_loading:
        image.fp.close()
    image.fp = None
    if image.palette is not None:
        with using(None):
            Image.Image.load(image)
