"""Serve `cv2.VideoCapture` from the call cache. The capture is opened and moved only when the cache cannot answer.

OpenCV seeks to the keyframe before a frame that is 16 earlier than the one asked for, and counts on from there. So a
frame is known by that keyframe, its origin, and by its count. That holds whatever the file's timestamps are.
"""

import os
from contextlib import suppress
from typing import Any

import cv2

from speedtune.fastpath.cached_calls import MISS, version_of
from speedtune.fastpath.patches import ClassPatch
from speedtune.fastpath.scope import nearest_scope
from speedtune.fastpath.stamps import Unknown
from speedtune.video.footage import Footage, Source
from speedtune.video.stand_in import StandIn

_Stock: Any = cv2.VideoCapture
_FEATURE, _MARGIN, _PROBED = "video_capture", 16, 128
_FRAMES, _MSEC, _COUNT = cv2.CAP_PROP_POS_FRAMES, cv2.CAP_PROP_POS_MSEC, cv2.CAP_PROP_FRAME_COUNT
_FIXED = (_COUNT, cv2.CAP_PROP_FPS, cv2.CAP_PROP_FOURCC, cv2.CAP_PROP_FRAME_WIDTH, cv2.CAP_PROP_FRAME_HEIGHT)
_MJPEG = int.from_bytes(b"MJPG", "little")


class _Reel:
    """The position that a capture would have. Each method answers the capture's own, or raises `Unknown`."""

    def __init__(self, capture: Any, source: Source, *api: int) -> None:
        options = sorted(pair for pair in os.environ.items() if pair[0].startswith("OPENCV_"))
        self._footage, self._api = Footage(_FEATURE, source, (version_of("cv2"), api, options)), api
        self._capture = capture
        self._sought: int | None = None
        self._origin: Any = "start"
        self._next, self._msec, self._has_ended = 0, None, False
        """`_msec` is the time of the frame that was grabbed last, if one has been since the last seek."""
        self._actual: int | None = None
        """The capture itself would grab this frame next, or it has not yet followed the last seek."""
        self._is_open = False
        self._fixed = self._footage.noted("fixed", self._open)
        self._footage.length = int(self._fixed.get(_COUNT, 0))

    def _open(self) -> dict[int, float]:
        self._is_open = True
        if not self._capture.open(self._footage.source.again(), *self._api):
            raise Unknown
        is_known = self._capture.getBackendName() == "FFMPEG"
        return {name: self._capture.get(name) for name in _FIXED if is_known}

    def catch_up(self) -> bool:
        """Bring the capture to its position, and return whether its last grab succeeded."""
        if not self._is_open:
            with suppress(Unknown):
                self._open()
        if self._actual is None:
            if self._sought is not None:
                self._capture.set(_FRAMES, self._sought)
            self._actual = self._sought or 0
        has_grabbed = True
        while self._actual < self._next:
            has_grabbed, self._actual = self._capture.grab(), self._actual + 1
        return has_grabbed

    def isOpened(self) -> bool:
        return True

    def get(self, name: Any) -> float:
        if type(name) is int and name in self._fixed:
            return self._fixed[name]
        if type(name) is not int or name not in (_FRAMES, _MSEC) or self._has_ended:
            raise Unknown
        if self._msec is not None:
            return float(self._next) if name == _FRAMES else self._msec
        self.catch_up()
        return self._capture.get(name)

    def set(self, name: Any, value: Any) -> bool:
        is_number = type(value) in (int, float) or (type(value).__module__ == "numpy" and not value.shape)
        is_fresh = self._sought is None and not self._next
        if type(name) is not int or name != _FRAMES or not is_number or not 0 <= value < self._footage.length:
            raise Unknown
        if not self._fixed or not (is_fresh or self._footage.source.has_index):
            raise Unknown
        self._origin = self._origin_of(int(value))
        self._sought = self._next = int(value)
        self._actual, self._msec, self._has_ended = None, None, False
        self._footage.begin_visit()
        return True

    def _origin_of(self, target: int) -> Any:
        if target < 2:  # OpenCV then counts from the first frame without looking at its time.
            return target
        span, place = divmod(max(0, target - _MARGIN), _PROBED)
        return self._footage.noted(("origins", span), lambda: self._probe(span))[place]

    def _probe(self, span: int) -> list[Any]:
        """Return where a seek to each frame of a span lands. A raw capture tells that without decoding."""
        raw = _Stock(self._footage.source.again(), cv2.CAP_FFMPEG, [cv2.CAP_PROP_FORMAT, -1])
        targets = range(span * _PROBED, min((span + 1) * _PROBED, self._footage.length))

        def landing(target: int) -> Any:
            if not self._footage.source.has_index:
                return target
            if not raw.set(_FRAMES, target):
                raise Unknown
            return raw.get(_FRAMES), raw.grab(), raw.get(_MSEC)

        landings = list(map(landing, targets))
        is_regular = self._fixed[cv2.CAP_PROP_FOURCC] == _MJPEG and self._footage.source.has_index
        if is_regular and [each[0] for each in landings] == list(targets):
            return [("any", span)] * len(targets)  # Every frame stands alone, and is where its number says.
        return [("landed", each) for each in landings]

    def grab(self) -> bool:
        if self._has_ended or not self._fixed:
            raise Unknown
        self._next += 1
        if (msec := self._footage.recall(name := (self._origin, self._next))) is MISS:
            has_grabbed = self.catch_up()
            if self._capture.get(_FRAMES) != self._next - (not has_grabbed):
                self._fixed, self._msec = {}, None  # The seek has gone astray, so the capture goes on alone.
                return has_grabbed
            self._footage.note(name, msec := self._capture.get(_MSEC) if has_grabbed else None)
        self._msec, self._has_ended = msec, msec is None
        return not self._has_ended

    def retrieve(self) -> tuple[bool, Any]:
        def theirs() -> tuple[bool, Any]:
            self.catch_up()
            return self._capture.retrieve()

        if self._msec is None or not self._fixed:
            return theirs()
        if (result := self._footage.load(name := (self._origin, self._next))) is not MISS:
            return self._footage.served(result, theirs)
        if (result := theirs())[0]:
            self._footage.store(name, self._next - 1, result)
        return result

    def read(self) -> tuple[bool, Any]:
        return self.retrieve() if self.grab() else (False, None)


