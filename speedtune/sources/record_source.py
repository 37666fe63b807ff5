"""Samples of any schema, each kept whole as one record of bytes."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from speedtune.samples.records import unpack
from speedtune.samples.tree import BUILT_IN
from speedtune.sources.base import ReadableSource


class RecordSource(ReadableSource):
    why = "its samples are not uint8 images with a whole number as the label"
    containers: Mapping[str, type] = BUILT_IN
    """The classes that its records name."""

    @property
    def records(self) -> Self:
        return self

    @property
    @abstractmethod
    def file_sizes(self) -> np.ndarray:
        """Each record's length."""

    @abstractmethod
    def read(self, indices: np.ndarray) -> list[bytes]:
        """As `samples.records.pack` gives them."""

    def samples(self, indices: np.ndarray) -> list[Any]:
        return [unpack(record, self.containers) for record in self.read(indices)]
