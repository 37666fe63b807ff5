"""Open the local folder in which a loader caches what it reads from a bucket."""

import socket
from contextlib import suppress

from speedtune.cache.budget import Allowance, default_limit
from speedtune.cache.held import Held
from speedtune.cache.kept import KeptDownloads
from speedtune.cache.store import Cache
from speedtune.errors import SpeedtuneError
from speedtune.identity.keys import key_of


def kept_downloads(cache: Cache, max_disk: int | None, label: str, content: str) -> tuple[KeptDownloads, Held] | None:
    """Return the download cache that a node's loaders of this `content` share, or None if there is no room for it."""
    with suppress(SpeedtuneError):
        if max_disk != 0:
            name = f"downloads-{key_of([socket.gethostname(), content])[:24]}"
            held = cache.scratch(name, f"{label}: what has been read from the bucket")
            if max_disk is None:
                return KeptDownloads(held.path, default_limit(cache), Allowance(held.path, None, cache)), held
            return KeptDownloads(held.path, max_disk), held
    return None
