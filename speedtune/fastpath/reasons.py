"""The reasons for leaving a call or a region to its library, and the user's line that made the call."""

import os
import sys
import sysconfig
from functools import cache
from pathlib import Path
from types import FrameType
from typing import NamedTuple

HINTS = {
    "unsupported": "These arguments, or this kind of image or file, have no fast path. Nothing is wrong",
    "image-format": "Only still JPEG and PNG files of the usual modes are cached. Convert the images once",
    "file-object": "The image comes from a file object that may run your code. Pass a path, or bytes in a BytesIO",
    "patched": "You have replaced a library function that this call uses, so it counts as your code",
    "compiled": "The call runs under torch.compile, which is left alone",
    "differed": "Its result differed from the installed library's, so it is off. Please report this",
    "unknown-input": "An input is a property, an unknown object or over 256 MB. Pass arrays, numbers or paths",
    "fresh-file": "The file changed within the last two seconds. It is cached once it has settled",
    "side-effect": "The call drew a random number, warned, or read a file that cannot be followed",
    "unknown-result": "The result shares memory with an input, or is no plain value. Copy it, or return an array",
    "too-cheap": "Reading the result back would take about as long as the call. Nothing is wrong",
    "never-repeats": "Its inputs have not come back, as after a random step. Do fixed work before random work",
    "first-pass": "The data is too large to store before a second pass shows that it is read again",
    "no-room": "The call cache is full, or keeps its room for costlier results. Raise --max-disk",
    "slow-disk": "Reading from the cache's disk is slower than the call. Give --cache-dir on a faster one",
    "memory": "More cached data would push your files out of memory",
    "our-error": "speedtune itself failed, and the library made the call. Please report this",
}
_LIBRARIES = tuple(
    f"{path}{os.sep}"
    for path in (Path(__file__).parents[1], *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
)


class Reason(NamedTuple):
    name: str
    call: str
    file: str
    line: int

    @property
    def where(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}" if self.file else ""


@cache
def is_the_users(file: str) -> bool:
    """Return whether code is the user's own. What a library generates, as for a dataclass, has no file."""
    is_generated = file.startswith("<") and not file.startswith("<ipython")
    return not (is_generated or file.startswith(_LIBRARIES) or "site-packages" in file or "dist-packages" in file)


def reason_here(name: str, call: str) -> Reason:
    frame: FrameType | None = sys._getframe(1)
    while frame and not is_the_users(frame.f_code.co_filename):
        frame = frame.f_back
    return Reason(name, call, frame.f_code.co_filename, frame.f_lineno or 0) if frame else Reason(name, call, "", 0)
