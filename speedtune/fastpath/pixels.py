"""Lazy pixels: a source image and the ops recorded on it, which are computed only when needed."""

import threading
from collections.abc import Callable
from time import thread_time
from typing import Any

import numpy as np
from PIL import Image

from speedtune.cache.calls import key_of
from speedtune.engines.kernels import Destination, address_of, with_slack
from speedtune.engines.opcodes import CONVERT, HEADER, SLACK
from speedtune.fastpath.scope import Scope, using

Size = tuple[int, int]

_MOST_STEPS = 48
_SHARED = 3
"""Pixels with more dependants than this are computed once, instead of again for each dependant."""


def core_image(mode: str, size: Size, levels: Any) -> Any:
    """Return Pillow's own storage for these bytes."""
    core = Image.core.new(mode, size)
    decoder = Image.core.raw_decoder(mode, mode)
    decoder.setimage(core, (0, 0, *size))
    decoder.decode(levels)
    return core


def image_of(core: Any) -> Image.Image:
    image = Image.Image()
    image._im, image._mode, image._size = core, core.mode, core.size
    return image


class _LastRead(threading.local):
    """A per-thread buffer with the last pixels read from the cache, which also serves further crops of that image."""

    def __init__(self) -> None:
        self.key: bytes | None = None
        self.buffer = with_slack(0)


_last_read = _LastRead()


