"""Cache soundfile's reads of whole files. Reading part of a file is faster than hashing it, so that is not cached."""

from typing import Any

from speedtune.fastpath.cached_calls import pure


def _is_whole(file: Any, frames: Any, start: Any, stop: Any, *others: Any, **keywords: Any) -> bool:
    return type(frames) is type(start) is int and (frames, start) == (-1, 0) and stop is None


_SKIPPED = [f"soundfile:SoundFile.{name}" for name in ("__init__", "read")]
PATCHES = [pure("soundfile:read", "soundfile", _SKIPPED, reads=True, when=_is_whole)]
