"""Cache a loader's downloads on the local disk, so that its later epochs need no network."""

import io
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from xxhash import xxh3_64_digest, xxh3_128_hexdigest

from speedtune.system.paths import replacing
from speedtune.system.s3 import S3Path

_UNIT = 4096
"""A file's disk usage is a multiple of this many bytes."""
_CHECKSUM_BYTES = 8
_BLOCK_BYTES = 8 << 20


def kept_bytes(folder: Path) -> int:
    """Return the room that a folder of downloads has reserved, or 0 for any other folder."""
    with suppress(OSError):
        return (folder / "used").stat().st_size * (_UNIT + 1)
    return 0


@dataclass(frozen=True)
class KeptDownloads:
    """A cache with a file per range, up to `limit` bytes. It never evicts, as each epoch needs every range once."""

    folder: Path
    limit: int
    allowance: Any = field(default=None, compare=False)
    """Under the default budget, this is the `Allowance` that each write also needs."""

    def path(self, place: Any) -> "KeptPath":
        return KeptPath(place.bucket, place.key, self)

    def get(self, key: object, download: Callable[[], bytes]) -> bytes:
        name = xxh3_128_hexdigest(repr(key).encode())
        path = self.folder / name[:2] / name[2:]
        with suppress(OSError), open(path, "rb", buffering=0) as file:
            if file.read(_CHECKSUM_BYTES) == xxh3_64_digest(content := file.read()):
                return content
        content = download()
        with suppress(OSError):
            if path.exists() or self._has_room(_CHECKSUM_BYTES + len(content)):
                path.parent.mkdir(exist_ok=True)
                with replacing(path) as partial, partial.open("wb") as written:
                    written.writelines([xxh3_64_digest(content), content])
        return content

    def _has_room(self, size: int) -> bool:
        """Reserve space if there is room. All processes append to one file, a byte for each unit that they take."""
        units = -(-size // _UNIT)
        with open(self.folder / "used", "ab", buffering=0) as used:
            if (used.tell() + units) * (_UNIT + 1) > self.limit:
                return False
            if self.allowance and not self.allowance.take(units * _UNIT):
                return False
            used.write(bytes(units))
            return used.tell() * (_UNIT + 1) <= self.limit


@dataclass(frozen=True)
class KeptPath(S3Path):
    """An S3 path whose reads go through the download cache. The objects must not change while it is in use."""

    downloads: KeptDownloads = field(compare=False)

    def read_bytes(self, offset: int = 0, size: int | None = None) -> bytes:
        return self.downloads.get((self.bucket, self.key, offset, size), lambda: S3Path.read_bytes(self, offset, size))

    def open(self, mode: str = "rb") -> IO[bytes]:
        return io.BufferedReader(_KeptBlocks(self), 1 << 18)

    def block(self, number: int) -> bytes:
        """Return one fixed-size block of the object. The last block is short, or empty."""
        start = number * _BLOCK_BYTES
        return self.downloads.get((self.bucket, self.key, number), lambda: self.read_up_to(start, _BLOCK_BYTES))


class _KeptBlocks(io.RawIOBase):
    """A reader that streams an object from its start, in the same ranges each time, and prefetches the next one."""

    def __init__(self, path: KeptPath) -> None:
        self._path, self._pool = path, ThreadPoolExecutor(1, "speedtune-blocks")
        self._number, self._rest = 0, memoryview(b"")
        self._next: Future[bytes] | None = self._pool.submit(path.block, 0)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._rest and self._next:
            self._rest, self._number = memoryview(self._next.result()), self._number + 1
            self._next = self._pool.submit(self._path.block, self._number) if len(self._rest) == _BLOCK_BYTES else None
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        super().close()
