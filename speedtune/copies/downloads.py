"""Open the local folder in which a loader caches what it reads from a bucket."""

import socket
from contextlib import suppress

from speedtune.cache.held import Held
from speedtune.cache.kept import KeptDownloads
from speedtune.cache.store import Cache
from speedtune.errors import SpeedtuneError
from speedtune.identity.keys import key_of


def kept_downloads(cache: Cache, limit: int, label: str, content: str) -> tuple[KeptDownloads, Held] | None:
    """Return the download cache that a node's loaders of this `content` share, or None if there is no room for it."""
    with suppress(SpeedtuneError):
        if limit:
            name = f"downloads-{key_of([socket.gethostname(), content])[:24]}"
            held = cache.scratch(name, f"{label}: what has been read from the bucket")
            return KeptDownloads(held.path, limit), held
    return None
