"""What a deferred image has noted, and the two ways to carry it out."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from PIL import Image

from speedtune.pipeline.opcodes import ERASE, MIRROR, WINDOW, Row
from speedtune.pipeline.stages import ToFloat

if TYPE_CHECKING:
    from speedtune.engines.deferred.renderer import Renderer

PLAIN_MODES = ("RGB", "L")

Pixels = Image.Image | np.ndarray


class Call(NamedTuple):
    rows: tuple[Row, ...]
    """For the engine."""
    redo: Callable[[Any], Any]
    """The same with the library's own code, on an ordinary image or tensor."""
    data: np.ndarray | None = None
    """What its last row refers to."""
    to_float: ToFloat | None = None
    """What the result is, if it is floats."""


Calls = tuple[Call, ...]


class Origin(Protocol):
    def start(self, calls: Calls) -> tuple[Pixels, Calls]:
        """Pixels that must not be written to, and what is left to do to them."""


class InMemory(NamedTuple):
    pixels: np.ndarray

    def start(self, calls: Calls) -> tuple[Pixels, Calls]:
        return self.pixels, calls


class _Here(threading.local):
    renderer: "Renderer | None" = None


here = _Here()


@contextmanager
def rendering_with(renderer: "Renderer | None") -> Iterator[None]:
    """With None, nothing more is deferred, and the libraries' own code does all."""
    before, here.renderer = here.renderer, renderer
    try:
        yield
    finally:
        here.renderer = before


def is_heavy(calls: Calls) -> bool:
    return any(row[0] not in (WINDOW, MIRROR, ERASE) for call in calls for row in call.rows)


def as_image(pixels: Pixels) -> Image.Image:
    """It may share their memory."""
    if isinstance(pixels, Image.Image):
        return pixels
    return Image.fromarray(pixels[:, :, 0] if pixels.shape[2:] == (1,) else pixels)


def redone(pixels: Pixels, calls: Calls) -> Any:
    """Exactly what the user's code would have got, in memory of its own."""
    if isinstance(pixels, np.ndarray) and calls and len(calls[0].rows) == 1 and calls[0].rows[0][0] == WINDOW:
        height, width, top, left = map(int, calls[0].rows[0][1:5])
        if min(top, left) >= 0 and top + height <= pixels.shape[0] and left + width <= pixels.shape[1]:
            pixels, calls = pixels[top : top + height, left : left + width], calls[1:]
    result: Any = as_image(pixels)
    with rendering_with(None):
        for call in calls:
            result = call.redo(result)
    return result.copy() if result is pixels or getattr(result, "readonly", False) else result
