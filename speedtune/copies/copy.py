"""Convert a source into a library's format."""

import tempfile
import time
from collections.abc import Generator
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from speedtune.batches.checksums import DTYPE, Checksums, checksums_for, errors_as_damage
from speedtune.batches.contents import Chunk, Contents
from speedtune.cache.description import Entry, Published, Send
from speedtune.cache.manifest import checksums_of
from speedtune.cache.store import Cache
from speedtune.cache.team import SharedWork, in_a_team
from speedtune.errors import DamagedCopy
from speedtune.identity.keys import key_of
from speedtune.libraries.protocol import Folder, Format
from speedtune.libraries.shared.joined import Joinable, keys_in, locate, parts_of
from speedtune.libraries.shared.shards import ORDER, SHARD_BYTES
from speedtune.system import deadline
from speedtune.system.children import in_order
from speedtune.system.log import logger
from speedtune.system.machine import node_cores
from speedtune.system.progress import Advance, Watch, progress
from speedtune.system.units import show_bytes, show_seconds

_CHUNK_BYTES = 8 << 20
_CHUNK_SAMPLES = 1024
_MANY_CHUNKS = 4  # Fewer chunks are not worth starting processes for.
_LONG_CHUNKS = 60  # A conversion of more chunks than this logs a time estimate first.


