"""Which files some code reads, and whether they have changed since."""

import io
import json
import os
import stat
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from xxhash import xxh3_128_hexdigest

from speedtune.system.patches import Hook, Hooks

_stat = os.stat
_TICK_NS = 20_000_000
"""Two writes within this much may get one timestamp, or within two seconds where timestamps are whole seconds."""
_OPENERS = (
    *("builtins:open", "io:open", "os:open", "os:stat", "os:listdir", "os:scandir", "sqlite3:connect"),
    *("cv2:imread", "cv2:imreadmulti", "cv2:VideoCapture", "soundfile:read", "pyarrow:memory_map", "torchaudio:load"),
    *("torchvision.io:read_file", "torchvision.io.image:read_file", "torchvision.io:decode_image"),
    *("SimpleITK:ReadImage", "av:open", "rasterio:open", "lmdb:open", "os:access", "os:lstat", "torch:from_file"),
    *("safetensors:safe_open", "safetensors.torch:load_file", "safetensors.numpy:load_file"),
    *("pyarrow.parquet:read_table", "pyarrow.feather:read_table"),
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
        """Of the sample that is being made. None while it notes nothing."""
        self.on_path: Callable[[str], None] | None = None
        """Is told of those of all samples."""
        self._is_busy = False

    def hooks(self) -> Hooks:
        return dict.fromkeys(_OPENERS, self._noting(0)) | dict.fromkeys(_OPENING_CLASSES, self._noting(1))

    def _noting(self, place: int) -> Hook:
        def hook(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
            if (self.stamps is not None or self.on_path) and not self._is_busy:
                self._is_busy = True  # making a path absolute calls these functions too
                try:
                    for given in arguments[place : place + 1] or keywords.values():
                        if isinstance(given, str | bytes | os.PathLike):
                            self._note(os.fsdecode(os.path.abspath(given)))
                finally:
                    self._is_busy = False
            return original(*arguments, **keywords)

        return hook

    def _note(self, path: str) -> None:
        if self.stamps is not None and path not in self.stamps:
            self.stamps[path] = stamp(path)
        if self.on_path:
            self.on_path(path)


class FileList:
    """All files that a dataset has opened in any process, for one that may use a file again without opening it."""

    def __init__(self, path: Path) -> None:
        self._path, self._first = path, dict[str, str | None]()

    def add(self, path: str) -> None:
        if path not in self._first:
            self._first[path] = stamp(path)
            with io.FileIO(self._path, "a") as lines:  # a line that a kill cuts short spoils no other
                lines.write(f"\n{json.dumps([path, self._first[path]])}".encode())

    def changes(self) -> list[tuple[str, str | None]]:
        """Those that have changed since they were first opened, with their stamps."""
        self._first = {}
        for line in self._path.read_bytes().split(b"\n") if self._path.exists() else ():
            with suppress(ValueError, TypeError):
                path, first = json.loads(line)
                self._first.setdefault(str(path), first)
        return [(path, now) for path, first in self._first.items() if (now := stamp(path)) != first or now is None]


def bytes_read() -> int:
    """By this thread so far, from any file and by any means but a mapping."""
    with suppress(OSError), io.FileIO("/proc/thread-self/io") as counts:
        return int(counts.read(64).split()[1])
    return 0
