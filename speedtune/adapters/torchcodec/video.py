"""Serve the frames of torchcodec's `VideoDecoder` from the call cache, also on the user's threads."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, proxy

import numpy as np
import torch

from speedtune.fastpath.cached_calls import MISS, version_of
from speedtune.fastpath.patches import Patch
from speedtune.fastpath.scope import nearest_scope
from speedtune.fastpath.stamps import Unknown
from speedtune.system.torch_internals import torch_is_plain
from speedtune.video.footage import Footage, Source
from speedtune.video.indexed import Frame, IndexedReader, Library

_MODULE, _FEATURE = "torchcodec.decoders._video_decoder", "video_decoder"
_DECODER = f"{_MODULE}:VideoDecoder"
_SLACK = 0.1
"""A frame's time may be off the grid of the frame rate by this share of a frame, since Matroska rounds times."""


class _Video:
    """One decoder's source and settings."""

    def __init__(self, decoder: Any, source: Source, settings: dict[str, Any]) -> None:
        steps = settings.get("transforms") or ()
        if any(type(step).__name__ not in ("Resize", "CenterCrop") for step in steps):
            raise Unknown
        if str(settings.get("device") or torch.get_default_device()) != "cpu" or settings.get("custom_frame_mappings"):
            raise Unknown
        sizes = [(type(step).__module__, type(step).__name__, vars(step).get("size")) for step in steps]
        footage = Footage(_FEATURE, source, (version_of("torchcodec"), {**settings, "transforms": sizes}))
        self._kind, self._source, self._settings = type(decoder), source, settings
        self.length = footage.length = len(decoder)
        self.rate, self.begin = decoder.metadata.average_fps or 0, decoder.metadata.begin_stream_seconds
        self._is_exact, self._is_planar = settings["seek_mode"] == "exact", settings["dimension_order"] == "NCHW"
        own = proxy(self)  # A cycle would keep the file open until the next collection.
        library = Library(lambda *call: own._read(*call), lambda: own._open_another(), lambda: own._keyframes())
        self.reader = IndexedReader(footage, library, settings["num_ffmpeg_threads"])

    def _open_another(self, **changes: Any) -> Any:
        _INIT.original(decoder := object.__new__(self._kind), self._source.again(), **{**self._settings, **changes})
        return decoder

    def _keyframes(self) -> list[int]:
        scanned = self._open_another(seek_mode="exact")
        return scanned._get_key_frame_indices().tolist() if len(scanned) == self.length else []

    def _read(self, decoder: Any, indices: list[int]) -> list[Frame]:
        return self.split(_MANY.original(decoder, indices), indices)

    def is_on_grid(self, index: int, seconds: float, duration: float) -> bool:
        return max(abs((seconds - self.begin) * self.rate - index), abs(duration * self.rate - 1)) < _SLACK

    def split(self, batch: Any, indices: list[int]) -> list[Frame]:
        """Return a result's frames, or none if they are not those at `indices`, or `join` would not give it back."""
        data = batch.data if batch.data.ndim == 4 else batch.data[None]
        pixels = data.permute(0, 2, 3, 1) if self._is_planar else data
        times = (np.atleast_1d(np.asarray(each)).tolist() for each in (batch.pts_seconds, batch.duration_seconds))
        frames = list(zip(pixels.numpy(), *times, strict=True))
        is_right = self._is_exact or all(self.is_on_grid(i, *f[1:]) for i, f in zip(indices, frames, strict=True))
        return frames if is_right and (batch.data.ndim == 3 or pixels.is_contiguous()) else []

    def join(self, frames: list[Frame], *, is_batch: bool) -> Any:
        from torchcodec import Frame, FrameBatch

        pixels, *times = zip(*frames, strict=True)
        if not is_batch:
            stored = torch.from_numpy(pixels[0])  # Its rows may be padded.
            data = torch.empty_strided(stored.shape, stored.stride(), dtype=stored.dtype).copy_(stored)
            return Frame(data.permute(2, 0, 1) if self._is_planar else data, *frames[0][1:])
        data = torch.stack(list(map(torch.from_numpy, pixels)))
        columns = [torch.tensor(each, dtype=torch.float64) for each in times]
        return FrameBatch(data.permute(0, 3, 1, 2) if self._is_planar else data, *columns)

    def serve(self, decoder: Any, indices: list[int], call: Callable[[], Any], kind: str) -> Any:
        """Return the result of `call`, which gives the frames at `indices`."""
        wanted, made = sorted(set(indices)), []

        def make() -> list[Frame]:
            made.append(call())
            found = dict(zip(indices, self.split(made[0], indices), strict=False))
            if not found:
                _videos.pop(decoder, None)
            return [found[index] for index in wanted if found]

        frames = dict(zip(wanted, self.reader.frames(decoder, kind, wanted, make), strict=False))
        return made[0] if made else self.join([frames[index] for index in indices], is_batch=kind != "one")

    def index_at(self, seconds: float) -> int:
        """Return the frame that an earlier call got for this time, or one that is known to be shown well around it."""
        if (index := self.reader.footage.recall(("time", seconds))) is not MISS:
            return index
        place, share = divmod(seconds * self.rate, 1)
        if self.begin or not 2 * _SLACK < share < 1 - 2 * _SLACK:
            raise Unknown
        if self.reader.footage.recall(("on the grid", int(place))) is MISS:
            raise Unknown
        return int(place)


