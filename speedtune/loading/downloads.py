"""The local folder in which a loader keeps what it reads from a bucket."""

import socket
from contextlib import suppress

from speedtune.cache.held import Held
from speedtune.cache.kept import KeptDownloads
from speedtune.errors import SpeedtuneError
from speedtune.identity.keys import key_of
from speedtune.libraries.job import Job


def kept_downloads(job: Job, content: str) -> tuple[KeptDownloads, Held] | None:
    """A node's loaders of the same `content` share it, and the last to close removes it. None where it has no room."""
    with suppress(SpeedtuneError):
        if limit := job.disk_budget():
            name = f"downloads-{key_of([socket.gethostname(), content])[:24]}"
            held = job.cache.scratch(name, f"{job.source.label}: what has been read from the bucket")
            return KeptDownloads(held.path, limit), held
    return None
