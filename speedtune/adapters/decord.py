"""Serve the frames of decord's `VideoReader` from the call cache."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import decord
import numpy as np
from decord import bridge

from speedtune.fastpath.cached_calls import version_of
from speedtune.fastpath.patches import Patch
from speedtune.fastpath.scope import Scope
from speedtune.fastpath.stamps import Unknown
from speedtune.video.footage import Footage, Source
from speedtune.video.indexed import REWIND, Frame, IndexedReader, Library

_READER, _FEATURE = "decord.video_reader:VideoReader", "decord"
_readers: WeakKeyDictionary[Any, IndexedReader] = WeakKeyDictionary()


def _frames_of(batch: Any) -> list[Frame]:
    pixels = batch.asnumpy() if type(batch) is decord.nd.NDArray else np.asarray(batch)
    return [(frame,) for frame in pixels.reshape(-1, *pixels.shape[-3:])]


def _read(reader: Any, indices: list[int]) -> list[Frame]:
    if indices == [REWIND]:
        _SEEK.original(reader, 0)
        return []
    return _frames_of(_BATCH.original(reader, indices))


def _open(scope: Scope, *arguments: Any, **keywords: Any) -> Any:
    (reader, given, device, *settings), source = arguments, None
    with suppress(Unknown):
        if scope.cache and type(reader) is decord.VideoReader and device == decord.cpu(0):
            source = Source(given)
    _INIT.original(*arguments, **keywords)

    def open_another() -> Any:
        assert source
        _INIT.original(another := object.__new__(decord.VideoReader), source.again(), device, *settings)
        return another

    with suppress(Unknown):
        if source and not source.is_avi:  # There, decord's frames can depend on its past in ways that we cannot follow.
            footage = Footage(_FEATURE, source, (version_of("decord"), settings))
            footage.length, keyframes = len(reader), list(reader.get_key_indices())
            _readers[reader] = IndexedReader(footage, Library(_read, open_another, lambda: keyframes), None)
            scope.settlers[_FEATURE] = _release


def _release(scope: Scope) -> None:
    """A reader that outlives its batch may be asked for its next frame at any time, so it goes on alone."""
    for reader in list(_readers):
        _leave(scope, reader)


def _leave(scope: Scope, *arguments: Any, **keywords: Any) -> Any:
    if indexed := _readers.pop(arguments[0], None):
        indexed.catch_up(arguments[0])
    return NotImplemented


def _serve(reader: Any, indices: list[int], call: Callable[[], Any], *, is_batch: bool) -> Any:
    indexed, wanted, made = _readers.pop(reader), list(dict.fromkeys(indices)), []

    def make() -> list[Frame]:
        made.append(call())
        return list(dict(zip(indices, _frames_of(made[0]), strict=True)).values())

    frames = dict(zip(wanted, indexed.frames(reader, str(is_batch), wanted, make), strict=True))
    _readers[reader] = indexed
    if made:
        return made[0]
    pixels = np.stack([frames[index][0] for index in indices]) if is_batch else frames[indices[0]][0]
    return bridge.bridge_out(decord.nd.array(pixels))


def _batch(scope: Scope, self: Any, indices: Any) -> Any:
    if self not in _readers or not (valid := self._validate_indices(indices)).size or valid.ndim != 1:
        return _leave(scope, self)
    return _serve(self, valid.tolist(), lambda: _BATCH.original(self, indices), is_batch=True)


def _seek(scope: Scope, self: Any, pos: Any) -> Any:
    if self not in _readers or type(pos) is not int or pos:
        return _leave(scope, self)
    _readers[self].rewind()
    return None


def _item(scope: Scope, self: Any, idx: Any) -> Any:
    if self not in _readers or not isinstance(idx, int | np.integer) or not 0 <= idx < len(self):
        return NotImplemented
    return _serve(self, [int(idx)], lambda: _ITEM.original(self, idx), is_batch=False)


_INIT = Patch(f"{_READER}.__init__", _open, None, has_effects=True)
_BATCH = Patch(f"{_READER}.get_batch", _batch, None, has_effects=True)
_ITEM = Patch(f"{_READER}.__getitem__", _item, None, has_effects=True)
_SEEK = Patch(f"{_READER}.seek", _seek, None)
_MOVES = [Patch(f"{_READER}.{name}", _leave, None) for name in ("next", "seek_accurate", "skip_frames")]
PATCHES = [_INIT, _BATCH, _ITEM, _SEEK, *_MOVES]
