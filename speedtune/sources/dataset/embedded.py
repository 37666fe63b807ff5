"""Image files that a dataset takes out of something else, such as an Arrow table, a zip archive or LMDB."""

import copy
import hashlib
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np
from xxhash import xxh3_64_intdigest

from speedtune.errors import InputError
from speedtune.sources.encoded import EncodedSource


class Content(NamedTuple):
    size: int
    checksum: int

    @classmethod
    def of(cls, file: bytes) -> "Content":
        return cls(len(file), xxh3_64_intdigest(file))


class EmbeddedSource(EncodedSource):
    scale_16_bit = False

    def __init__(
        self, files_of: Callable[[list[int]], list[bytes]], contents: Sequence[Content], labels: np.ndarray
    ) -> None:
        """`files_of` asks the dataset for the files at some of its indices."""
        self._files_of, self._rows, self.labels = files_of, np.arange(len(labels)), labels
        self._contents = np.array(contents, np.uint64)

    @property
    def file_sizes(self) -> np.ndarray:
        return self._contents[:, 0].astype(np.int64)

    def place(self, index: int) -> Content:
        return Content(*self._contents[index].tolist())

    def path(self, index: int) -> str:
        return f"at index {self._rows[index]} of {self.label}"

    def read(self, indices: np.ndarray) -> list[bytes]:
        files = self._files_of(self._rows[indices].tolist())
        for index, file in zip(indices.tolist(), files, strict=True):
            if Content.of(file) != self.place(index):
                raise InputError(f"The image {self.path(index)} has changed while it was being copied.")
        return files

    def stamps(self) -> np.ndarray:
        return self._contents[:, 1].copy()

    def digest(self) -> str:
        return hashlib.sha256(self._contents.tobytes() + self.labels.tobytes()).hexdigest()

    def take(self, indices: np.ndarray) -> Self:
        part = copy.copy(self)
        part._rows, part._contents, part.labels = self._rows[indices], self._contents[indices], self.labels[indices]
        return part
