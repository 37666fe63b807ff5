"""Keys: digests of plain data.

Stored results are found by them. So whatever goes into a result's key is written out by hand, in a `key` method beside
the fields, and never taken from the names of attributes. Changing any of it needs a new version, and a migration.
"""

import hashlib
import json

KEY_VERSION = 1


def key_of(value: object) -> str:
    """Return a digest of JSON-like data that is the same in every process."""
    return hashlib.sha256(json.dumps([KEY_VERSION, value], sort_keys=True).encode()).hexdigest()[:32]
