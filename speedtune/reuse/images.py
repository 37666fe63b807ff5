"""Remember what Pillow decodes, with the conversions and resizes that follow it.

An opened file becomes a deferred image, which only notes conversions, resizes, crops and flips. Anything else that
needs its pixels turns it into an ordinary image first. The user's code cannot tell, and makes all its own draws.
"""

import io
import json
import os
import weakref
from collections.abc import Callable
from functools import cache
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageFile

from speedtune.reuse.checks import Alarm, SpotCheck
from speedtune.reuse.files import identity
from speedtune.reuse.patches import Hooks
from speedtune.reuse.table import Table, key_for
from speedtune.samples.records import pack, unpack_leaves

Call = tuple[Any, ...]
"""A method of Pillow's by name, and its arguments."""
Calls = tuple[Call, ...]
Pixels = Image.Image | np.ndarray

PLAIN_MODES = ("RGB", "L")
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "PPM")
_MOST_GROWTH = 4
"""An enlargement beyond this many times the file's pixels is not kept."""
_TURNS = (Image.Transpose.ROTATE_90, Image.Transpose.ROTATE_270, Image.Transpose.TRANSPOSE, Image.Transpose.TRANSVERSE)

_handed_out: list[weakref.ref[Any]] = []


def apply(pixels: Pixels, calls: Calls) -> Image.Image:
    """With Pillow itself. The result shares no memory with `pixels`."""
    if isinstance(pixels, np.ndarray) and calls and calls[0][0] == "crop":
        left, top, right, bottom = calls[0][1]
        pixels, calls = pixels[top:bottom, left:right], calls[1:]
    image = Image.fromarray(pixels) if isinstance(pixels, np.ndarray) else pixels
    for name, *arguments in calls:
        image = getattr(image, name)(*arguments)
    return image.copy() if image is pixels or image.readonly else image


class ImageReads:
    def __init__(self, table: Callable[[], Table | None], alarm: Alarm) -> None:
        """`table` gives None while nothing is to be remembered."""
        self._table, self.alarm = table, alarm
        self.check = SpotCheck()
        self.seen: set[str] = set()

    def hooks(self) -> Hooks:
        return {"PIL.Image:open": self._open}

    def _open(self, original: Callable[..., Any], fp: Any, *arguments: Any, **keywords: Any) -> Any:
        table = self._table()
        content = table and identity(fp)
        image = original(fp, *arguments, **keywords)
        is_plain = image.format in _FORMATS and "transparency" not in image.info
        if not (table and content and is_plain) or getattr(image, "is_animated", False):
            return image
        if type(fp) is io.BytesIO:
            again: Any = fp.getvalue()
        elif isinstance(again := getattr(fp, "name", None) if isinstance(fp, io.IOBase) else fp, int):
            return image
        key = key_for("Pillow", content, ImageFile.LOAD_TRUNCATED_IMAGES)
        self.seen.add("Pillow")
        image._file = _File(self, table, key, lambda: original(_as_file(again)), image.size)
        image._calls = ()
        return _defer(image, _deferred_file(image.__class__))


def _as_file(given: bytes | str | os.PathLike[str]) -> Any:
    return io.BytesIO(given) if isinstance(given, bytes) else given


