"""Images that are stored as the bytes of image files, wherever those lie."""

import io
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from PIL import Image

from speedtune.cache.store import Cache
from speedtune.errors import InputError
from speedtune.sources.base import ImageSource, Survey
from speedtune.sources.decode import UNREADABLE, decode, open_rgb
from speedtune.sources.inspection import DEEP, PLAIN_JPEG, inspect_images, list_problems, problems_in, why_unreadable


class EncodedSource(ImageSource):
    """A source that reads each image's encoded bytes, and decodes them to RGB."""

    scale_16_bit: bool = True

    @property
    def files(self) -> Self:
        return self

    @property
    @abstractmethod
    def file_sizes(self) -> np.ndarray: ...

    @abstractmethod
    def path(self, index: int) -> str:
        """Return a sample's location, for use in messages."""

    @abstractmethod
    def read(self, indices: np.ndarray) -> list[bytes]: ...

    @abstractmethod
    def stamps(self) -> np.ndarray:
        """Return a uint64 per sample, which changes with its location or its bytes."""

    def load(self, index: int) -> Image.Image:
        try:
            return open_rgb(io.BytesIO(self.read(np.array([index]))[0]), self.scale_16_bit)
        except UNREADABLE as error:
            raise InputError(f"Cannot read the image {self.path(index)}: {why_unreadable(error)}") from None

    def pixels(self, indices: np.ndarray) -> list[np.ndarray]:
        return self.decode(indices, self.read(indices))

    def decode(self, indices: np.ndarray, files: Sequence[Any]) -> list[np.ndarray]:
        """Decode these samples' bytes, wherever they were read from. An error names the file that they came from."""
        try:
            return [decode(file, self.scale_16_bit) for file in files]
        except UNREADABLE:
            for index in indices.tolist():
                self.load(index)
            raise

    def identity(self) -> dict[str, Any]:
        return {
            "kind": "files",
            "count": len(self),
            "classes": len(np.unique(self.labels)),
            "bytes": int(self.file_sizes.sum()),
            "largest": int(self.file_sizes.max()),
        }

    @property
    def is_large(self) -> bool:
        return len(self) > 75_000 or self.file_sizes.sum() > 2_000_000_000

    def problems(self, cache: Cache) -> dict[int, str]:
        return problems_in(self, inspect_images(self, cache))

    def survey(self, cache: Cache) -> Survey:
        table = inspect_images(self, cache)
        if problems := problems_in(self, table):
            raise InputError(
                f"{list_problems(problems, 'cannot be read as an image')}\n"
                "Repair or remove them, or leave them out with skip_bad=True (--skip-bad)."
            )
        kinds = table[:, 2]
        return Survey(table[:, :2].copy(), kinds == PLAIN_JPEG, DEEP in kinds, table[:, 3].astype(np.uint64))
