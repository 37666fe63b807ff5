"""A job as the user described it, with what has been found out about its data."""

import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from speedtune.batches.contents import Contents
from speedtune.cache.budget import default_limit
from speedtune.cache.store import Cache
from speedtune.errors import UnsupportedError
from speedtune.pipeline.default import DefaultPipeline
from speedtune.pipeline.reading import read_pipeline
from speedtune.pipeline.stages import Pipeline, Stage
from speedtune.sources.base import SampleBound, Source, Survey, Transform
from speedtune.sources.options import LoaderOptions

_NO_IMAGES = Survey(np.zeros((0, 2), np.int64), np.zeros(0, bool))


@dataclass(frozen=True, eq=False)
class Job:
    """A source, transform and device. No method reads data: `planning/preparing.py` does, and returns a new job."""

    source: Source
    transform: Transform | None
    device: str
    cache: Cache
    max_disk: int | None = None
    full_count: int | None = None
    """In trials on a sample of a large dataset, this is the size of the whole dataset."""
    sample_bound: SampleBound | None = None
    survey: Survey | None = None
    snapshot: "Job | str | None" = None
    """For the user's Dataset with `convert=True`, this is the job on its snapshot, or why no snapshot could be made."""
    parent: "tuple[Job, np.ndarray] | Literal[False] | None" = None
    """A `Subset` that shares its parent's copies has the parent's job and its own rows here. False forbids that."""

    def updated(self, **changes: Any) -> "Job":
        """Return a copy that shares the cached properties, so `changes` must not affect the samples or pipeline."""
        twin = copy.copy(self)
        vars(twin).update(changes)
        return twin

    @property
    def options(self) -> LoaderOptions:
        return self.source.loader_options

    @cached_property
    def pipeline(self) -> Pipeline:
        return pipeline_of(self.source, self.transform)

    @property
    def has_unknown_steps(self) -> bool:
        """Return whether only running the user's code can tell what a batch looks like."""
        return self.source.images is None or bool(self.pipeline.rest) or self.options.collate is not None

    @property
    def scale(self) -> float:
        """Return how many times larger the whole dataset is than this job's sample of it."""
        return self.full_count / len(self.source) if self.full_count else 1.0

    def disk_budget(self) -> int:
        return default_limit(self.cache) if self.max_disk is None else self.max_disk

    def at(self, layout: str | None) -> "Job":
        """Return the job that a layout reads. Copies of the user's Dataset are made from its snapshot."""
        if layout in (None, "source") or not self.source.is_opaque:
            return self
        if not isinstance(self.snapshot, Job):
            raise UnsupportedError(self.source.why_no_copy or self.snapshot or "the Dataset has not been copied")
        return self.snapshot

    def contents(self, layout: str) -> Contents | None:
        """Describe the samples in a layout, or return None if they are opaque or have not been surveyed."""
        survey, pipeline = _NO_IMAGES if self.source.records else self.survey, self.pipeline
        if survey is not None and layout not in self._contents:
            fixed = Stage(pipeline.first.takes, pipeline.first.takes)
            # An unknown step may need the boxes. All steps then run on each image with its boxes, so none is stored.
            if layout == "decoded" and self.source.images and not (self.source.has_boxes and self.has_unknown_steps):
                fixed, pipeline = pipeline.split(np.unique(survey.sizes, axis=0))
            self._contents[layout] = Contents(self.source, layout, self.cache, survey, fixed, pipeline, self.scale)
        return self._contents.get(layout) if survey is not None else None

    @cached_property
    def _contents(self) -> dict[str, Contents]:
        return {}


def pipeline_of(source: Source, transform: Transform | None) -> Pipeline:
    """Parse the user's transform in its current state."""
    if isinstance(transform, DefaultPipeline):
        return transform.pipeline
    return read_pipeline(transform, source.images.form if source.images else "tensor", has_boxes=source.has_boxes)
