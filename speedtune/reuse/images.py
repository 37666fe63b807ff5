"""Remember what Pillow decodes, with the conversions and resizes that follow it.

An opened file becomes a deferred image. The user's code cannot tell, and makes all its own draws.
"""

import io
import os
from collections.abc import Callable
from functools import cache
from itertools import takewhile
from typing import Any

import numpy as np
from PIL import Image, ImageFile

from speedtune.engines.deferred.calls import PLAIN_MODES, Calls, Pixels, redone
from speedtune.engines.deferred.images import Access, DeferredImage, handed_out, settled
from speedtune.pipeline.opcodes import CHANNELS, NOTHING, SCALE
from speedtune.reuse.files import identity
from speedtune.reuse.table import Table, key_for
from speedtune.samples.records import pack, unpack_leaves
from speedtune.system.patches import Hooks
from speedtune.system.spot_checks import Alarm, SpotCheck

_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "PPM")
_MOST_GROWTH = 4
"""An enlargement beyond this many times the file's pixels is not kept."""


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
        key = key_for("Pillow's pixels", content, ImageFile.LOAD_TRUNCATED_IMAGES)
        self.seen.add("Pillow")
        image._origin, image._calls = _File(self, table, key, lambda: original(_as_file(again)), image.size), ()
        image.__class__ = _deferred_file(image.__class__)
        return handed_out(image)


def _as_file(given: bytes | str | os.PathLike[str]) -> Any:
    return io.BytesIO(given) if isinstance(given, bytes) else given


def _names(calls: Calls) -> list[str]:
    return [repr(call.rows) for call in calls]


class _File:
    """One opened file's pixels: those that are kept, or else decoded ones."""

    def __init__(
        self, reads: ImageReads, table: Table, key: bytes, reopen: Callable[[], Image.Image], size: tuple[int, int]
    ) -> None:
        self._reads, self._table, self._key, self._reopen, self._size = reads, table, key, reopen, size
        self.decoded: Image.Image | None = None
        self.kept: tuple[list[str], Pixels] | None = None
        """The calls that they have behind them, and the pixels."""
        if (record := table.view(key)) is not None:
            names, pixels = unpack_leaves(record)[1]
            self.kept = names.splitlines(), pixels

    def start(self, calls: Calls) -> tuple[Pixels, Calls]:
        if self.kept is None:
            done = _worth_keeping(calls, self._size)
            if self._table.is_full:
                return self._decoded(), calls
        elif (names := _names(calls[: len(self.kept[0])])) != self.kept[0]:  # one was random, or has been changed
            done = calls[: len(list(takewhile(bool, map(str.__eq__, names, self.kept[0]))))]
        else:
            count, pixels = len(names), self.kept[1]
            if self._reads.check.is_due and self.decoded is None:
                with self._reads.check.running():
                    if pack(fresh := self._make(calls[:count])) != pack(pixels):
                        self._reads.alarm.ring("Pillow gave other pixels than before for the same file")
                        pixels = fresh
            return pixels, calls[count:]
        self.kept = _names(done), self._make(done)
        self._table.put(self._key, pack(("\n".join(self.kept[0]), self.kept[1])))
        return self.kept[1], calls[len(done) :]

    def _decoded(self) -> Image.Image:
        if self.decoded is None:
            with self._reopen() as image:
                image.load()
                self.decoded = image._new(image.im)
        return self.decoded

    def _make(self, calls: Calls) -> Pixels:
        image = redone(self._decoded(), calls) if calls else self._decoded()
        return np.asarray(image) if image.mode in PLAIN_MODES else image


def _worth_keeping(calls: Calls, size: tuple[int, int]) -> Calls:
    """Conversions and resizes are taken for fixed, and all else for random."""

    def is_fixed(call: Any) -> bool:
        row = call.rows[-1] if call.rows else (NOTHING, 0, 0)
        return row[0] == CHANNELS or (row[0] == SCALE and row[1] * row[2] <= _MOST_GROWTH * size[0] * size[1])

    return tuple(takewhile(is_fixed, calls))


class _DeferredFile(DeferredImage):
    """Until it is loaded, it can go back to being a file that has only been opened."""

    tile: Any
    fp: Any
    _origin: _File

    def load(self) -> Any:
        if self.tile and self._origin.kept is None:
            # A file that has not been read before is decoded here, where an error of its own would be raised.
            file, deferring, before = self._origin, type(self), (self.mode, self.size, dict(self.info))
            self._become_ordinary()
            access = self.load()
            if before != (self.mode, self.size, self.info):
                return access
            file.decoded = self._new(self.im)
            self._origin, self._calls, self.__class__ = file, (), deferring
        elif self.tile:
            if self._exclusive_fp and self._close_exclusive_fp_after_loading:  # type: ignore[attr-defined]
                self.fp.close()
            self.tile, self.fp = [], None
        return Access(self)

    def _is_still_deferred(self) -> bool:
        self.load()
        return isinstance(self, DeferredImage)

    def settle(self) -> None:
        if self._is_still_deferred():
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
