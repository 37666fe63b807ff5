"""Which files some code reads, and whether they have changed since."""

import io
import os
import stat
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from xxhash import xxh3_128_hexdigest

from speedtune.reuse.patches import Hook, Hooks

_stat = os.stat
_TICK_NS = 20_000_000
"""Two writes within this much may get one timestamp, or within two seconds where timestamps are whole seconds."""
_OPENERS = (
    *("builtins:open", "io:open", "os:open", "os:stat", "os:listdir", "os:scandir", "sqlite3:connect"),
    *("cv2:imread", "cv2:imreadmulti", "cv2:VideoCapture", "soundfile:read", "pyarrow:memory_map", "torchaudio:load"),
    *("torchvision.io:read_file", "torchvision.io.image:read_file", "torchvision.io:decode_image"),
    *("SimpleITK:ReadImage", "av:open", "rasterio:open", "lmdb:open"),
)
_OPENING_CLASSES = ("soundfile:SoundFile.__init__", "h5py:File.__init__", "decord:VideoReader.__init__")


def stamp(file: str | int) -> str | None:
    """It changes with the file. None for one that was changed just now, and may change again unseen."""
    try:
        found = _stat(file)
    except (OSError, ValueError):
        return "missing"
    tick = _TICK_NS if found.st_ctime_ns % 10**9 else 2 * 10**9
    if abs(time.time_ns() - found.st_ctime_ns) < tick or not (
        stat.S_ISREG(found.st_mode) or stat.S_ISDIR(found.st_mode)
    ):
        return None
    return f"{found.st_dev} {found.st_ino} {found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}"


def identity(file: Any) -> str | None:
    """Of a path, an open file or bytes in memory: equal only for equal content. None for anything else."""
    if isinstance(file, str | os.PathLike):
        found = stamp(os.fspath(file))
    elif type(file) is io.BufferedReader and type(file.raw) is io.FileIO:
        found = stamp(file.fileno())
    elif type(file) is io.BytesIO:
        found = xxh3_128_hexdigest(file.getvalue())
    else:
        return None
    return None if found == "missing" else found


class FileLog:
    """Notes the paths that are opened or looked at, each with its stamp from before that."""

    def __init__(self) -> None:
        self.stamps: dict[str, str | None] | None = None
        """None while it notes nothing."""
        self.everything: set[str] | None = None
        """If set, it collects the paths of all samples."""

    def hooks(self) -> Hooks:
        return dict.fromkeys(_OPENERS, self._noting(0)) | dict.fromkeys(_OPENING_CLASSES, self._noting(1))

    def _noting(self, place: int) -> Hook:
        def hook(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
            if (stamps := self.stamps) is not None:
                self.stamps = None  # making a path absolute calls these functions too
                for given in arguments[place : place + 1] or keywords.values():
                    if isinstance(given, str | os.PathLike) and (path := os.path.abspath(given)) not in stamps:
                        stamps[os.fsdecode(path)] = stamp(path)
                self.stamps = stamps
                if self.everything is not None:
                    self.everything.update(stamps)
            return original(*arguments, **keywords)

        return hook


def bytes_read() -> int:
    """By this thread so far, from any file and by any means but a mapping."""
    with suppress(OSError), io.FileIO("/proc/thread-self/io") as counts:
        return int(counts.read(64).split()[1])
    return 0
