"""Describe a job's samples in one layout. A copy stores exactly these contents, whatever its format."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from speedtune.cache.store import Cache
from speedtune.pipeline.stages import Pipeline, Stage
from speedtune.sources.arrays import as_form, as_pixels
from speedtune.sources.base import Pixels, Survey


class Chunk(NamedTuple):
    """Some samples in their stored form: arrays if the contents are pixels, and otherwise bytes."""

    indices: np.ndarray
    items: Sequence[bytes] | Pixels
    labels: np.ndarray


@dataclass(frozen=True, eq=False)
class Contents:
    """A job's samples in one layout: image files, pixels, or records (whole samples as bytes; `survey` is empty)."""

    source: Any
    layout: str
    cache: Cache
    survey: Survey
    fixed: Stage
    """These steps have been applied to the stored pixels."""
    rest: Pipeline
    """These steps remain to be run in each epoch."""
    scale: float = 1.0
    """In a trial on a sample, the whole dataset is this many times larger."""

    def __len__(self) -> int:
        return len(self.source)

    @property
    def labels(self) -> np.ndarray:
        return self.source.labels

    @property
    def holds_records(self) -> bool:
        return not len(self.survey.sizes)

    @property
    def holds_pixels(self) -> bool:
        return self.layout == "decoded" and not self.holds_records

    @property
    def channels(self) -> int:
        return self.source.channels

    @cached_property
    def sizes(self) -> np.ndarray:
        """Return each stored image's height and width."""
        return self.fixed.sizes_after(self.survey.sizes)

    @cached_property
    def output_sizes(self) -> np.ndarray:
        """Return the distinct image sizes after the pipeline's leading recognised steps."""
        return np.unique(self.rest.first.sizes_after(np.unique(self.sizes, axis=0)), axis=0)

    @property
    def lengths(self) -> np.ndarray:
        """Return each sample's size in bytes."""
        return self.sizes.prod(axis=1) * self.channels if self.holds_pixels else self.source.file_sizes

    @property
    def is_clipped(self) -> bool:
        """Return whether 16-bit images are clipped to 8 bits, as `ImageFolder` does, rather than scaled."""
        return self.survey.has_16_bit and not self.source.scale_16_bit

    @cached_property
    def digest(self) -> str:
        """Return a hash that changes when any sample or label does, and only then."""
        if (checksums := self.survey.checksums) is None:
            return self.source.content_digest(self.cache)
        return hashlib.sha256(checksums.tobytes() + self.labels.tobytes() + bytes([self.is_clipped])).hexdigest()

    @cached_property
    def sample_keys(self) -> np.ndarray | None:
        """Return keys that are equal only for equal images. A trial's sample gets None, so its copy is not shared."""
        if self.scale != 1:
            return None
        return self.source.sample_keys() if self.survey.checksums is None else self.survey.checksums

    def part(self, indices: np.ndarray) -> "Contents":
        survey = self.survey if self.holds_records else self.survey.take(indices)
        return replace(self, source=self.source.take(indices), survey=survey)

    def read(self, indices: np.ndarray) -> Chunk:
        """Read these samples from the source. The fixed steps run as the user's own objects, so no engine is needed."""
        items = self.source.pixels(indices) if self.holds_pixels else self.source.read(indices)
        return Chunk(indices, list(map(self._after_fixed, items)) if self.fixed.ops else items, self.labels[indices])

    def shaped(self, indices: np.ndarray, items: Any) -> Any:
        """Convert these samples' stored bytes to the form that a `Chunk` holds."""
        if not self.holds_pixels:
            return items
        sizes = self.sizes[indices].tolist()
        return [np.frombuffer(item, np.uint8).reshape(*size, -1) for item, size in zip(items, sizes, strict=True)]

    def _after_fixed(self, pixels: np.ndarray) -> np.ndarray:
        image = as_form(pixels, self.fixed.takes)
        for step in self.fixed.steps:
            image = step(image)
        return as_pixels(image)
