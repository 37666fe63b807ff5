"""A PIL image that only notes what is done to it. Whatever needs its pixels turns it into an ordinary image first."""

import math
import weakref
from collections.abc import Callable
from operator import methodcaller
from typing import Any

import numpy as np
from PIL import Image, ImageFilter

from speedtune.engines.deferred.calls import PLAIN_MODES, Call, Calls, InMemory, Origin, here, is_heavy, redone
from speedtune.pipeline import opcodes
from speedtune.pipeline.opcodes import CHANNELS, GRAY, MIRROR, NEAREST, PILLOW, SCALE, WARP, WINDOW, Row

_FILTERS = {Image.Resampling[name.upper()]: number for number, name in enumerate(opcodes.FILTERS[:5])}
_FLIPS = {
    Image.Transpose.FLIP_TOP_BOTTOM: (0,),
    Image.Transpose.FLIP_LEFT_RIGHT: (1,),
    Image.Transpose.ROTATE_180: (0, 1),
}
_TURNS = {
    Image.Transpose.TRANSPOSE: (),
    Image.Transpose.ROTATE_90: (0,),
    Image.Transpose.ROTATE_270: (1,),
    Image.Transpose.TRANSVERSE: (0, 1),
}
"""The flips that follow a swap of the axes."""
_LONGEST_SIDE = 1 << 13
"""Of a result. For longer ones, Pillow's warps change their arithmetic."""
_MOST_BLUR = 100
_BLANK = vars(Image.Image())

_handed_out: list[weakref.ref[Any]] = []


def _new(origin: Origin, calls: Calls, mode: str, size: tuple[int, ...], info: dict[Any, Any]) -> "DeferredImage":
    image = object.__new__(DeferredImage)
    vars(image).update(_BLANK, _mode=mode, _size=size, info=info, _origin=origin, _calls=calls)
    return handed_out(image)


def handed_out(image: Any) -> Any:
    _handed_out.append(weakref.ref(image))
    return image


def deferred(pixels: np.ndarray) -> "DeferredImage":
    """Gray or RGB pixels, which are not copied, and must not change."""
    return _new(InMemory(pixels), (), "RGB" if pixels.shape[2:] == (3,) else "L", pixels.shape[1::-1], {})


def deferred_from(origin: Origin, calls: Calls, dimensions: tuple[int, int, int]) -> "DeferredImage":
    channels, height, width = dimensions
    return _new(origin, calls, "RGB" if channels == 3 else "L", (width, height), {})


def as_deferred(image: Any, *, gray: bool = False) -> "DeferredImage | None":
    """The image itself, or a deferred copy. Gray ones may be masks, and are left to Pillow unless `gray` is set."""
    if isinstance(image, DeferredImage):
        return image if image.is_plain else None
    if not (here.renderer and isinstance(image, Image.Image) and image.mode in (PLAIN_MODES if gray else ("RGB",))):
        return None
    if "transparency" in image.info or not min(image.size):
        return None
    return _new(InMemory(np.asarray(image)), (), image.mode, image.size, image.info.copy())


def settle_survivors() -> None:
    """Those that the user's code still holds become ordinary images."""
    while _handed_out:
        if isinstance(image := _handed_out.pop()(), DeferredImage):
            image._as_opened()


def settled(image: Any) -> Any:
    """The same object, as an ordinary image."""
    if isinstance(image, DeferredImage):
        image.settle()
    return image


class Access:
    """What `load` returns, for the few callers that use it."""

    def __init__(self, image: Any) -> None:
        self._image = image

    def __getitem__(self, place: Any) -> Any:
        return settled(self._image).load()[place]

    def __setitem__(self, place: Any, value: Any) -> None:
        settled(self._image).load()[place] = value

    def __getattr__(self, name: str) -> Any:
        return getattr(settled(self._image).load(), name)