class Origin:
    """The source pixels of a chain of ops. They are in memory, or a subclass computes them on a cache miss."""

    key: bytes | None = None
    """If there is a key, it fully determines the pixels, and they may be in the call cache under it."""
    has_returned = False
    may_store = False
    seconds = 0.0
    """Computing the pixels has taken this long so far."""

    def __init__(self, mode: str, size: Size, buffer: np.ndarray | None = None) -> None:
        self.mode, self.size, self.buffer = mode, size, buffer
        self.shape = (*size, len(mode))
        self.length = size[0] * size[1] * len(mode)

    def compute(self, scope: Scope) -> np.ndarray:
        """Compute the pixels after they were found neither in memory nor in the cache."""
        raise NotImplementedError

    def timed(self, scope: Scope) -> np.ndarray:
        began, buffer = thread_time(), self.compute(scope)
        self.seconds += thread_time() - began
        return buffer

    def replay(self) -> Image.Image:
        """Return the image as the original library would produce it."""
        assert self.buffer is not None
        return image_of(core_image(self.mode, self.size, self.buffer.data[: self.length]))

    def levels(self, scope: Scope, *, stores: bool = True) -> np.ndarray:
        """Return the pixels, in a buffer that is valid only until this thread's next call."""
        key, cache, buffer = self.key, scope.cache, self.buffer
        if key is None or cache is None:
            assert buffer is not None
            return buffer
        if buffer is None and _last_read.key == key:
            return _last_read.buffer
        if buffer is None:
            if len(_last_read.buffer) < self.length + SLACK:
                _last_read.buffer = with_slack(self.length * 3 // 2)
            _last_read.key = None
            if cache.read_into(key, _last_read.buffer.data[: self.length]):
                _last_read.key = key
                scope.counts["hits"] += 1
                return _last_read.buffer
            buffer = self.timed(scope)
            _last_read.key, _last_read.buffer = key, buffer
            scope.counts["misses"] += 1
        if stores and self.may_store:
            has_returned, seconds = self.has_returned, self.seconds
            if scope.may_store("decode", self.length, seconds, has_returned=has_returned):
                self.may_store, value = False, buffer.data[: self.length]
                scope.has_stored("decode", cache.write(key, value, has_returned=has_returned, seconds=seconds))
        return buffer


class Pixels:
    """One immutable step in a chain of lazy ops. An image that is edited in place is materialised first.

    A lazy image holds one of these in place of Pillow's own storage, from which Pillow reads `readonly`.
    """

    __slots__ = ("depth", "extent", "feature", "mode", "parent", "program", "redo", "scope", "size", "source", "uses")
    readonly = 0

    def __init__(self, scope: Scope, source: Origin) -> None:
        self.scope, self.source, self.mode, self.size, self.extent = (
            scope,
            source,
            source.mode,
            source.size,
            source.size,
        )
        self.program: tuple[float, ...] = ()
        self.parent: Pixels | None = None
        self.redo: tuple[Any, ...] = ()
        """This is the library function that makes this step from its parent's image, then its other arguments."""
        self.feature, self.depth, self.uses = "decode", 0, 0

    def then(self, feature: str, mode: str, size: Size, ops: tuple[float, ...], *redo: Any) -> "Pixels":
        """Return the lazy result of applying `ops` to these pixels."""
        self.uses += 1
        if self.program and (self.uses > _SHARED or self.depth > _MOST_STEPS):
            self.rebase(Origin(self.mode, self.size, self.render()))
            if self.depth > _MOST_STEPS:
                self.parent, self.depth = None, 0
        step, (width, height) = Pixels.__new__(Pixels), self.extent
        step.scope, step.source, step.mode, step.size = self.scope, self.source, mode, size
        step.extent = (width if width > size[0] else size[0], height if height > size[1] else size[1])
        step.program, step.parent, step.redo = self.program + ops, self, redo
        step.feature, step.depth, step.uses = feature, self.depth + 1, 0
        return step

    @property
    def is_whole(self) -> bool:
        """These pixels are their source's, at most converted to another mode."""
        return not self.program or (len(self.program) == HEADER and self.program[0] == CONVERT)

    def rebase(self, source: Origin) -> None:
        """Replace the recorded program with `source`, which must hold its result."""
        self.source, self.program, self.extent = source, (), self.size

    def render_to(self, target: Destination, *, stores: bool = True) -> None:
        source, kit = self.source, self.scope.kit
        assert kit is not None
        levels = source.levels(self.scope, stores=stores)
        kit.kernels.render(address_of(levels), source.shape, self.program, self.extent, target)

    def render(self, *, stores: bool = True) -> np.ndarray:
        """Render the pixels into a new uint8 buffer with slack."""
        buffer = with_slack(self.size[0] * self.size[1] * len(self.mode))
        self.render_to(Destination(address_of(buffer)), stores=stores)
        return buffer

    def levels(self) -> memoryview:
        """Return the uint8 pixels, in memory that the next read may overwrite."""
        buffer = self.render() if self.program else self.source.levels(self.scope)
        return buffer.data[: self.size[0] * self.size[1] * len(self.mode)]

    def replay(self, each: Callable[["Pixels", Image.Image], None] | None = None) -> Image.Image:
        """Compute the image with the original library calls, and pass every step and its image to `each`."""
        with using(None):
            image = self.redo[0](self.parent.replay(each), *self.redo[1:]) if self.parent else self.source.replay()
            if each:
                each(self, image)
        return image

    def checked(self) -> Image.Image:
        """Return the library's image. If the kernels' result differs, turn off the feature of the first wrong step."""
        scope, image = self.scope, self.replay()
        with using(None):
            if scope.checks.agree(self.levels(), image.tobytes()):
                return image
        unequal: list[str] = []
        self.replay(
            lambda step, made: unequal.extend([step.feature] * (not scope.checks.agree(step.levels(), made.tobytes())))
        )
        scope.differs(unequal[0] if unequal else self.feature)
        return image


class Resized(Origin):
    """A downscaled version of a whole decoded image, which is cached instead of the full-size image."""

    def __init__(self, pixels: Pixels, *, is_usual: bool) -> None:
        """Wrap resized pixels. `is_usual` means that other images get this size too, so it is not a random one."""
        super().__init__(pixels.mode, pixels.size)
        whole = pixels.source
        self._recipe = Pixels(pixels.scope, whole)
        self._recipe.mode, self._recipe.size = pixels.mode, pixels.size
        self._recipe.program, self._recipe.extent = pixels.program, pixels.extent
        self.key, self._is_usual = key_of(pixels.program, whole.key), is_usual
        self.has_returned, self.may_store = whole.has_returned, whole.may_store and is_usual
        self.seconds = whole.seconds

    def compute(self, scope: Scope) -> np.ndarray:
        return self._recipe.render(stores=not self._is_usual)
