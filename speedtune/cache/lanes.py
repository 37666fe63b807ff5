"""The files of the call cache's values, and the record of which running jobs use them.

Each job appends to two lanes of its own: one for large values, and one for small notes, which are often still read
when the large ones have gone stale. A lane is a series of segments. A segment is only ever appended to or unlinked,
so taking one away cannot harm a process that has it open or mapped.
"""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from speedtune.system.locks import Lock

LANE_BYTES = 8
_SEGMENT, _JOB = ".values", ".job"
_NEW_SECONDS = 60
"""A job's file that is younger than this may be about to be locked."""


class OpenFile:
    """A descriptor that is closed with its last reference, so that no thread can be left with a reused number."""

    descriptor = -1

    def __init__(self, path: Path | str, flags: int) -> None:
        self.descriptor = os.open(path, flags, 0o600)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.descriptor >= 0:
            close(self.descriptor)


class Segment(NamedTuple):
    name: bytes
    size: int
    used: float

    @property
    def lane(self) -> bytes:
        return self.name[:LANE_BYTES]

    @property
    def born(self) -> int:
        return began(self.name)


def new_job() -> bytes:
    """Return a job's name, which starts with the time."""
    return int(time.time()).to_bytes(4) + os.urandom(LANE_BYTES - 5)


def began(job: bytes) -> int:
    return int.from_bytes(job[:4])


def lane_of(job: bytes, *, is_small: bool) -> bytes:
    return job + bytes([is_small])


def segment_path(folder: Path, name: bytes) -> str:
    return f"{folder}/{name.hex()}{_SEGMENT}"


def segments_in(folder: Path, lane: bytes = b"") -> list[Segment]:
    found = []
    with suppress(OSError):
        for name in os.listdir(folder):
            with suppress(OSError, ValueError):
                if name.endswith(_SEGMENT) and name.startswith(lane.hex()):
                    status = os.stat(f"{folder}/{name}")
                    found.append(Segment(bytes.fromhex(name.removesuffix(_SEGMENT)), status.st_size, status.st_mtime))
    return found


def job_lock(folder: Path, job: bytes) -> Lock:
    """Return the lock that a job holds while it runs."""
    return Lock(folder / (job.hex() + _JOB))


def note_use(folder: Path, job: bytes, segment: bytes) -> None:
    """Record that a job uses a segment's lane."""
    with suppress(OSError):
        os.utime(segment_path(folder, segment))
        if segment[:LANE_BYTES] not in lanes_of(folder, job):
            file = OpenFile(folder / (job.hex() + _JOB), os.O_WRONLY | os.O_APPEND)
            os.write(file.descriptor, segment[:LANE_BYTES])


def lanes_of(folder: Path, job: bytes) -> set[bytes]:
    """Return the lanes that a job writes or has read."""
    listed = b""
    with suppress(OSError):
        listed = (folder / (job.hex() + _JOB)).read_bytes()
    read = {listed[at : at + LANE_BYTES] for at in range(0, len(listed), LANE_BYTES)}
    return read | {lane_of(job, is_small=False), lane_of(job, is_small=True)}


def lanes_in_use(folder: Path) -> set[bytes]:
    """Return the lanes of all running jobs, and remove the files of jobs that have ended."""
    lanes = set()
    for path in folder.glob("*" + _JOB):
        with suppress(OSError, ValueError):
            if not (lock := job_lock(folder, job := bytes.fromhex(path.stem))).acquire(shared=True, wait=False):
                lanes |= lanes_of(folder, job)
            elif time.time() - began(job) > _NEW_SECONDS:
                path.unlink()
            lock.release()
    return lanes
