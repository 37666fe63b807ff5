"""Converted copies in a bucket.

A bucket has no locks and no renaming. So each writer fills a folder of its own, and then writes the small object that
names that folder. Readers see a whole copy or none.
"""

import re
import uuid
from collections.abc import Callable, Collection
from pathlib import Path

from speedtune.cache.manifest import checksums_of
from speedtune.system.s3 import Missing, S3Path, concurrently

_MARK, _FOLDER = ".speedtune-copy.json", ".speedtune-copy"
_TOKEN = "remote-folder"


class RemoteCopies:
    """The copies under one bucket prefix."""

    def __init__(self, url: str) -> None:
        self.root = S3Path.reach(url)

    def about(self, name: str) -> bytes:
        try:
            return (self.root / (name + _MARK)).read_bytes()
        except Missing:
            raise FileNotFoundError(name) from None

    def describe(self, name: str, content: bytes) -> None:
        (self.root / (name + _MARK)).write_bytes(content)

    def folder(self, name: str, token: str) -> S3Path:
        return self.root / (name + _FOLDER) / token

    def sizes(self) -> dict[str, int]:
        """Return the bytes of every copy by name, including what killed conversions left behind."""
        sizes: dict[str, int] = {}
        for folder in self.root.folders():
            if folder.endswith(_FOLDER):
                sizes[folder.removesuffix(_FOLDER)] = sum(each.size for each in (self.root / folder).walk())
        return sizes

    def sender(self, name: str, partial: Path) -> tuple[str, Callable[[Collection[str]], None]]:
        """Return this writer's token, which survives a kill, and a `Send` that moves its files to the bucket."""
        if not (partial / _TOKEN).is_file() or not re.fullmatch(rb"[0-9a-f]{32}", (partial / _TOKEN).read_bytes()):
            (partial / _TOKEN).write_text(uuid.uuid4().hex)
        token, data = (partial / _TOKEN).read_text(), partial / "data"

        def move(file: Path) -> None:
            (self.folder(name, token) / file.relative_to(data).as_posix()).upload(file)
            file.unlink()

        def send(but: Collection[str]) -> None:
            concurrently(move, [file for file in data.rglob("*") if file.is_file() and file.name not in but])
            if not but and checksums_of(data).exists():
                checksums_of(self.folder(name, token)).upload(checksums_of(data))

        return token, send

    def discard(self, name: str, token: str) -> None:
        checksums_of(self.folder(name, token)).delete()
        self._delete(self.folder(name, token))

    def remove(self, name: str) -> None:
        (self.root / (name + _MARK)).delete()
        self._delete(self.root / (name + _FOLDER))

    def _delete(self, folder: S3Path) -> None:
        concurrently(S3Path.delete, [S3Path(folder.bucket, each.key) for each in folder.walk()])
