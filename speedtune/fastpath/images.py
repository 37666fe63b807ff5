"""Lazy Pillow images. Each is a real `Image` that holds `Pixels`, and is materialised when its storage is accessed."""

import weakref
from typing import Any

import numpy as np
from PIL import Image, JpegImagePlugin, PngImagePlugin

from speedtune.cache.calls import key_of
from speedtune.engines.kernels import readable, with_slack
from speedtune.fastpath import decoding
from speedtune.fastpath.checks import PIXELS
from speedtune.fastpath.pixels import Origin, Pixels, core_image
from speedtune.fastpath.scope import Scope, current, using
from speedtune.fastpath.stamps import Unknown
from speedtune.fastpath.values import DESCRIBERS, Description
from speedtune.sources.arrays import as_form
from speedtune.system.targets import all_stock

MOST_PIXELS, LONGEST_SIDE = 2**26, 2**14
_SMALL = 96 * 96
"""Up to this many pixels, copying an image costs less than the overhead of a Pillow call."""
_TYPES = (Image.Image, JpegImagePlugin.JpegImageFile, PngImagePlugin.PngImageFile)

pillow_is_stock = all_stock(
    *(f"PIL.Image:Image.{name}" for name in ("__init__", "im", "load", "_new", "copy", "tobytes", "mode", "size"))
)


def pixels_of(scope: Scope, image: Any, *, copies: bool = False) -> Pixels | None:
    """Return an image's lazy pixels, or None unless it is plain RGB or L.

    A materialised image may be edited later, so it must be copied. That is done only if it is small or `copies` is set.
    """
    if type(image) not in _TYPES or not pillow_is_stock():
        return None
    if image._im is None and not open_lazily(scope, image):
        return None
    held, mode, size = image._im, image._mode, image._size
    if mode not in ("RGB", "L") or image.palette is not None or "transparency" in image.info:
        return None
    if type(held) is Pixels:
        return held if held.scope is scope and held.mode == mode and held.size == size else None
    if scope.kit is None or not fits(size) or not (copies or size[0] * size[1] <= _SMALL):
        return None
    if type(held).__name__ != "ImagingCore" or held.mode != mode or held.size != size or getattr(image, "tile", None):
        return None
    scope.hold(length := size[0] * size[1] * len(mode))
    with using(None):
        return Pixels(scope, Origin(mode, size, with_slack(length, image.tobytes())))


def fits(size: tuple[int, int]) -> bool:
    width, height = size
    return 0 < width <= LONGEST_SIDE and 0 < height <= LONGEST_SIDE and width * height <= MOST_PIXELS


def open_lazily(scope: Scope, image: Any) -> bool:
    """Load a JPEG or PNG file through the call cache, and return whether that was possible."""
    if type(image) not in _TYPES[1:] or not fits(image._size):
        scope.leaves("decode", "image-format")
        return False
    if not decoding.load(scope, image):
        return False
    if type(image._im) is Pixels:
        _track(scope, image)
    return True


def image_from(levels: np.ndarray) -> Image.Image:
    """Return a PIL image of an HWC uint8 array, which must not change afterwards. On the fast path it is lazy."""
    (height, width, channels), scope = levels.shape, current.scope
    if scope is None or scope.kit is None or not (fits((width, height)) and pillow_is_stock()):
        return as_form(levels, "pil")
    scope.hold(levels.nbytes)
    source = Origin("RGB" if channels == 3 else "L", (width, height), readable(levels).reshape(-1))
    return lazy_image(Pixels(scope, source), {})


def lazy_image(pixels: Pixels, info: dict[Any, Any]) -> Image.Image:
    image = Image.Image()
    image._im, image._mode, image._size, image.info = pixels, pixels.mode, pixels.size, info  # type: ignore[assignment]
    _track(pixels.scope, image)
    return image


def copied_info(image: Any) -> dict[Any, Any]:
    """Return the `info` that Pillow gives an image derived from this one."""
    return image._copy_info() if _COPIES_LISTS and image.info else image.info.copy()


_COPIES_LISTS = hasattr(Image.Image, "_copy_info")


def materialise(image: Any) -> None:
    """Compute a lazy image's pixels, and store them in Pillow's own storage."""
    if type(pixels := image._im) is not Pixels:
        return
    with pixels.scope.lock:
        if image._im is not pixels:
            return
        checks = pixels.scope.checks
        if checks.is_due(PIXELS):
            with checks.checking(PIXELS):
                image._im = pixels.checked()._im
        else:
            image._im = core_image(pixels.mode, pixels.size, pixels.levels())


def _describe_pixels(description: Description, pixels: Pixels) -> Any:
    source = pixels.source
    if source.key and pixels.is_whole:
        description.trace(source.may_store)
    content = source.key or key_of(source.shape, source.levels(pixels.scope).data[: source.length])
    return content, pixels.program, pixels.scope.checks.tolerance


def _describe_image(description: Description, image: Any) -> Any:
    """Describe an image that is loaded. Loading one would close its file, and change what `draft` does."""
    if image._im is None or getattr(image, "tile", None) or image.palette or "transparency" in image.info:
        raise Unknown
    if not pillow_is_stock():
        raise Unknown
    if type(image._im) is Pixels:
        return _describe_pixels(description, image._im)
    return key_of((image.mode, image.size), image.tobytes())


DESCRIBERS.update({Pixels: _describe_pixels, **dict.fromkeys(_TYPES, _describe_image)})


def _track(scope: Scope, image: Image.Image) -> None:
    scope.settlers["images"] = _materialise_all
    scope.images.append(weakref.ref(image))


def _materialise_all(scope: Scope) -> None:
    while scope.images:
        if (image := scope.images[-1]()) is not None:
            materialise(image)
        scope.images.pop()
