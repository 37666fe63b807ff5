"""One flat file of samples, mapped or read by ranges: the format of the libraries that have none of their own."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from speedtune.engines.numpy import SMALL_BYTES
from speedtune.errors import InputError
from speedtune.libraries.job import Job
from speedtune.libraries.protocol import Chunk, Folder, Format
from speedtune.system.s3 import concurrently


def raw_bytes(item: bytes | np.ndarray) -> bytes:
    return item if isinstance(item, bytes) else item.tobytes()


def checked(chunks: Iterator[Chunk], job: Job, layout: str) -> Iterator[Chunk]:
    """For a format that finds its samples by the lengths that the job gives."""
    lengths = job.bytes_in(layout)
    for chunk in chunks:
        found = [len(item) if isinstance(item, bytes) else item.nbytes for item in chunk.items]
        if found != lengths[chunk.indices].tolist():
            raise InputError(f"{job.source.label} changed while it was being converted. Try again.")
        yield chunk


class PackFormat(Format):
    name = "pack"

    def resume(self, folder: Path, job: Job, layout: str) -> int:
        ends = np.cumsum(job.bytes_in(layout))
        with (folder / "samples.bin").open("ab") as file:
            done = int(np.searchsorted(ends, file.tell(), "right"))
            file.truncate(ends[done - 1] if done else 0)
        return done

    def write(self, folder: Path, job: Job, layout: str, chunks: Iterator[Chunk]) -> None:
        lengths = job.bytes_in(layout)
        with (folder / "samples.bin").open("ab") as file:
            for chunk in checked(chunks, job, layout):
                file.writelines(map(raw_bytes, chunk.items))
        shapes = np.full((len(lengths), 1), -1, np.int32)
        if job.holds_pixels(layout):
            shapes = np.column_stack([job.decoded_sizes, np.full(len(lengths), job.images.channels)]).astype(np.int32)
        labels = job.readable.labels
        np.savez(folder / "index.npz", offsets=np.cumsum(np.insert(lengths, 0, 0)), shapes=shapes, labels=labels)


class Pack:
    def __init__(self, folder: Folder) -> None:
        with np.load(io.BytesIO((folder / "index.npz").read_bytes())) as index:
            self._offsets, self._shapes, self.labels = index["offsets"], index["shapes"], index["labels"]
        self._file: Any = folder / "samples.bin"
        self._bytes = self._array = None
        if isinstance(self._file, Path):
            self._bytes = np.asarray(np.memmap(self._file, np.uint8, "r"))
            shape = self._shapes[0]
            if len(shape) == 3 and shape.prod() <= SMALL_BYTES and (self._shapes == shape).all():
                self._array = self._bytes.reshape(-1, *shape)

    def items(self, indices: np.ndarray) -> Any:
        """Small images of one size come as one array, and all else as views of the file."""
        if self._array is not None:
            return self._array[indices]
        spans = list(zip(self._offsets[indices].tolist(), self._offsets[indices + 1].tolist(), strict=True))
        if self._bytes is None:
            flat = concurrently(self._fetch, spans)
        else:
            flat = [self._bytes[start:stop] for start, stop in spans]
        return [each.reshape(shape) for each, shape in zip(flat, self._shapes[indices].tolist(), strict=True)]

    def _fetch(self, span: tuple[int, int]) -> np.ndarray:
        return np.frombuffer(self._file.read_bytes(span[0], span[1] - span[0]), np.uint8)
