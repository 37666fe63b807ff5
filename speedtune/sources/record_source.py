"""Samples of any schema, each stored whole as one record of bytes."""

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
    """This maps the class names in the records to their classes."""

    @property
    def records(self) -> Self:
        return self

    @property
    @abstractmethod
    def file_sizes(self) -> np.ndarray:
        """The array holds each record's length in bytes."""

    @abstractmethod
    def read(self, indices: np.ndarray) -> list[bytes]:
        """Return these samples' records, in the format of `samples.records.pack`."""

    def samples(self, indices: np.ndarray) -> list[Any]:
        return [unpack(record, self.containers) for record in self.read(indices)]
