"""Remember what OpenCV, torchvision, NumPy and soundfile decode, by the file or its content."""

import io
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_128_hexdigest

from speedtune.errors import UnsupportedError
from speedtune.reuse.files import identity
from speedtune.reuse.table import Table, join, key_for, split
from speedtune.reuse.values import Values, same
from speedtune.system.patches import Hook, Hooks
from speedtune.system.spot_checks import Alarm, SpotCheck

_FUNCTIONS = (
    *("cv2:imread", "cv2:imdecode", "soundfile:read", "numpy:load", "numpy.lib.npyio:NpzFile.__getitem__"),
    *(f"torchvision.io:{name}" for name in ("read_image", "decode_image", "decode_jpeg", "decode_png")),
)
_NAMES = {"cv2": "OpenCV", "soundfile": "soundfile", "numpy": "NumPy", "torchvision": "torchvision"}
_SMALL = 4096
"""A smaller result is read as quickly as it is looked up."""


class ArrayReads:
    def __init__(self, table: Callable[[], Table | None], alarm: Alarm) -> None:
        """`table` gives None while nothing is to be remembered."""
        self._table, self._alarm, self._values = table, alarm, Values({})
        self.check = SpotCheck()
        self.seen: set[str] = set()
        """The libraries that were read through."""

    def hooks(self) -> Hooks:
        return {target: self._hook(target) for target in _FUNCTIONS}

    def _hook(self, target: str) -> Hook:
        def read(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
            table = self._table()
            content = table and arguments and _content(file := arguments[0])
            if not (table and content and all(map(_is_plain, (*arguments[1:], *keywords.values())))):
                return original(*arguments, **keywords)
            is_open = isinstance(file, io.IOBase)
            key = key_for(target, content, is_open and file.tell(), arguments[1:], sorted(keywords.items()))
            kept = None if (entry := table.get(key)) is None else self._values.restore(*split(entry))
            if kept is not None and not self.check.is_due:
                if is_open:
                    file.seek(kept[1])
                return kept[0]
            if kept is None:
                value = original(*arguments, **keywords)
                if not table.is_full and _is_worth_keeping(value):
                    with suppress(UnsupportedError):
                        table.put(key, join(self._values.store((value, is_open and file.tell()))))
                        self.seen.add(_NAMES[target.partition(":")[0].partition(".")[0]])
                return value
            with self.check.running():
                if not same(value := original(*arguments, **keywords), kept[0]):
                    self._alarm.ring(f"{target.replace(':', '.')} gave another result than before for the same file")
            return value

        return read


def _content(given: Any) -> str | None:
    if isinstance(given, np.lib.npyio.NpzFile):
        return identity(given.zip and given.zip.fp)
    if type(given) is torch.Tensor and given.dtype == torch.uint8 and given.is_cpu:
        given = given.numpy()
    if type(given) is np.ndarray:
        return xxh3_128_hexdigest(given.data) if given.dtype == np.uint8 and given.flags.c_contiguous else None
    return identity(given)


def _is_plain(argument: Any) -> bool:
    is_mode = type(argument).__name__ == "ImageReadMode"
    return is_mode or argument is None or type(argument) in (bool, int, float, str)


def _is_worth_keeping(value: Any) -> bool:
    array = value[0] if type(value) is tuple else value
    return type(array) in (np.ndarray, torch.Tensor) and array.nbytes >= _SMALL
