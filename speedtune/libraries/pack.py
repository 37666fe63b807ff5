"""One flat, memory-mapped file of samples: the format of the libraries that have none of their own."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from speedtune.libraries.job import Job
from speedtune.libraries.protocol import Chunk, Format
from speedtune.transforms.pixels import SMALL_BYTES


def raw_bytes(item: bytes | np.ndarray) -> bytes:
    return item if isinstance(item, bytes) else item.tobytes()


class PackFormat(Format):
    name = "pack"

    def write(self, folder: Path, job: Job, layout: str, chunks: Iterator[Chunk]) -> None:
        lengths, shapes, labels = [0], [], []
        with (folder / "samples.bin").open("wb") as file:
            for chunk in chunks:
                lengths += [file.write(raw_bytes(item)) for item in chunk.items]
                shapes.append(np.array([getattr(item, "shape", (-1,)) for item in chunk.items], np.int32))
                labels.append(chunk.labels)
        np.savez(
            folder / "index.npz",
            offsets=np.cumsum(lengths),
            shapes=np.concatenate(shapes),
            labels=np.concatenate(labels),
        )


class Pack:
    def __init__(self, folder: Path) -> None:
        with np.load(folder / "index.npz") as index:
            self._offsets, self._shapes, self.labels = index["offsets"], index["shapes"], index["labels"]
        self._bytes = np.asarray(np.memmap(folder / "samples.bin", np.uint8, "r"))
        shape = self._shapes[0]
        gather = len(shape) == 3 and shape.prod() <= SMALL_BYTES and (self._shapes == shape).all()
        self._array = self._bytes.reshape(-1, *shape) if gather else None

    def items(self, indices: np.ndarray) -> Any:
        """Small images of one size come as one array, and all else as views of the file."""
        if self._array is not None:
            return self._array[indices]
        spans = zip(self._offsets[indices].tolist(), self._offsets[indices + 1].tolist(), strict=True)
        shapes = self._shapes[indices].tolist()
        return [self._bytes[start:stop].reshape(shape) for (start, stop), shape in zip(spans, shapes, strict=True)]
