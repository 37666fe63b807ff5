"""Cache the results of torchcodec's audio decoder."""

import os
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from speedtune.fastpath.cached_calls import Site, cached_call, source_of, version_of
from speedtune.fastpath.patches import Patch
from speedtune.fastpath.scope import Scope
from speedtune.fastpath.stamps import Unknown

_AUDIO = "torchcodec.decoders._audio_decoder"
_SITE = Site("decode_audio")


@dataclass
class _Opened:
    """An audio decoder's source and calls. A result may depend on the decoder's position, so the key holds them all."""

    scope: Scope
    source: Any
    identity: Any
    settings: tuple[Any, ...]
    calls: list[tuple[Any, Any]] = field(default_factory=list)
    made: int = 0
    """The decoder has made this many of the calls. The cache answered the others."""


_opened: WeakKeyDictionary[Any, _Opened] = WeakKeyDictionary()


def _identity(source: Any) -> Any:
    status = os.stat(source) if type(source) is not bytes and os.path.isfile(source) else None
    return status and (status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns)


def _open(scope: Scope, self: Any, source: Any, *, stream_index: Any, sample_rate: Any, num_channels: Any) -> Any:
    _opened.pop(self, None)
    if type(source).__module__.partition(".")[0] == "pathlib" or type(source) in (str, bytes):
        _opened[self] = _Opened(scope, source, _identity(source), (stream_index, sample_rate, num_channels))
        scope.settlers["audio"] = _release
    return NotImplemented


def _catch_up(decoder: Any, opened: _Opened) -> Any:
    """Make the calls that the decoder has not made, and return the last one's result."""
    samples = None
    while opened.made < len(opened.calls):
        opened.made += 1
        samples = _RANGE.original(decoder, *opened.calls[opened.made - 1])
    return samples


def _release(scope: Scope) -> None:
    """Bring the decoders that outlive their batch to the position that they would have."""
    for decoder, opened in list(_opened.items()):
        if opened.scope is scope:
            _catch_up(decoder, _opened.pop(decoder))


def _range(scope: Scope, self: Any, start_seconds: Any, stop_seconds: Any) -> Any:
    if (opened := _opened.get(self)) is None:
        return NotImplemented

    def inputs() -> Any:
        if _identity(opened.source) != opened.identity:
            raise Unknown
        header = self._desired_sample_rate, self.metadata.begin_stream_seconds_from_header
        return version_of("torchcodec"), source_of(opened.source), opened.settings, header, opened.calls

    from torchcodec import AudioSamples

    opened.calls.append((start_seconds, stop_seconds))
    fields = cached_call(scope, _SITE, inputs, lambda: vars(_catch_up(self, opened)))
    return _catch_up(self, opened) if fields is NotImplemented else AudioSamples(**fields)


_RANGE = Patch(f"{_AUDIO}:AudioDecoder.get_samples_played_in_range", _range, None, has_effects=True)
PATCHES = [Patch(f"{_AUDIO}:AudioDecoder.__init__", _open, None), _RANGE]