class _File:
    """One opened file's pixels: those that are kept, or else decoded ones."""

    def __init__(
        self, reads: ImageReads, table: Table, key: bytes, reopen: Callable[[], Image.Image], size: tuple[int, int]
    ) -> None:
        self._reads, self._table, self._key, self._reopen, self._size = reads, table, key, reopen, size
        self.decoded: Image.Image | None = None
        self.kept: tuple[Calls, Pixels] | None = None
        if (record := table.view(key)) is not None:
            calls, pixels = unpack_leaves(record)[1]
            self.kept = _calls_from(calls), pixels

    def start(self, calls: Calls) -> tuple[Pixels, Calls]:
        """Pixels that must not be written to, and what is left to do to them."""
        if self.kept is None:
            done = _worth_keeping(calls, self._size)
            if self._table.is_full:
                return self._decoded(), calls
        elif calls[: len(self.kept[0])] != self.kept[0]:  # one of them was random, or has been changed
            done = tuple(call for call, _ in takewhile(lambda pair: pair[0] == pair[1], zip(calls, self.kept[0])))  # noqa: B905
        else:
            done, pixels = self.kept
            if self._reads.check.is_due and self.decoded is None:
                with self._reads.check.running():
                    if pack(fresh := self._make(done)) != pack(pixels):
                        self._reads.alarm.ring("Pillow gave other pixels than before for the same file")
                        pixels = fresh
            return pixels, calls[len(done) :]
        self.kept = done, self._make(done)
        self._table.put(self._key, pack((json.dumps(done), self.kept[1])))
        return self.kept[1], calls[len(done) :]

    def _decoded(self) -> Image.Image:
        if self.decoded is None:
            with self._reopen() as image:
                image.load()
                self.decoded = image._new(image.im)
        return self.decoded

    def _make(self, calls: Calls) -> Pixels:
        image = apply(self._decoded(), calls) if calls else self._decoded()
        return np.asarray(image) if image.mode in PLAIN_MODES else image


@cache
def _calls_from(text: str) -> Calls:
    return tuple(tuple(tuple(part) if isinstance(part, list) else part for part in call) for call in json.loads(text))


def _worth_keeping(calls: Calls, size: tuple[int, int]) -> Calls:
    """Conversions and resizes are taken for fixed, and crops and flips for random."""
    most = _MOST_GROWTH * size[0] * size[1]
    return tuple(
        takewhile(lambda call: call[0] == "convert" or (call[0] == "resize" and call[1][0] * call[1][1] <= most), calls)
    )


class _Access:
    """What `load` returns, for the few callers that use it."""

    def __init__(self, image: Any) -> None:
        self._image = image

    def __getitem__(self, place: Any) -> Any:
        return settled(self._image).load()[place]

    def __setitem__(self, place: Any, value: Any) -> None:
        settled(self._image).load()[place] = value

    def __getattr__(self, name: str) -> Any:
        return getattr(settled(self._image).load(), name)


class _Pixels(NamedTuple):
    """Stands in for a file."""

    pixels: np.ndarray

    def start(self, calls: Calls) -> tuple[Pixels, Calls]:
        return self.pixels, calls


def deferred(pixels: np.ndarray) -> Image.Image:
    """Gray or RGB pixels as an image, without copying them yet."""
    image: Any = Image.Image()
    image._mode, image._size = "L" if pixels.ndim == 2 else "RGB", pixels.shape[1::-1]
    image._file, image._calls = _Pixels(pixels), ()
    return _defer(image, DeferredImage)


def _defer(image: Any, kind: type) -> Any:
    image.__class__ = kind
    _handed_out.append(weakref.ref(image))
    return image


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


