"""The pack format: one flat file of samples, mapped or read by ranges, for libraries with no format of their own."""

import io
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from speedtune.batches.batchers import batcher_for
from speedtune.batches.checksums import Checksums, errors_as_damage
from speedtune.batches.contents import Chunk, Contents
from speedtune.batches.plan import PendingBatch, Plan, Task
from speedtune.cache.held import RESIZED
from speedtune.errors import DamagedCopy, InputError
from speedtune.libraries.protocol import Folder
from speedtune.libraries.shared.joined import Joinable, Places, parts_of
from speedtune.libraries.shared.mapped import MappedSamples
from speedtune.system.mapping import mapped_file
from speedtune.system.s3 import concurrently

_RUN_BYTES = 8 << 20
_SMALL_BYTES = 80 * 80 * 3
"""Up to this image size, Python's overhead per image outweighs the cost of copying a batch into one array."""


def raw_bytes(item: bytes | np.ndarray) -> bytes:
    return item if isinstance(item, bytes) else item.tobytes()


def checked(chunks: Iterator[Chunk], contents: Contents) -> Iterator[Chunk]:
    """Yield the chunks, or raise `InputError` if a sample's length has changed, as formats locate samples by length."""
    lengths = contents.lengths
    for chunk in chunks:
        found = [len(item) if isinstance(item, bytes) else item.nbytes for item in chunk.items]
        if found != lengths[chunk.indices].tolist():
            raise InputError(f"{contents.source.label} changed while it was being converted. Try again.")
        yield chunk


class PackFormat(Joinable):
    """A format of samples end to end in `samples.bin`, with their offsets, shapes and labels in `index.npz`."""

    name = "pack"

    def labels_in(self, part: Path, contents: Contents) -> np.ndarray:
        return index_of(part)[2]

    def resume(self, folder: Path, contents: Contents) -> int:
        ends = np.cumsum(contents.lengths)
        with (folder / "samples.bin").open("ab") as file:
            done = int(np.searchsorted(ends, file.tell(), "right"))
            file.truncate(ends[done - 1] if done else 0)
        return done

    def write(self, folder: Path, contents: Contents, chunks: Iterator[Chunk]) -> None:
        lengths = contents.lengths
        with (folder / "samples.bin").open("ab") as file:
            for chunk in checked(chunks, contents):
                file.writelines(map(raw_bytes, chunk.items))
                file.flush()
        shapes = np.full((len(lengths), 1), -1, np.int32)
        if contents.holds_pixels:
            shapes = np.column_stack([contents.sizes, np.full(len(lengths), contents.channels)]).astype(np.int32)
        labels = contents.labels
        np.savez(folder / "index.npz", offsets=np.cumsum(np.insert(lengths, 0, 0)), shapes=shapes, labels=labels)

    def read(self, folder: Folder, contents: Contents) -> Iterator[Chunk]:
        offsets, _, labels = index_of(folder)
        with (folder / "samples.bin").open("rb") as file:
            for indices in runs_of(np.diff(offsets)):
                yield Chunk(
                    indices,
                    [file.read(size) for size in (offsets[indices + 1] - offsets[indices]).tolist()],
                    labels[indices],
                )

    def payload(self, file: Path) -> range:
        return range(file.stat().st_size if file.name == "samples.bin" else 0)


def runs_of(lengths: np.ndarray) -> list[np.ndarray]:
    """Split the indices of samples with these lengths into consecutive runs of a few megabytes."""
    return np.split(np.arange(len(lengths)), np.flatnonzero(np.diff(np.cumsum(lengths) // _RUN_BYTES)) + 1)


def index_of(folder: Folder) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    with np.load(io.BytesIO((folder / "index.npz").read_bytes())) as index:
        return index["offsets"], index["shapes"], index["labels"]


class Pack:
    """A reader of one pack, which maps a local file, or downloads byte ranges from a bucket."""

    def __init__(self, folder: Folder, checksums: Checksums | None) -> None:
        self._offsets, self._shapes, self.labels = index_of(folder)
        self._file: Any = folder / "samples.bin"
        self._checksums, self._mapped, self._array = checksums, None, None
        if isinstance(self._file, Path):
            content = mapped_file(self._file)
            self._mapped = MappedSamples(content, self._offsets[:-1], self._offsets[1:], self.labels, checksums)
            shape = self._shapes[0]
            if len(self._mapped.bytes) != self._offsets[-1]:
                raise DamagedCopy(RESIZED)
            if len(shape) == 3 and shape.prod() <= _SMALL_BYTES and (self._shapes == shape).all():
                self._array = self._mapped.bytes.reshape(-1, *shape)

    def items(self, indices: np.ndarray) -> Any:
        """Return the samples: small mapped images of one size as one array, and all else as a list of views."""
        if self._mapped and self._array is not None:
            self._mapped.check(indices)
            return self._array[indices]
        flat = self._mapped.items(indices) if self._mapped else self._download(indices)
        return [each.reshape(shape) for each, shape in zip(flat, self._shapes[indices].tolist(), strict=True)]

    def _download(self, indices: np.ndarray) -> list[np.ndarray]:
        spans = list(zip(self._offsets[indices].tolist(), self._offsets[indices + 1].tolist(), strict=True))
        with errors_as_damage():
            items = concurrently(lambda span: self._file.read_bytes(span[0], span[1] - span[0]), spans)
        if self._checksums:
            self._checksums.check(indices, items, self.labels[indices])
        return [np.frombuffer(item, np.uint8) for item in items]


class JoinedPack:
    """A reader that gathers a job's samples from the packs in a copy's parts."""

    def __init__(self, folder: Path, places: Places, plan: Plan) -> None:
        self._packs, self._places = [Pack(part, None) for part in parts_of(folder)], places
        self._checksums, self.labels = plan.checksums, plan.contents.labels

    def items(self, indices: np.ndarray) -> Any:
        """Return the samples in the same form as `Pack.items`."""
        if self._checksums and len(unchecked := self._checksums.unchecked(indices)):
            self._checksums.check(unchecked, self._gather(unchecked), self.labels[unchecked])
        return self._gather(indices)

    def _gather(self, indices: np.ndarray) -> Any:
        parts, rows = self._places.parts[indices], self._places.rows[indices]
        found = [self._packs[number].items(rows[parts == number]) for number in np.unique(parts).tolist()]
        if len(found) == 1:
            return found[0]
        back = np.argsort(np.argsort(parts, kind="stable"))
        if all(isinstance(each, np.ndarray) and each.shape[1:] == found[0].shape[1:] for each in found):
            return np.concatenate(found)[back]
        items = [item for each in found for item in each]
        return [items[place] for place in back.tolist()]


def open_pack(folder: Folder, plan: Plan) -> Pack | JoinedPack:
    with errors_as_damage():
        places = PackFormat().places_in(folder, plan.contents)
    return JoinedPack(folder, places, plan) if places and isinstance(folder, Path) else Pack(folder, plan.checksums)


def from_pack_or_source(plan: Plan, copy: Folder | None) -> Callable[[Task], PendingBatch]:
    """Return the function that makes a task's batch from a pack, or from the source if there is no copy."""
    batcher = batcher_for(plan)
    if copy is None:
        return batcher.from_source
    pack = open_pack(copy, plan)
    return lambda task: batcher(task, pack.items(task.indices), pack.labels[task.indices])