_videos: WeakKeyDictionary[Any, _Video] = WeakKeyDictionary()


def _open(scope: Any, *arguments: Any, **keywords: Any) -> Any:
    decoder, given = arguments
    _videos.pop(decoder, None)
    source = None
    with suppress(Unknown):
        if (scope := nearest_scope()) and scope.cache and type(decoder).__module__ == _MODULE:
            source = Source(given.numpy().tobytes() if _is_bytes(given) else given)
    _INIT.original(decoder, given, **keywords)
    with suppress(Unknown):
        if source:
            _videos[decoder] = _Video(decoder, source, keywords)


def _is_bytes(value: Any) -> bool:
    return type(value) is torch.Tensor and value.dtype == torch.uint8 and value.ndim == 1 and value.is_cpu


def _numbers(given: Any, kind: type) -> list[Any]:
    """Return a list's, an array's or a tensor's items, if all are of one kind."""
    if type(given) not in (list, tuple, range, np.ndarray, torch.Tensor):
        raise Unknown
    items = given.tolist() if hasattr(given, "tolist") else list(given)
    if type(items) is list:
        items = [each.tolist() if isinstance(each, np.number | torch.Tensor) else each for each in items]
    if type(items) is not list or set(map(type, items)) != {kind}:
        raise Unknown
    return items


def _patch(name: str, indices_of: Callable[..., list[int]] | None, kind: str = "many") -> Patch:
    """Return the patch of a method. `indices_of` takes the video and the call's arguments, or the call is not known."""

    def fast(scope: Any, *arguments: Any, **keywords: Any) -> Any:
        if (video := _videos.get(decoder := arguments[0])) is None:
            return NotImplemented
        try:
            indices: list[int] = []
            with suppress(Unknown):
                if indices_of and torch_is_plain():
                    indices = indices_of(video, *arguments[1:], **keywords)
            if indices and min(indices) >= 0 and max(indices) < video.length:
                return video.serve(decoder, indices, lambda: patch.original(*arguments, **keywords), kind)
            video.reader.catch_up(decoder)
            video.reader.lose_track()
            result = patch.original(*arguments, **keywords)
            if indices_of is _at_times:
                _learn_times(video, result, *arguments[1:], **keywords)
            elif name == "get_frame_played_at":  # torchcodec's later calls go wrong in ways that depend on this one.
                del _videos[decoder]
            return result
        except BaseException:
            _videos.pop(decoder, None)
            raise

    return (patch := Patch(f"{_DECODER}.{name}", fast, None, has_effects=True, always=True))


def _at_indices(video: _Video, indices: Any) -> list[int]:
    return [index + video.length * (index < 0) for index in _numbers(indices, int)]


def _in_range(video: _Video, start: Any, stop: Any, step: Any) -> list[int]:
    start, stop, step = _numbers([start, stop, step], int)
    return list(range(video.length)[start:stop:step]) if step > 0 else []


def _at_times(video: _Video, seconds: Any) -> list[int]:
    return list(map(video.index_at, _numbers(seconds, float)))


def _learn_times(video: _Video, batch: Any, seconds: Any) -> None:
    """Store the frames that these times gave, under their places on the grid of the frame rate."""
    places = [round((shown - video.begin) * video.rate) for shown in batch.pts_seconds.tolist()]
    with suppress(Unknown):
        for asked, place, frame in zip(_numbers(seconds, float), places, video.split(batch, places), strict=False):
            if video.is_on_grid(place, *frame[1:]):
                video.reader.keep("timed", place, frame)
                video.reader.footage.noted(("time", asked), partial(int, place))
                video.reader.footage.noted(("on the grid", place), bool)


def _item(scope: Any, self: Any, key: Any) -> Any:
    """Indexing gives the data of the calls that also give the times."""
    if (video := _videos.get(self)) is None:
        return NotImplemented
    if type(key) is slice and key.indices(video.length)[2] > 0:
        return self.get_frames_in_range(*key.indices(video.length)).data
    return self.get_frame_at(int(key)).data if isinstance(key, int | np.integer) else NotImplemented


_INIT = Patch(f"{_DECODER}.__init__", _open, None, has_effects=True, always=True)
_MANY = _patch("get_frames_at", _at_indices)
PATCHES = [
    _INIT,
    _MANY,
    _patch("get_frame_at", lambda video, index: _at_indices(video, [index]), "one"),
    _patch("get_frames_in_range", _in_range),
    _patch("get_frames_played_at", _at_times, "timed"),
    _patch("get_frame_played_at", None),
    _patch("get_frames_played_in_range", None),
    Patch(f"{_DECODER}.__getitem__", _item, None, has_effects=True, always=True),
]
