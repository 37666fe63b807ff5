"""Small cache entries for arrays that can be computed again, such as image sizes."""

import io
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_digest

from speedtune.errors import InputError
from speedtune.system.paths import follow_folder, make_cache_folder, replace_whole
from speedtune.system.s3 import S3Path

_NOTE = ".speedtune-note"
_CHECKSUM_BYTES = 8


def note_of(arrays: dict[str, Any]) -> bytes:
    import numpy as np

    np.savez(content := io.BytesIO(), **arrays)
    return content.getvalue() + xxh3_64_digest(content.getvalue())


def arrays_in(note: bytes) -> dict[str, Any] | None:
    """Return the arrays of a note, or None if it is damaged."""
    import numpy as np

    content, checksum = note[:-_CHECKSUM_BYTES], note[-_CHECKSUM_BYTES:]
    if xxh3_64_digest(content) != checksum:
        return None
    with np.load(io.BytesIO(content)) as saved:
        return dict(saved)


@dataclass(frozen=True)
class Notes:
    """Named sets of arrays on the disk and in the bucket, wherever those can be written."""

    root: Path
    bucket: S3Path | None

    def keep(self, name: str, /, **arrays: Any) -> None:
        self._write(name, note := note_of(arrays))
        if self.bucket is not None:
            with suppress(InputError):
                (self.bucket / (name + _NOTE)).write_bytes(note)

    def _write(self, name: str, note: bytes) -> None:
        with suppress(OSError):
            make_cache_folder(self.root)
            replace_whole(path := self.root / (name + _NOTE), note)
            follow_folder(self.root, path)

    def recall(self, name: str, *, fresh: bool = False) -> dict[str, Any] | None:
        """Return a note's arrays, or None if missing or damaged. With `fresh`, the bucket's replaces the local one."""
        if self.bucket is not None and (fresh or not os.path.exists(self.root / (name + _NOTE))):
            with suppress(InputError):
                self._write(name, (self.bucket / (name + _NOTE)).read_bytes())
        with suppress(OSError):
            return arrays_in((self.root / (name + _NOTE)).read_bytes())
        return None

    def listed(self) -> Iterator[tuple[str, int, float]]:
        """Yield the path, size and last use of each of this user's notes on the disk."""
        for path in self.root.glob("*" + _NOTE):
            with suppress(OSError):
                if (status := path.stat()).st_uid == os.getuid():
                    yield str(path), status.st_size, max(status.st_atime, status.st_mtime)

    def clear(self) -> None:
        for path in self.root.glob("*" + _NOTE):
            path.unlink(missing_ok=True)