def _noting(method: Callable[..., Any]) -> Any:
    """`method` is given a `redo` and Pillow's arguments, and gives None for a call that it cannot note."""
    name = method.__name__

    def noting(self: "DeferredImage", *arguments: Any, **keywords: Any) -> Any:
        given = [tuple(each) if type(each) is list else each for each in arguments]
        try:
            result = method(self, methodcaller(name, *given, **keywords), *arguments, **keywords)
        except (TypeError, ValueError, KeyError):  # other arguments, which Pillow may take or complain of
            result = None
        return result or getattr(settled(self), name)(*arguments, **keywords)

    return noting


class DeferredImage(Image.Image):
    """Its methods may turn it into an ordinary image, and so call on by name and not through `super`."""

    _ordinary: Any = Image.Image
    _origin: Origin
    _calls: Calls

    @property
    def im(self) -> Any:
        return settled(self).im

    @im.setter
    def im(self, core: Any) -> None:
        self._become_ordinary()
        self.im = core

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self._as_opened() if name in ("_mode", "_size", "palette") else self, name, value)

    def _as_opened(self) -> Any:
        return settled(self)

    def _become_ordinary(self) -> None:
        for name in ("_origin", "_calls", "_is_used"):
            vars(self).pop(name, None)
        self.__class__ = self._ordinary

    def _pixels(self) -> Any:
        """An array or an image."""
        pixels, calls = self._origin.start(self._calls)
        if here.renderer and self.mode == "RGB" and is_heavy(calls):
            return here.renderer.pixels(pixels, calls)
        return redone(pixels, calls) if calls or not isinstance(pixels, np.ndarray) else pixels

    def settle(self) -> None:
        real = self._pixels()
        real = redone(real, ()) if isinstance(real, np.ndarray) else real
        real.load()
        self.im, self.palette, self.readonly = real.im, real.palette, 0

    def load(self) -> Any:
        return Access(self)

    @property
    def __array_interface__(self) -> Any:
        if not (self.is_plain and self._is_still_deferred()):
            return settled(self).__array_interface__
        shape = (self.height, self.width, 3)[: 3 if self.mode == "RGB" else 2]
        return {"version": 3, "data": self._pixels().tobytes(), "shape": shape, "typestr": "|u1"}

    def __reduce_ex__(self, protocol: Any) -> Any:
        return settled(self).__reduce_ex__(protocol)

    def __eq__(self, other: object) -> bool:
        return bool(settled(self) == settled(other))

    __hash__ = None  # type: ignore[assignment]

    @property
    def is_plain(self) -> bool:
        return self._mode in PLAIN_MODES and "transparency" not in self.info

    def _is_still_deferred(self) -> bool:
        return True

    def chain(self) -> tuple[Origin, Calls] | None:
        """For something that is made from it. What several are made from is rendered, and not once for each."""
        if not self._is_still_deferred():
            return None
        own = vars(self)
        if own.get("_is_used") and self.is_plain and is_heavy(self._calls):
            own.update(_origin=InMemory(np.asarray(self._pixels())), _calls=())
        own["_is_used"] = True
        return self._origin, self._calls

    def then(self, call: Call | None, mode: str | None = None, size: tuple[int, ...] | None = None) -> Any:
        """None if it cannot be noted."""
        if not (mode or self.is_plain) or (chain := self.chain()) is None:
            return None
        calls = (*chain[1], call) if call else chain[1]
        return _new(chain[0], calls, mode or self._mode, size or self._size, self.info.copy())

    @_noting
    def copy(self, redo: Any) -> Any:
        return self.then(None)

    @_noting
    def convert(self, redo: Any, mode: str) -> Any:
        if mode not in PLAIN_MODES or self.mode not in (*PLAIN_MODES, "RGBA", "P", "CMYK", "LA"):
            return None
        rows = ((GRAY, 0, PILLOW), (CHANNELS, 1)) if mode == "L" else ((CHANNELS, 3),)
        return "transparency" not in self.info and self.then(Call(rows, redo) if mode != self.mode else None, mode)

    @_noting
    def resize(self, redo: Any, size: Any, resample: Any = None) -> Any:
        width, height = _sides(size)
        row = SCALE, height, width, _FILTERS[Image.Resampling.BICUBIC if resample is None else resample]
        return self.then(Call((row,), redo) if (width, height) != self._size else None, size=(width, height))

    @_noting
    def crop(self, redo: Any, box: Any) -> Any:
        left, top, right, bottom = _whole(box)
        width, height = _sides((right - left, bottom - top))
        return self.then(Call(((WINDOW, height, width, top, left),), redo), size=(width, height))

    @_noting
    def transpose(self, redo: Any, method: Any) -> Any:
        if method in _FLIPS:
            return self.then(Call(tuple((MIRROR, axis) for axis in _FLIPS[method]), redo))
        swap = WARP, self.width, self.height, NEAREST, PILLOW, 0, 0, 0, 0, 1, 0, 1
        return self.then(
            Call((swap, *((MIRROR, axis) for axis in _TURNS[method])), redo), size=_sides(self._size[::-1])
        )

    def rotate(self, angle: Any, resample: Any = 0, expand: Any = False, *more: Any, **keywords: Any) -> Any:
        """Right angles as warps too, as the ops draw them."""
        if not expand and len(more) < 2:
            keywords["translate"] = keywords.get("translate") or (0, 0)
        return Image.Image.rotate(self, angle, resample, expand, *more, **keywords)

    @_noting
    def transform(
        self, redo: Any, size: Any, method: Any, data: Any, resample: Any = 0, fill: int = 1, fillcolor: Any = None
    ) -> Any:
        count = {Image.Transform.AFFINE: 6, Image.Transform.PERSPECTIVE: 8}[method]
        coefficients, (width, height) = tuple(map(float, data[:count])), _sides(size)
        reach = (abs(coefficients[0]) + abs(coefficients[3])) * width + abs(coefficients[2]) + abs(coefficients[5])
        reach += (abs(coefficients[1]) + abs(coefficients[4])) * height
        if len(coefficients) < count or not math.isfinite(sum(coefficients)) or reach > 3 * _LONGEST_SIDE:
            return None
        if (filter := _FILTERS[resample]) in (opcodes.LANCZOS, opcodes.BOX) or max(self._size) > _LONGEST_SIDE:
            return None
        row = WARP, height, width, filter, PILLOW, *colour_of(fillcolor, self.mode), *coefficients
        redo = methodcaller("transform", (width, height), method, coefficients, resample, fill, fillcolor)
        return self.then(Call((row,), redo), size=(width, height))

    @_noting
    def point(self, redo: Any, lut: Any) -> Any:
        if type(lut) not in (list, tuple) or len(lut) != 256 * len(self.mode):
            return None
        return self.then(Call(((opcodes.TABLE,),), redo, np.frombuffer(bytes(lut), np.uint8).reshape(-1, 256)))

    @_noting
    def filter(self, redo: Any, filter: Any) -> Any:
        if type(filter) is not ImageFilter.GaussianBlur:
            return None
        radius: Any = filter.radius
        across, down = map(float, radius if isinstance(radius, tuple | list) else [radius] * 2)
        if not (0 <= across <= _MOST_BLUR and 0 <= down <= _MOST_BLUR):
            return None
        redo = methodcaller("filter", ImageFilter.GaussianBlur((across, down)))
        return self.then(Call(((opcodes.BOX_BLUR, across, down),), redo))


def _whole(numbers: Any) -> tuple[int, ...]:
    if not (isinstance(numbers, tuple | list) and all(isinstance(each, int | np.integer) for each in numbers)):
        raise TypeError
    return tuple(map(int, numbers))


def _sides(size: Any) -> tuple[int, int]:
    width, height = _whole(size)
    if not (0 < width <= _LONGEST_SIDE and 0 < height <= _LONGEST_SIDE):
        raise ValueError
    return width, height


def colour_of(fill: Any, mode: str) -> Row:
    """Raises `ValueError` unless it is None or a level for each channel."""
    levels = (0,) * len(mode) if fill is None else _whole([fill] if isinstance(fill, int) else fill)
    if len(levels) != len(mode) or not all(0 <= level <= 255 for level in levels):
        raise ValueError
    return (levels * 3)[:3]
