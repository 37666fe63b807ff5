"""Write a copy, upload it if it belongs in a bucket, verify it, and publish it."""

import json
import shutil
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from speedtune.cache.description import ABOUT, Published, Writer
from speedtune.cache.held import size_of
from speedtune.cache.manifest import damage_in, manifest_of
from speedtune.cache.remote import RemoteCopies
from speedtune.errors import DamagedCopy, UnsupportedError
from speedtune.system.paths import follow_folder, replace_whole
from speedtune.system.units import show_bytes

_WRITTEN = "written"


@dataclass(frozen=True)
class Draft:
    """An unpublished copy. `target` is its folder's final path, or the bucket that its files go to."""

    name: str
    writer: Writer
    folder: Path
    target: Path | RemoteCopies
    published: Callable[[], Published | None]
    """The function returns the copy that is currently published under this name, if any."""

    def publish(self) -> None:
        """Write, verify and publish the copy. After an interruption, leave a resumable one for the next call."""
        writer, root = self.writer, self.folder.parent
        if not writer.resumable:
            shutil.rmtree(self.folder, ignore_errors=True)
        if writer.expected_bytes - size_of(self.folder) > (free := shutil.disk_usage(root).free):
            raise UnsupportedError(
                f"The copy needs about {show_bytes(writer.expected_bytes)}, and {root} has "
                f"{show_bytes(free)} free. Free some disk, or choose another cache_dir."
            )
        is_resumed, keep = self.folder.exists(), False
        try:
            return self._announce(self._written())
        except DamagedCopy as error:
            if not is_resumed:
                raise OSError(f"what was read back is not what was written ({error})") from None
        except BaseException as error:
            keep = writer.resumable and not isinstance(error, OSError)  # A full disk gets its space back.
            raise
        finally:
            if not keep:
                shutil.rmtree(self.folder, ignore_errors=True)
        return self.publish()

    def _written(self) -> Published:
        name, writer, bucket = self.name, self.writer, None if isinstance(self.target, Path) else self.target
        began, data = time.monotonic(), self.folder / "data"
        data.mkdir(parents=True, exist_ok=True)
        follow_folder(self.folder.parent, self.folder)
        token, send = bucket.sender(name, self.folder) if bucket else (uuid.uuid4().hex, lambda but: None)
        files = None
        with suppress(OSError, ValueError):
            files = json.loads((self.folder / _WRITTEN).read_bytes())
        if files is None:
            writer.write(data, send)
            files = manifest_of(data, writer.payload)
            replace_whole(self.folder / _WRITTEN, json.dumps(files).encode())  # A long upload may still follow.
        send(())
        place = bucket.folder(name, token) if bucket else data
        try:
            if damage := damage_in(place, files):
                raise DamagedCopy(damage)
            writer.read_back(place)
        except DamagedCopy:
            if bucket:
                bucket.discard(name, token)
            raise
        size = sum(each.size for each in bucket.folder(name, token).walk()) if bucket else size_of(data)
        return Published(writer.about, size, time.monotonic() - began, token, files, "", time.time(), writer.lineage())

    def _announce(self, copy: Published) -> None:
        """Publish the metadata, unless a machine beyond our locks was quicker and may be reading its own copy."""
        facts, earlier, target = json.dumps(asdict(copy)).encode(), self.published(), self.target
        if earlier and not earlier.damage:
            if not isinstance(target, Path) and earlier.folder != copy.folder:
                target.discard(self.name, copy.folder)
        elif isinstance(target, Path):
            (self.folder / ABOUT).write_bytes(facts)
            (self.folder / _WRITTEN).unlink()
            follow_folder(target.parent, *self.folder.rglob("*"))
            self.folder.rename(target)
        else:
            target.describe(self.name, facts)
            if earlier and earlier.folder not in ("", copy.folder):
                target.discard(self.name, earlier.folder)
