"""Checksums of a copy's files. They leave out the payload, which is checked sample by sample as it is read."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from xxhash import xxh3_64

from speedtune.system.s3 import Missing, S3Path

_BLOCK_BYTES = 1 << 20

Payload = Callable[[Path], range]
"""A `Payload` returns the range of a file's bytes that its checksum leaves out."""
Manifest = dict[str, list[Any]]
"""A manifest maps each file's name to its size, its payload's start and stop, and the checksum of the rest."""


def checksums_of(folder: Any) -> Any:
    """Return the path of a copy's sample checksums. It lies beside the folder, which belongs to the format alone."""
    if isinstance(folder, S3Path):
        return S3Path(folder.bucket, f"{folder.key}.checksums")
    return folder.with_suffix(".checksums")


def no_payload(file: Path) -> range:
    return range(0)


def all_payload(file: Path) -> range:
    return range(file.stat().st_size)


def manifest_of(folder: Path, payload: Payload) -> Manifest:
    manifest = {}
    for file in sorted(filter(Path.is_file, folder.rglob("*"))):
        if len(left_out := payload(file)) < (size := file.stat().st_size):
            checksum = _checksum(file, left_out.start, left_out.stop)
            manifest[file.relative_to(folder).as_posix()] = [size, left_out.start, left_out.stop, checksum]
    return manifest


def damage_in(folder: Any, manifest: Manifest) -> str | None:
    """Return why a file does not match the manifest, or None if all do. `folder` may be in a bucket."""
    for name, (_, start, stop, checksum) in manifest.items():
        try:
            if _checksum(folder / name, start, stop) != checksum:
                return f"{name} fails its checksum"
        except (OSError, Missing):
            return f"{name} cannot be read"
    return None


def _checksum(path: Any, start: int, stop: int) -> str:
    checksum = xxh3_64()
    with path.open("rb") as file:
        if stop:
            checksum.update(file.read(start))
            file.seek(stop)
        while block := file.read(_BLOCK_BYTES):
            checksum.update(block)
    return checksum.hexdigest()
