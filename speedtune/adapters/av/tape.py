"""The frames that PyAV decodes from one video, and a container of our own that decodes those which are not stored.

A frame is known by its origin, which is the first frame after the last seek, and by its count from there.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

from speedtune.fastpath.cached_calls import MISS, version_of
from speedtune.fastpath.stamps import Unknown
from speedtune.system.signals import is_from_a_handler
from speedtune.video.footage import Footage, Source

FEATURE = "pyav"
_CONTAINER = "bit_rate duration metadata size start_time"
_STREAM = "average_rate base_rate duration frames guessed_rate id index language metadata start_time time_base type"
_CODEC = "codec_tag height name pix_fmt width"
_FRAME = """color_primaries color_range color_trc colorspace dts duration height interlaced_frame is_corrupt key_frame
pict_type pts rotation time time_base width"""
_BUCKET_SECONDS, _MICROSECONDS = 8, 10**6


def facts_of(value: Any, names: str = _FRAME) -> dict[str, Any]:
    return {name: getattr(value, name) for name in names.split() if hasattr(value, name)}


@dataclass(eq=False)
class Take:
    """One seek, and the frames that follow it."""

    seek: tuple[int, int | None] | None = None
    """This has the offset, and the stream whose time base it is in."""
    stream: int | None = None
    count: int = 0
    """The user has had this many frames. Reaching the end counts as one more."""
    origin: Any = "start"
    alive: WeakValueDictionary[int, Any] = field(default_factory=WeakValueDictionary)
    """These are the stand-ins that the user still holds. Each gets its real frame when the tape passes it."""


class Tape:
    """What one of the user's containers knows of its video."""

    def __init__(self, source: Source, opener: Any, options: dict[str, Any]) -> None:
        self._source, self._opener, self._options = source, opener, options
        self.settings: list[tuple[int, str, Any]] = []
        """The user has set these attributes of these streams' codecs."""
        self._container: Any = None
        self._take: Take | None = None
        self._frames: Iterator[Any] | None = None
        self._count, self.has_decoded = 0, False
        self.footage = Footage(FEATURE, source, (version_of("av"), options))
        self.facts, self.streams = self.footage.noted("streams", self._describe)

    def _close(self) -> None:
        """A container is in a cycle with its streams, so it would stay open until the next collection."""
        container, self._container, self._take, self._frames = self._container, None, None, None
        if container is not None:
            container.close()

    __del__ = _close

    @contextmanager
    def _trying(self) -> Iterator[None]:
        """Leave any error to the user's own container, which raises it at the same call."""
        try:
            yield
        except Exception as error:
            self._close()
            if is_from_a_handler(error):
                raise
            raise Unknown from error

    def _describe(self) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        with self._trying():
            self._container = container = self.open()
            streams = [facts_of(stream, _STREAM) for stream in container.streams]
            for facts, stream in zip(streams, container.streams, strict=True):
                facts["kind"] = type(stream)
                if stream.type == "video":
                    facts["codec"] = facts_of(stream.codec_context, _CODEC)
                    facts["is_intra"] = stream.codec_context.codec.intra_only
            return facts_of(container, _CONTAINER), streams

    def open(self) -> Any:
        container = self._opener(self._source.again(), **self._options)
        for stream, name, value in self.settings:
            setattr(container.streams[stream].codec_context, name, value)
        return container

    def configure(self, stream: int, name: str, value: Any) -> None:
        """Set an attribute of a stream's codec, or raise `Unknown` if PyAV refuses that."""
        setting = stream, name, value
        if self._container or self.footage.recall(setting) is MISS:
            with self._trying():
                self._container = self._container or self.open()
                setattr(self._container.streams[stream].codec_context, name, value)
            self.footage.noted(setting, bool)
        self.settings.append(setting)
        self.footage = Footage(FEATURE, self._source, (version_of("av"), self._options, self.settings))

    def seek(self, offset: int, stream: int | None) -> Take:
        """Return the take that a seek starts. Between two offsets that have landed on one frame, every offset does."""
        take = Take((offset, stream), origin=None)
        for origin, (least, most) in self._landings(take)[1].items():
            if least <= offset <= most:
                take.origin = origin
        if take.origin is None:
            with self._trying():
                self._rewind(take)
        self.footage.begin_visit()
        return take

    def _landings(self, take: Take) -> tuple[Any, dict[Any, tuple[int, int]]]:
        assert take.seek
        offset, stream = take.seek
        seconds = offset / _MICROSECONDS if stream is None else offset * float(self.streams[stream]["time_base"])
        known = self.footage.recall(name := ("landings", stream, seconds // _BUCKET_SECONDS))
        return name, {} if known is MISS else known

    def _rewind(self, take: Take) -> None:
        if self._container is None or (self._take and not (take.seek and self._source.has_index)):
            self._close()
            self._container = self.open()
        self._take, self._frames, self._count = take, None, 0
        seek_in(self._container, take)

    def real_frame(self, take: Take, count: int) -> Any:
        """Decode up to a take's frame with this count, and return it, or None at the end."""
        if take is not self._take or count < self._count:
            self._rewind(take)
        self._frames = self._frames or self._container.decode(self._container.streams[take.stream])
        while self._count <= count:
            frame = next(self._frames, None)
            if (stand_in := take.alive.get(self._count)) is not None:
                stand_in._adopt(frame)
            self._count += 1
        return frame

    def step(self, take: Take) -> tuple[Any, dict[str, Any] | None, Any]:
        """Return the name of a take's next frame, its facts (None at the end), and the frame if it was decoded."""
        assert take.stream is not None
        stream, frame, self.has_decoded = self.streams[take.stream], None, True
        is_known = take.origin == "start" or (take.origin and take.origin[0] == take.stream)
        name = take.stream, take.origin, 0 if stream["is_intra"] and take.count else take.count
        if not is_known or (facts := self.footage.recall(name)) is MISS:
            with self._trying():
                frame = self.real_frame(take, take.count)
            facts = frame and {**facts_of(frame), "format": frame.format.name}
            size = stream["codec"]["width"], stream["codec"]["height"]
            if frame and (frame.is_corrupt or frame.pts is None or (frame.width, frame.height) != size):
                raise Unknown
            if not is_known:
                name = take.stream, self._land(take, frame), 0
            self.footage.note(name, facts)
        take.count += 1
        if facts and stream["is_intra"]:  # Every frame stands alone, so takes from any start share those that follow.
            name = take.origin = take.stream, "at", facts["pts"]
        self.footage.length = stream["frames"]
        return name, facts, frame

    def _land(self, take: Take, frame: Any) -> Any:
        assert take.seek
        offset, (name, landings) = take.seek[0], self._landings(take)
        take.origin = (take.stream, frame.pts) if frame and frame.key_frame else (take.stream, *take.seek)
        least, most = landings.get(take.origin, (offset, offset))
        self.footage.note(name, {**landings, take.origin: (min(least, offset), max(most, offset))})
        return take.origin


def seek_in(container: Any, take: Take) -> None:
    if take.seek:
        offset, stream = take.seek
        container.seek(offset, stream=None if stream is None else container.streams[stream])
