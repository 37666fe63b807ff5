"""Speed up `ImageFolder`'s loader. Its file object is never exposed, so a cached file's header need not be parsed."""

import builtins
import io
import marshal
from typing import Any

from PIL import Image, ImageFile, JpegImagePlugin, PngImagePlugin

from speedtune.adapters.pillow.recolouring import converted
from speedtune.cache.calls import key_of
from speedtune.fastpath import decoding
from speedtune.fastpath.images import lazy_image, pillow_is_stock
from speedtune.fastpath.patches import Patch
from speedtune.fastpath.pixels import Pixels
from speedtune.fastpath.scope import Scope
from speedtune.fastpath.values import file_content

_PLAIN_INFO = {"jfif", "jfif_version", "jfif_unit", "jfif_density", "dpi", "adobe", "adobe_transform", "comment"}
_PLAIN_INFO |= {"progressive", "progression", "gamma", "srgb", "aspect", "interlace", "chromaticity"}
"""Only headers limited to these keys are cached, since Pillow may warn while it parses others, such as EXIF data."""
_FORMATS = {b"\xff\xd8\xff": JpegImagePlugin.JpegImageFile, b"\x89PN": PngImagePlugin.PngImageFile}
_OPENERS = {"JPEG": JpegImagePlugin.jpeg_factory, "PNG": PngImagePlugin.PngImageFile}


def _load(scope: Scope, path: Any) -> Any:
    if scope.kit is None or "decode" in scope.off or builtins.open is not io.open:
        return NotImplemented
    if (kind := _FORMATS.get((content := file_content(path)).data[:3])) is None:
        return NotImplemented
    name, data = str(kind.format), content.data
    if not (Image.OPEN[name][0] is _OPENERS[name] and decoding.is_stock[name]() and pillow_is_stock()):
        return NotImplemented
    key = key_of((decoding.VERSION, bool(ImageFile.LOAD_TRUNCATED_IMAGES)), data)
    if (header := scope.cache.read(key) if scope.cache else None) is None:
        with scope.decoding(content.is_settled):
            image = (opened := Image.open(io.BytesIO(data))).convert("RGB")
        held: Any = opened._im
        is_encoded = type(held) is Pixels and type(held.source) is decoding.Encoded
        if scope.cache and is_encoded and opened.info.keys() <= _PLAIN_INFO:
            described = opened.mode, opened.size, held.source.marker, opened.info
            scope.cache.write(key, marshal.dumps(described), has_returned=True)
        return image
    mode, size, marker, info = marshal.loads(header)
    if Image.MAX_IMAGE_PIXELS is not None and size[0] * size[1] > Image.MAX_IMAGE_PIXELS:
        return NotImplemented
    source = decoding.Encoded(kind, mode, size, data, marker)
    source.has_returned = source.may_store = True
    scope.hold(len(data))
    scope.counts["decode"] += 1
    scope.counts["header"] += 1
    scope.counts["known"] += 1
    return lazy_image(converted(Pixels(scope, source), "RGB"), info)


_SKIPPED = ["PIL.Image:open", "PIL.Image:Image.convert", "PIL.Image:_decompression_bomb_check"]
PATCHES = [Patch("torchvision.datasets.folder:pil_loader", _load, None, _SKIPPED)]
