"""A frame of PyAV's that is decoded and converted only if the cache does not have the pixels that the user asks for."""

from collections.abc import Callable
from enum import Enum
from typing import Any
from weakref import WeakSet

import av
from PIL import Image

from speedtune.adapters.av.tape import facts_of
from speedtune.fastpath.cached_calls import MISS
from speedtune.fastpath.values import ATOMS, are_identical
from speedtune.video.footage import Footage
from speedtune.video.stand_in import StandIn

_PLANAR = ("yuv420p", "yuvj420p")
_COLOURS = ("colorspace", "color_range", "color_trc", "color_primaries")


class Frame(StandIn):
    """A decoded frame, or what `reformat` makes of one."""

    def __init__(
        self, footage: Footage, name: Any, index: int, facts: dict[str, Any], make: Callable[[], Any], **links: Any
    ) -> None:
        """`make` returns the real frame. A reformatted frame has its `_root`, and the `_steps` that lead from that."""
        state = {"_root": None, "_steps": (), "_frame": None, "_view": None, "_is_exposed": False, **links}
        super().__init__(av.VideoFrame, _footage=footage, _name=name, _index=index, _facts=facts, _make=make, **state)
        vars(self)["_children"] = WeakSet()

    def _adopt(self, frame: Any) -> None:
        vars(self)["_frame"] = self._frame or frame

    def _decoded(self) -> Any:
        self._adopt(self._frame or self._make())
        return self._frame

    def _real(self) -> Any:
        """Return the real frame. The user may now change it, so the cache has no more to say of it."""
        if not self._is_exposed:
            for child in self._children:
                child._real()
            frame = self._decoded()
            if self._view:
                frame.to_ndarray(**self._view[1])[...] = self._view[0]
            vars(self)["_is_exposed"] = True
        return self._frame

    def _known(self) -> dict[str, Any]:
        return {} if self._is_exposed else self._facts

    @property
    def format(self) -> Any:
        facts = self._facts
        return av.VideoFormat(facts["format"], facts["width"], facts["height"])

    def _is_plain(self, *settings: Any) -> bool:
        are_plain = all(type(each) in ATOMS or isinstance(each, Enum) for each in settings)
        return are_plain and not (self._is_exposed or self._view)

    def reformat(self, *arguments: Any, **keywords: Any) -> Any:
        if not self._is_plain(*arguments, *keywords.values()):
            return self._real().reformat(*arguments, **keywords)
        name, made = (self._name, arguments, keywords), list[Any]()

        def make() -> Any:
            return made[0] if made else self._decoded().reformat(*arguments, **keywords)

        def describe() -> dict[str, Any] | None:
            made.append(frame := make())
            return None if frame is self._frame else {**facts_of(frame), "format": frame.format.name}

        if (facts := self._footage.noted(name, describe)) is None:
            return self
        links = {"_root": self._root or self, "_steps": (*self._steps, (arguments, keywords))}
        self._children.add(child := Frame(self._footage, name, self._index, facts, make, **links))
        return child

    def to_rgb(self, **keywords: Any) -> Any:
        return self.reformat(format="rgb24", **keywords)

    def to_image(self, **keywords: Any) -> Any:
        if not self._is_plain(*keywords.values()) or "channel_last" in keywords:
            return self._real().to_image(**keywords)
        return Image.fromarray(self._pixels(dict(format="rgb24", **keywords)))

    def to_ndarray(self, *arguments: Any, **keywords: Any) -> Any:
        if arguments or not self._is_plain(*keywords.values()):
            return self._real().to_ndarray(*arguments, **keywords)
        pixels, own = self._pixels(keywords), self._facts["format"]
        if own not in _PLANAR and keywords.get("format", own) == own:  # PyAV may give a view of the frame itself.
            vars(self)["_view"] = pixels, keywords
        return pixels

    def _pixels(self, keywords: dict[str, Any]) -> Any:
        """Return `to_ndarray`. The decoder's planes are stored instead, if they are smaller and give the same."""
        footage, name, root = self._footage, (self._name, keywords), self._root or self

        def theirs() -> Any:
            return self._decoded().to_ndarray(**keywords)

        if (stored := footage.load(name)) is not MISS:
            return footage.served(self._convert(stored[0], keywords) if type(stored) is tuple else stored, theirs)
        stored = pixels = theirs()
        facts = root._facts
        is_larger = facts["format"] in _PLANAR and getattr(pixels, "nbytes", 0) > 1.5 * facts["width"] * facts["height"]
        if is_larger and not (facts["width"] % 2 or facts["height"] % 2) and footage.scope():
            planes = root._decoded().to_ndarray()
            stored = (planes,) if are_identical(self._convert(planes, keywords), pixels) else pixels
        if type(pixels) is not tuple:
            footage.store(name, self._index, stored)
        return pixels

    def _convert(self, planes: Any, keywords: dict[str, Any]) -> Any:
        facts = (self._root or self)._facts
        frame = av.VideoFrame.from_ndarray(planes, facts["format"])
        for name in _COLOURS:
            if name in facts and getattr(frame, name) != facts[name]:
                setattr(frame, name, facts[name])
        for arguments, named in self._steps:
            frame = frame.reformat(*arguments, **named)
        return frame.to_ndarray(**keywords)
