"""Arrays that can be computed again, such as images' sizes, as bytes with a checksum."""

import io
from typing import Any

from xxhash import xxh3_64_digest

_CHECKSUM_BYTES = 8


def note_of(arrays: dict[str, Any]) -> bytes:
    import numpy as np

    np.savez(content := io.BytesIO(), **arrays)
    return content.getvalue() + xxh3_64_digest(content.getvalue())


def arrays_in(note: bytes) -> dict[str, Any] | None:
    """None if it is damaged."""
    import numpy as np

    content, checksum = note[:-_CHECKSUM_BYTES], note[-_CHECKSUM_BYTES:]
    if xxh3_64_digest(content) != checksum:
        return None
    with np.load(io.BytesIO(content)) as saved:
        return dict(saved)