def _answering(name: str, count: int) -> Any:
    """Return a method that the reel answers if it is given `count` arguments."""

    def method(self: "_Capture", *arguments: Any, **keywords: Any) -> Any:
        with suppress(Unknown):
            if self._reel and len(arguments) == count and not keywords:
                return getattr(self._reel, name)(*arguments)
        return getattr(self._real(), name)(*arguments, **keywords)

    return method


class _Capture(StandIn):
    """A capture whose reel answers for it, until it gets a call that the reel does not know."""

    isOpened, grab, retrieve, read = (_answering(name, 0) for name in ("isOpened", "grab", "retrieve", "read"))
    get, set = _answering("get", 1), _answering("set", 2)

    def _real(self) -> Any:
        if reel := self._reel:
            vars(self)["_reel"] = None
            reel.catch_up()
        return self._capture

    def release(self) -> None:
        vars(self)["_reel"] = None
        self._capture.release()


class _Either(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, _Stock) if cls is VideoCapture else super().__instancecheck__(value)


class VideoCapture(_Stock, metaclass=_Either):
    """The name that a user calls. It has no instances of its own, since OpenCV frees those of a subclass wrongly."""

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        if cls is not VideoCapture:
            return super().__new__(cls)
        with suppress(Unknown):
            scope = nearest_scope()
            if scope and scope.cache and _FEATURE not in scope.off and not keywords and _is_a_file(*arguments):
                reel = _Reel(capture := _Stock(), Source(arguments[0]), *arguments[1:])
                return _Capture(_Stock, _reel=reel, _capture=capture)
        return _Stock(*arguments, **keywords)


def _is_a_file(path: Any = None, api: Any = cv2.CAP_ANY, *others: Any) -> bool:
    is_path = type(path) is str or (isinstance(path, os.PathLike) and cv2.getVersionMajor() > 4)
    return is_path and type(api) is int and api in (cv2.CAP_ANY, cv2.CAP_FFMPEG) and not others


PATCHES = [ClassPatch("cv2:VideoCapture", VideoCapture)]
