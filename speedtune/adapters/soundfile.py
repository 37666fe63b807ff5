"""Cache soundfile's reads of whole files. Reading part of a file is faster than hashing it, so that is not cached."""

import os
from typing import Any

import soundfile

from speedtune.fastpath.cached_reads import cached_read, file_content, is_plain
from speedtune.fastpath.patches import Patch
from speedtune.fastpath.scope import Scope


def _read(
    scope: Scope,
    file: Any,
    frames: Any,
    start: Any,
    stop: Any,
    dtype: Any,
    always_2d: Any,
    fill_value: Any,
    out: Any,
    samplerate: Any,
    channels: Any,
    format: Any,
    subtype: Any,
    endian: Any,
    closefd: Any,
) -> Any:
    given = (
        frames,
        start,
        stop,
        dtype,
        always_2d,
        fill_value,
        out,
        samplerate,
        channels,
        format,
        subtype,
        endian,
        closefd,
    )
    if not is_plain(given) or (frames, start, stop) != (-1, 0, None) or not isinstance(file, str | os.PathLike):
        return NotImplemented
    settings = soundfile.__version__, soundfile.__libsndfile_version__, os.path.splitext(file)[1], given
    return cached_read(scope, "soundfile", settings, lambda: file_content(file), lambda: _READ.original(file, *given))


_READ = Patch("soundfile:read", _read, None, [f"soundfile:SoundFile.{name}" for name in ("__init__", "read")])
PATCHES = [_READ]
