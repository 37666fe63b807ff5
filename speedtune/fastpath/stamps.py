"""What a file's name and times say about whether its content can be relied on."""

import os
import re
import time
from typing import Any

MOST_BYTES = 256 * 2**20
"""A larger file, argument or result is not cached."""
SETTLED_SECONDS = 2.0
_WITH_COMPANIONS = (".brik", ".gii", ".hdr", ".head", ".img", ".mhd", ".nhdr", ".par", ".rec", ".spr")


class Unknown(Exception):
    """A value cannot be described or stored without running the user's code or losing part of it."""


class Unsettled(Unknown):
    """A file has changed so lately that its times cannot be relied on."""


def reason_for(error: Exception, unknown: str = "unknown-input") -> str:
    """Name why a call could not be looked up or stored."""
    if isinstance(error, Unknown | OSError):
        return "fresh-file" if isinstance(error, Unsettled) else unknown
    return "our-error"


def is_settled(status: os.stat_result) -> bool:
    return time.time() - status.st_mtime > SETTLED_SECONDS


def stamp_of(file: int | str) -> tuple[int, ...]:
    """Return what identifies a file that is too large to hash, and changes with any write to it."""
    status = os.stat(file)
    if time.time() - status.st_ctime < SETTLED_SECONDS:  # A second write within the clock's step would not show.
        raise Unsettled
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def stands_alone(path: Any) -> bool:
    """Return False for a volume whose reader may also open another file, as Analyze's opens the header beside it."""
    suffix = os.path.splitext(str(path).lower().removesuffix(".gz").removesuffix(".bz2"))[1]
    if suffix not in (".mha", ".nrrd"):
        return suffix not in _WITH_COMPANIONS
    with open(path, "rb") as file:
        head = file.read(2**16)
    return b"ElementDataFile = LOCAL" in head or (b"\n\n" in head and not re.search(rb"(?i)data ?file", head))
