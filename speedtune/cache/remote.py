"""Converted copies in a bucket.

A bucket has no locks and no renaming. So each writer fills a folder of its own, and then writes the small object that
names that folder. Readers see a whole copy or none.
"""

import json
import uuid
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from speedtune.system.s3 import Missing, S3Path, concurrently

_MARK, _FOLDER = ".speedtune-copy.json", ".speedtune-copy"
_TOKEN = "remote-folder"


class RemoteCopies:
    def __init__(self, url: str) -> None:
        self.root = S3Path.reach(url)

    def about(self, name: str) -> dict[str, Any] | None:
        with suppress(Missing, ValueError):
            return json.loads((self.root / (name + _MARK)).read_bytes())
        return None

    def folder(self, name: str, token: str) -> S3Path:
        return self.root / (name + _FOLDER) / token

    def sizes(self) -> dict[str, int]:
        """Of every copy, and of what killed conversions left behind."""
        sizes: dict[str, int] = {}
        for folder in self.root.folders():
            if folder.endswith(_FOLDER):
                sizes[folder.removesuffix(_FOLDER)] = sum(each.size for each in (self.root / folder).walk())
        return sizes

    def sender(self, name: str, partial: Path) -> tuple[str, Callable[[Collection[str]], None]]:
        """This writer's token, which outlasts a kill, and a function that moves its files but some to the bucket."""
        if not (partial / _TOKEN).is_file() or not (partial / _TOKEN).read_text():
            (partial / _TOKEN).write_text(uuid.uuid4().hex)
        token, data = (partial / _TOKEN).read_text(), partial / "data"

        def move(file: Path) -> None:
            (self.folder(name, token) / file.relative_to(data).as_posix()).upload(file)
            file.unlink()

        def send(but: Collection[str]) -> None:
            concurrently(move, [file for file in data.rglob("*") if file.is_file() and file.name not in but])

        return token, send

    def publish(self, name: str, token: str, about: dict[str, Any]) -> None:
        folder = self.folder(name, token)
        if self.about(name):  # another machine was quicker, and may be reading its own
            self._delete(folder)
            return
        about = about | {"folder": token, "size": sum(each.size for each in folder.walk())}
        (self.root / (name + _MARK)).write_bytes(json.dumps(about).encode())

    def remove(self, name: str) -> None:
        (self.root / (name + _MARK)).delete()
        self._delete(self.root / (name + _FOLDER))

    def _delete(self, folder: S3Path) -> None:
        concurrently(S3Path.delete, [S3Path(folder.bucket, each.key) for each in folder.walk()])
