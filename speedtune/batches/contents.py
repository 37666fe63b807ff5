"""What a job's samples are in one layout. A copy holds just this, whatever its format."""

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
    """Some samples as they are stored: arrays where the contents hold pixels, and otherwise bytes."""

    indices: np.ndarray
    items: Sequence[bytes] | Pixels
    labels: np.ndarray


@dataclass(frozen=True, eq=False)
class Contents:
    """It describes images, as files or as pixels, or else records, which are whole samples as bytes."""

    source: Any
    layout: str
    cache: Cache
    survey: Survey
    """For records it is empty."""
    fixed: Stage
    """These steps have been applied to the stored pixels."""
    rest: Pipeline
    """These are left to do in each epoch."""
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
        """It has each stored image's height and width."""
        return self.fixed.sizes_after(self.survey.sizes)

    @cached_property
    def output_sizes(self) -> np.ndarray:
        """It has the distinct sizes that the known steps at the start of the pipeline give."""
        return np.unique(self.rest.first.sizes_after(np.unique(self.sizes, axis=0)), axis=0)

    @property
    def lengths(self) -> np.ndarray:
        """It has the bytes that each sample takes."""
        return self.sizes.prod(axis=1) * self.channels if self.holds_pixels else self.source.file_sizes

    @property
    def is_clipped(self) -> bool:
        """It says whether 16-bit images lose their high levels, as in an `ImageFolder`."""
        return self.survey.has_16_bit and not self.source.scale_16_bit

    @cached_property
    def digest(self) -> str:
        """It changes with any sample or label, and with nothing else."""
        if (checksums := self.survey.checksums) is None:
            return self.source.content_digest(self.cache)
        return hashlib.sha256(checksums.tobytes() + self.labels.tobytes() + bytes([self.is_clipped])).hexdigest()

    @cached_property
    def sample_keys(self) -> np.ndarray | None:
        """Equal keys mean equal images. A trial's sample has none, so that its copy stands alone."""
        if self.scale != 1:
            return None
        return self.source.sample_keys() if self.survey.checksums is None else self.survey.checksums

    def part(self, indices: np.ndarray) -> "Contents":
        survey = self.survey if self.holds_records else self.survey.take(indices)
        return replace(self, source=self.source.take(indices), survey=survey)

    def read(self, indices: np.ndarray) -> Chunk:
        """Make these samples from the source. The fixed steps are the user's own objects, so no engine is needed."""
        items = self.source.pixels(indices) if self.holds_pixels else self.source.read(indices)
        return Chunk(indices, list(map(self._after_fixed, items)) if self.fixed.ops else items, self.labels[indices])

    def shaped(self, indices: np.ndarray, items: Any) -> Any:
        """Return these samples' stored bytes as a `Chunk` holds them."""
        if not self.holds_pixels:
            return items
        sizes = self.sizes[indices].tolist()
        return [np.frombuffer(item, np.uint8).reshape(*size, -1) for item, size in zip(items, sizes, strict=True)]

    def _after_fixed(self, pixels: np.ndarray) -> np.ndarray:
        image = as_form(pixels, self.fixed.takes)
        for step in self.fixed.steps:
            image = step(image)
        return as_pixels(image)