class DeferredImage(Image.Image):
    """Its methods may turn it into an ordinary image, and so call on by name and not through `super`."""

    _ordinary: Any = Image.Image
    _file: _File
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
        del self._file, self._calls
        self.__class__ = self._ordinary

    def start(self) -> tuple[Pixels, Calls]:
        return self._file.start(self._calls)

    def settle(self) -> None:
        real = apply(*self.start())
        real.load()
        self.im, self.palette, self.readonly = real.im, real.palette, 0

    def load(self) -> Any:
        return _Access(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return settled(self).__reduce_ex__(protocol)

    def __eq__(self, other: object) -> bool:
        return bool(settled(self) == settled(other))

    __hash__ = None  # type: ignore[assignment]

    def _then(self, call: Call | None, mode: str, size: tuple[int, ...]) -> Any:
        self.load()
        if not isinstance(self, DeferredImage):
            return None
        result: Any = Image.Image()
        result._mode, result._size, result.info = mode, size, self.info.copy()
        result._file, result._calls = self._file, (*self._calls, call) if call else self._calls
        return _defer(result, DeferredImage)

    @property
    def _is_plain(self) -> bool:
        return self.mode in PLAIN_MODES and "transparency" not in self.info

    def copy(self) -> Any:
        return (self._is_plain and self._then(None, self.mode, self.size)) or settled(self).copy()

    def convert(self, mode: Any = None, *more: Any, **keywords: Any) -> Any:
        result = None
        is_simple = self.mode in (*PLAIN_MODES, "RGBA", "P", "CMYK", "LA") and "transparency" not in self.info
        if is_simple and mode in PLAIN_MODES and not more and not keywords:
            result = self._then(("convert", mode) if mode != self.mode else None, mode, self.size)
        return result or settled(self).convert(mode, *more, **keywords)

    def resize(self, size: Any, resample: Any = None, *more: Any, **keywords: Any) -> Any:
        result = None
        is_known = resample is None or (isinstance(resample, int) and 0 <= resample < len(Image.Resampling))
        if self._is_plain and is_known and not (more or keywords) and (sides := _whole(size, 2)) and min(sides) > 0:
            call = "resize", sides, int(Image.Resampling.BICUBIC if resample is None else resample)
            result = self._then(call if sides != self.size else None, self.mode, sides)
        return result or settled(self).resize(size, resample, *more, **keywords)

    def crop(self, box: Any = None) -> Any:
        result = None
        if self._is_plain and (corners := _whole(box, 4)):
            left, top, right, bottom = corners
            if 0 <= left < right <= self.width and 0 <= top < bottom <= self.height:
                result = self._then(("crop", corners), self.mode, (right - left, bottom - top))
        return result or settled(self).crop(box)

    def transpose(self, method: Any) -> Any:
        result = None
        if self._is_plain and isinstance(method, int) and 0 <= method < len(Image.Transpose):
            result = self._then(("transpose", int(method)), self.mode, self.size[:: -1 if method in _TURNS else 1])
        return result or settled(self).transpose(method)


def _whole(numbers: Any, count: int) -> Any:
    """As a tuple of ints, or None."""
    if isinstance(numbers, tuple | list) and len(numbers) == count:
        return tuple(map(int, numbers)) if all(isinstance(each, int | np.integer) for each in numbers) else None
    return None


class _DeferredFile(DeferredImage):
    """Until it is loaded, it can go back to being a file that has only been opened."""

    tile: Any
    fp: Any

    def load(self) -> Any:
        if self.tile and self._file.kept is None:
            # A file that has not been read before is decoded here, where an error of its own would be raised.
            file, deferring, before = self._file, type(self), (self.mode, self.size, dict(self.info))
            self._become_ordinary()
            access = self.load()
            if before != (self.mode, self.size, self.info):
                return access
            file.decoded = self._new(self.im)
            self._file, self._calls, self.__class__ = file, (), deferring
        elif self.tile:
            if self._exclusive_fp and self._close_exclusive_fp_after_loading:  # type: ignore[attr-defined]
                self.fp.close()
            self.tile, self.fp = [], None
        return _Access(self)

    def settle(self) -> None:
        self.load()
        if isinstance(self, DeferredImage):
            DeferredImage.settle(self)

    def _as_opened(self) -> Any:
        if not self.tile:
            return settled(self)
        self._become_ordinary()
        return self

    def draft(self, *arguments: Any, **keywords: Any) -> Any:
        return self._as_opened().draft(*arguments, **keywords)

    def seek(self, frame: int) -> None:
        self._as_opened().seek(frame)

    def verify(self) -> None:
        self._as_opened().verify()


@cache
def _deferred_file(ordinary: type) -> Any:
    return type(ordinary.__name__, (_DeferredFile, ordinary), {"_ordinary": ordinary, "__module__": __name__})