@dataclass(frozen=True, eq=False)
class Copy:
    """The description of the copy that a setting reads, and of how to write it. `materialize` creates it."""

    contents: Contents
    format: Format
    for_shuffling: bool = True
    remote: bool = False
    work: SharedWork | None = None
    rows: np.ndarray | None = None
    """If this is the copy of a `Subset`'s whole dataset, these are the subset's rows in it."""
    max_disk: int | None = None
    """If the user has set a limit, the default budget does not apply."""

    @property
    def layout(self) -> str:
        return self.contents.layout

    @property
    def cache(self) -> Cache:
        return self.contents.cache

    @property
    def may_be_a_parents(self) -> bool:
        """Return whether a `Subset` may read this as the copy of its whole dataset.

        Joinable copies share single samples instead, and shards cannot follow a subset's unshuffled order.
        """
        if self.format.sequential:
            return self.for_shuffling
        return self._joinable is None

    @property
    def _joinable(self) -> Joinable | None:
        return self.format if isinstance(self.format, Joinable) and not self.remote else None

    @property
    def _mixed(self) -> bool:
        """Return whether samples are written shuffled. For `shuffle=False`, shards get a second, unshuffled copy."""
        return self.format.sequential and self.for_shuffling

    def _key(self, data: object) -> str:
        applied = [step.key() for step in self.contents.fixed.ops]
        return key_of([data, applied, self.format.version, self._mixed, self.remote and str(self.cache)])[:16]

    @property
    def name(self) -> str:
        """Return the name that the copy is written under. `entry` may find its samples inside another copy."""
        return f"{self.format.name}-{self.layout}-{self._key(self.contents.digest)}"

    @property
    def family(self) -> str:
        contents, source = self.contents, self.contents.source
        place = source.remote or (source.location and str(source.location))
        return self._key([self.format.name, self.layout, place, contents.survey.checksums is None, contents.is_clipped])

    @property
    def keys(self) -> np.ndarray | None:
        """Return the keys of its samples, or None if it cannot share samples with other copies."""
        return self.contents.sample_keys if self._joinable else None

    def relatives(self) -> dict[str, Published]:
        found = {} if self.remote else self.cache.relatives(f"{self.format.name}-{self.layout}-", self.family)
        return {name: each for name, each in found.items() if name != self.name}

    def is_mostly_outdated(self, relative: Published, parts: list[Path]) -> bool:
        """Return whether the relative was made from the same path, and over half of its samples are gone from there."""
        assert self.keys is not None
        stored = np.concatenate(list(map(keys_in, parts)))
        is_little = 2 * np.isin(stored, self.keys).sum() < len(stored)
        return bool(
            is_little and relative.lineage.whole_of and relative.lineage.whole_of == self.contents.source.whole_of()
        )

    @property
    def title(self) -> str:
        return f"Converting to {self.format.name} ({self.layout})"

    @property
    def expected_bytes(self) -> int:
        return self.format.estimate(self.contents)

    @property
    def entry(self) -> Entry | None:
        """Return the cache entry of this copy, or of another that has all of its samples, or else None."""
        if (own := self.cache.entry(self.name, remote=self.remote)) or self.keys is None or self.is_damaged:
            return own
        for name, relative in self.relatives().items():
            with suppress(OSError, ValueError, IndexError):  # It has just been removed, or is damaged.
                parts = parts_of(self.cache.folder_of(name))
                holds_all = not relative.damage and (locate(self.keys, parts).parts >= 0).all()
                if holds_all and not self.is_mostly_outdated(relative, parts):
                    return relative.entry(name)
        return None

    @property
    def is_damaged(self) -> bool:
        return self.cache.is_damaged(self.name, remote=self.remote)

    @property
    def is_begun(self) -> bool:
        """Return whether a conversion is under way, or was killed."""
        return self.cache.is_begun(self.name)

    @property
    def count(self) -> int:
        return len(self.contents.source)

    @property
    def staged_bytes(self) -> int:
        """Return the peak bytes on the local disk. A remote copy's shards are uploaded as they are finished."""
        return (
            min(2 * SHARD_BYTES, self.expected_bytes) if self.remote and self.format.sequential else self.expected_bytes
        )

    @property
    def resumable(self) -> bool:
        return type(self.format).resume is not Format.resume

    def write(self, folder: Path, send: Send, watch: Watch) -> None:
        with checksums_of(folder).open("ab", buffering=0) as checksums:
            with errors_as_damage(applies=checksums.tell() > 0):
                done = self.format.resume(folder, self.contents)
            if done > checksums.tell() // DTYPE.itemsize:
                raise DamagedCopy("some samples have no checksums")
            checksums.truncate(done * DTYPE.itemsize)
        if done:
            logger.info(f"Resuming an interrupted conversion after {done:,} of {self.count:,} samples")
        if watch is progress and self.count - done > _LONG_CHUNKS * self._chunk_size:
            self._announce(folder, self.count - done)
        with watch(self.title, self.count) as advance, closing(self._chunks(folder, done, advance, send)) as chunks:
            self.format.write(folder, self.contents, chunks)

    def checksums(self, folder: Folder) -> Checksums:
        with errors_as_damage():
            joinable = self._joinable
            if joinable and isinstance(folder, Path) and (places := joinable.places_in(folder, self.contents)):
                return Checksums(joinable.checksums_in(folder, places, self.contents))
            expected = np.empty(self.count, DTYPE)
            expected[self.order] = np.frombuffer(checksums_of(folder).read_bytes(), DTYPE).reshape(self.count)
        return Checksums(expected)

    def read_back(self, folder: Folder, watch: Watch) -> None:
        checksums, done = self.checksums(folder), 0
        is_short = watch is progress and self.count <= _LONG_CHUNKS * self._chunk_size
        shown = (
            nullcontext(lambda done: deadline.check("checking a copy"))
            if is_short
            else watch("Checking it", self.count)
        )
        with errors_as_damage(), shown as advance:
            for chunk in self.format.read(folder, self.contents):
                checksums.check(chunk.indices, map(_contiguous, chunk.items), np.asarray(chunk.labels))
                done += len(chunk.indices)
                advance(done if watch is progress else self.count)
        if done != self.count or len(checksums.unchecked(np.arange(self.count))):
            raise DamagedCopy(f"it holds other samples than the {self.count:,} that were written")

    def remove(self) -> bool:
        return self.cache.remove(self.name, remote=self.remote)

    def _announce(self, folder: Path, left: int) -> None:
        """Log a time estimate from one chunk, given that reading runs on all cores and writing on one."""
        rows = self.contents.source.some(self._chunk_size)
        pilot = replace(self, contents=self.contents.part(rows))
        began = time.perf_counter()
        chunk, _ = pilot._to_write(pilot.contents.read(np.arange(len(rows))))
        reading = time.perf_counter() - began
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            self.format.write(Path(scratch), pilot.contents, iter([chunk]))
        both = time.perf_counter() - began
        seconds = max(both / node_cores(), both - reading) * left / len(rows)
        cache, upload = self.cache, " besides the upload" * self.remote
        where = cache if self.remote else f"{cache.root}, which has {show_bytes(cache.free_bytes())} free"
        size = show_bytes(self.expected_bytes)
        logger.info(f"The copy will take about {show_seconds(seconds)}{upload}, and {size} in {where}")

    @property
    def _chunk_size(self) -> int:
        contents = self.contents
        each = 3 * contents.survey.sizes.prod(axis=1) if contents.holds_pixels else contents.lengths
        return int(np.clip(_CHUNK_BYTES // each.mean(), 1, _CHUNK_SAMPLES))

    @property
    def order(self) -> np.ndarray:
        """Return the sample indices in the order in which they are written."""
        return self.contents.source.shuffled() if self._mixed else np.arange(self.count)

    def shared(self) -> "Copy":
        """Return this copy, set up for all ranks of `speedtune prepare` to make together, unless each node needs it."""
        if not in_a_team() or (self.cache.bucket and not self.remote):
            return self
        parts = self._parts()

        def make(number: int) -> dict[str, Any]:
            items = list(map(_as_an_array, self.contents.read(parts[number]).items))
            shapes = np.array([item.shape for item in items])
            return {"bytes": np.concatenate([item.reshape(-1) for item in items]), "shapes": shapes}

        return replace(self, work=SharedWork(self.cache, self.name, len(parts), make))

    def _parts(self) -> list[np.ndarray]:
        return np.split(self.order, range(size := self._chunk_size, self.count, size))

    def _chunks(self, folder: Path, done: int, advance: Advance, send: Send) -> Generator[Chunk, None, None]:
        parts, (first, skipped) = self._parts(), divmod(done, self._chunk_size)

        def to_write(number: int) -> tuple[Chunk, np.ndarray]:
            start = skipped if number == first else 0
            if self.work is None:
                return self._to_write(self.contents.read(parts[number][start:]))
            indices, items = parts[number][start:], _items_in(self.work.take(number))[start:]
            return self._to_write(Chunk(indices, items, self.contents.labels[indices]))

        if self.work:
            self.work.resume_at(first)
        left, cores = range(first, len(parts) if done < self.count else 0), self.work.cores if self.work else None
        with closing(in_order(to_write, left, worth_it=len(left) >= _MANY_CHUNKS, cores=cores)) as chunks:
            for chunk, checksums in chunks:
                with checksums_of(folder).open("ab") as file:
                    file.write(checksums.tobytes())
                yield chunk
                advance(done := done + len(chunk.indices))
                if self.format.sequential:
                    send([ORDER])

    def _to_write(self, chunk: Chunk) -> tuple[Chunk, np.ndarray]:
        chunk = self.format.stored(chunk, self.contents)
        return chunk, checksums_for(map(_contiguous, chunk.items), chunk.labels)


def _contiguous(item: Any) -> Any:
    return np.ascontiguousarray(item) if isinstance(item, np.ndarray) else item


def _as_an_array(item: Any) -> np.ndarray:
    return item if isinstance(item, np.ndarray) else np.frombuffer(item, np.uint8)


def _items_in(part: dict[str, Any]) -> list[Any]:
    flat = np.split(part["bytes"], np.cumsum(part["shapes"].prod(axis=1))[:-1])
    return [
        each.reshape(shape) if len(shape) > 1 else each.tobytes()
        for each, shape in zip(flat, part["shapes"], strict=True)
    ]
