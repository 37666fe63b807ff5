"""PyAV's container and streams, as stand-ins. After any call that is not known, a real container takes over."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any
from weakref import WeakValueDictionary

import av

from speedtune.adapters.av.frames import Frame
from speedtune.adapters.av.tape import FEATURE, Take, Tape, seek_in
from speedtune.fastpath.cached_calls import Site
from speedtune.fastpath.stamps import Unknown
from speedtune.video.stand_in import StandIn, real, unwrapping

SITE = Site(FEATURE)
_KINDS = {"video": "video", "audio": "audio", "subtitles": "subtitle", "data": "data"}
_SEEK_DEFAULTS = {"backward": True, "any_frame": False}


class Container(StandIn):
    def __init__(self, tape: Tape, name: str) -> None:
        state = {
            "_tape": tape,
            "_take": Take(),
            "_own": None,
            "_rest": None,
            "_is_decoding": False,
            "_is_closed": False,
        }
        super().__init__(av.container.InputContainer, _name=name, _streams=WeakValueDictionary(), **state)

    def _real(self) -> Any:
        if self._own is None:
            SITE.fail()
            container, take = self._tape.open(), self._take
            streams = [(stream, stream.codec_context) for stream in container.streams]  # Closing empties that list.
            vars(self).update(_own=container, _own_streams=streams)
            seek_in(container, take)
            if take.stream is not None and (self._is_decoding or not self._is_closed):
                vars(self)["_rest"] = frames = container.decode(container.streams[take.stream])
                for _ in islice(frames, take.count):
                    pass
            if self._is_closed:
                container.close()
        return self._own

    @property
    def _is_standing_in(self) -> bool:
        return self._own is None and not self._is_closed

    def _known(self) -> dict[str, Any]:
        if not self._is_standing_in:
            return {"name": self._name}
        return {**self._tape.facts, "name": self._name, "streams": Streams(self)}

    def _stream(self, index: int) -> "Stream":
        if (stream := self._streams.get(index)) is None:
            stream = self._streams[index] = Stream(self, index)
        return stream

    def __enter__(self) -> Any:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        if self._own is not None:
            self._own.close()
        elif not self._is_closed:
            SITE.succeed(0)
        vars(self)["_is_closed"] = True

    def _owns(self, stream: Any) -> bool:
        return type(stream) is Stream and stream._container is self

    def seek(self, *arguments: Any, **keywords: Any) -> None:
        options: dict[str, Any] = _SEEK_DEFAULTS | keywords
        stream, is_fresh = options.pop("stream", None), self._take.seek is None and self._take.stream is None
        is_plain = [*map(type, arguments)] == [int] and options == _SEEK_DEFAULTS and not self._is_decoding
        if is_plain and self._is_standing_in and (stream is None or self._owns(stream)):
            with suppress(Unknown):
                if is_fresh or self._tape.footage.source.has_index:
                    vars(self)["_take"] = self._tape.seek(arguments[0], stream and stream._index)
                    return
        unwrapping(self._real().seek)(*arguments, **keywords)

    def _chosen(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> int:
        """Return the one video stream that the arguments of `decode` select, or raise `Unknown`."""
        streams = self._tape.streams
        videos = [facts["index"] for facts in streams if "codec" in facts]
        if not arguments and not keywords:
            chosen = list(range(len(streams)))
        elif not arguments and list(keywords) == ["video"] and type(keywords["video"]) is int:
            chosen = videos[keywords["video"] :][:1] if keywords["video"] >= 0 else []
        elif len(arguments) == 1 and not keywords and (self._owns(arguments[0]) or type(arguments[0]) is int):
            chosen = [arguments[0] if type(arguments[0]) is int else arguments[0]._index]
        else:
            raise Unknown
        if len(chosen) != 1 or chosen[0] not in videos:
            raise Unknown
        return chosen[0]

    def decode(self, *arguments: Any, **keywords: Any) -> Iterator[Any]:
        take, tape = self._take, self._tape
        with suppress(Unknown):
            if self._is_standing_in and take.stream is None:
                take.stream = self._chosen(arguments, keywords)
                vars(self)["_is_decoding"] = True
                try:
                    yield from self._frames(take, float(tape.streams[take.stream]["average_rate"] or 0))
                finally:
                    vars(self)["_is_decoding"] = False
                return
        yield from unwrapping(self._real().decode)(*arguments, **keywords)

    def _frames(self, take: Take, rate: float) -> Iterator[Any]:
        tape = self._tape
        while self._is_standing_in:
            try:
                count, (name, facts, decoded) = take.count, tape.step(take)
            except Unknown:
                break
            if facts is None:
                return
            index, make = max(0, round(facts["time"] * rate)), partial(tape.real_frame, take, count)
            take.alive[count] = frame = Frame(tape.footage, name, index, facts, make, _frame=decoded)
            yield frame
        self._real()
        yield from self._rest


class Streams(StandIn):
    def __init__(self, container: Container) -> None:
        super().__init__(av.container.streams.StreamContainer, _container=container)

    def _real(self) -> Any:
        return self._container._real().streams

    def _known(self) -> dict[str, Any]:
        streams = [(facts["type"], self._container._stream(facts["index"])) for facts in self._container._tape.streams]
        return {name: tuple(stream for own, stream in streams if own == kind) for name, kind in _KINDS.items()}

    def __len__(self) -> int:
        return len(self._container._tape.streams)

    def __iter__(self) -> Iterator[Any]:
        return map(self._container._stream, range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        return self._container._stream(key) if type(key) is int and 0 <= key < len(self) else self._real()[key]


class _OfStream(StandIn):
    """A stream or its codec. Either takes the settings of the decoder's threads."""

    def __setattr__(self, name: str, value: Any) -> None:
        container, is_plain = self._container, type(value) in (int, str)
        is_fresh = container._is_standing_in and container._take.stream is None and not container._tape.has_decoded
        with suppress(Unknown):
            if name in ("thread_type", "thread_count") and is_plain and is_fresh:
                container._tape.configure(self._index, name, value)
                container._take.origin = None if container._take.seek else "start"
                return
        super().__setattr__(name, value)


class Codec(_OfStream):
    def _real(self) -> Any:
        self._container._real()
        return self._container._own_streams[self._index][1]

    def _known(self) -> dict[str, Any]:
        return self._container._tape.streams[self._index]["codec"] if self._container._is_standing_in else {}


class Stream(_OfStream):
    def __init__(self, container: Container, index: int) -> None:
        super().__init__(container._tape.streams[index]["kind"], _container=container, _index=index)

    def _real(self) -> Any:
        self._container._real()
        return self._container._own_streams[self._index][0]

    def _known(self) -> dict[str, Any]:
        container, facts = self._container, self._container._tape.streams[self._index]
        if not container._is_standing_in:
            return {"container": container}
        known = {**facts.get("codec", {}), **facts, "container": container}
        if "codec" in facts:
            kind = av.video.codeccontext.VideoCodecContext
            known["codec_context"] = Codec(kind, _container=container, _index=self._index)
        return {name: value for name, value in known.items() if name not in ("kind", "codec", "is_intra")}

    def __eq__(self, other: object) -> bool:
        return other is self or (self._container._own is not None and real(other) is self._real())

    __hash__ = object.__hash__
