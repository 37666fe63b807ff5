"""What stands for an image in a dry run. It allows only what changes no pixel."""

import io
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from PIL import Image


class NotPlain(BaseException):
    """The dataset does more than read images and transform them. The user's `except` clauses let this pass."""


class Rows(NamedTuple):
    """Where an image lies in an array, as height x width x channels."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Traced(NamedTuple):
    place: str | bytes | Rows
    """A file's path, a file's bytes, or pixels."""
    mode: str | None
    """None for a file's own."""
    steps: tuple[int, ...] = ()
    """The `id` of each transform that it has been through."""

    def from_the_header(self, ask: Callable[[Image.Image], Any]) -> Any:
        if isinstance(self.place, Rows):
            raise NotPlain
        opener = getattr(Image.open, "unpatched", Image.open)
        with opener(io.BytesIO(self.place) if isinstance(self.place, bytes) else self.place) as image:
            return ask(image)

    @property
    def known_mode(self) -> str:
        return self.mode or self.from_the_header(lambda image: image.mode)

    def converted(self, *arguments: Any) -> "Traced":
        if arguments != ("RGB",):
            raise NotPlain
        place = self.place
        if isinstance(place, Rows) and self.mode == "L":
            place = Rows(place.address, (*place.shape[:2], 3), (*place.strides[:2], 0))
        return Traced(place, "RGB")


def _refuse(*arguments: object) -> NoReturn:
    raise NotPlain


class Placeholder:
    """Whatever is done with it but for what is listed here ends the run, even asking for its class."""

    def __init__(self, image: Traced) -> None:
        object.__setattr__(self, "image", image)

    def __getattribute__(self, name: str) -> Any:
        if (image := traced(self)).steps:
            raise NotPlain
        match name:
            case "convert":
                return lambda *arguments, **keywords: Placeholder(image.converted(*arguments, *keywords.values()))
            case "mode":
                return image.known_mode
            case "copy":
                return lambda: self
            case "load":  # whose result gives access to the pixels
                return lambda: Placeholder(image._replace(steps=(-1,)))
            case "getexif":
                return lambda: image.from_the_header(lambda opened: opened.getexif())
        raise NotPlain

    def __enter__(self) -> "Placeholder":
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    __setattr__ = __bool__ = __eq__ = __len__ = __iter__ = __getitem__ = __repr__ = _refuse


def traced(placeholder: Placeholder) -> Traced:
    return object.__getattribute__(placeholder, "image")


def holds_one(value: Any) -> bool:
    """Whether it is a placeholder, or a built-in container with one somewhere inside."""
    if type(value) in (tuple, list, dict):
        return any(map(holds_one, value.values() if type(value) is dict else value))
    return type(value) is Placeholder
