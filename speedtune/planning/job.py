"""A job as the user described it, with what has been found out about its data."""

import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from speedtune.batches.contents import Contents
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
    """Asking it never reads or copies data. `planning/preparing.py` does that, and returns a job that knows more."""

    source: Source
    transform: Transform | None
    device: str
    cache: Cache
    max_disk: int | None = None
    full_count: int | None = None
    """In trials on a sample of a large dataset, it is that dataset's size."""
    sample_bound: SampleBound | None = None
    survey: Survey | None = None
    snapshot: "Job | str | None" = None
    """For an own Dataset with `convert=True`, it is the job on one reading of that, or why none could be made."""
    parent: "tuple[Job, np.ndarray] | None" = None
    """For a `Subset` whose copies may be those of its whole dataset, it is the job on that, and the subset's rows."""

    def updated(self, **changes: Any) -> "Job":
        """Return it with changes that leave the samples and the pipeline as they are, and all that follows from them."""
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
        """It says whether it takes the user's code to tell what a batch looks like."""
        return self.source.images is None or bool(self.pipeline.rest) or self.options.collate is not None

    @property
    def scale(self) -> float:
        """The whole dataset is this many times larger."""
        return self.full_count / len(self.source) if self.full_count else 1.0

    def disk_budget(self) -> int:
        return self.cache.free_bytes() // 2 if self.max_disk is None else self.max_disk

    def at(self, layout: str | None) -> "Job":
        """Return the job that a layout reads. Copies of an own Dataset are made from its snapshot."""
        if layout in (None, "source") or not self.source.is_opaque:
            return self
        if not isinstance(self.snapshot, Job):
            raise UnsupportedError(self.source.why_no_copy or self.snapshot or "the Dataset has not been copied")
        return self.snapshot

    def contents(self, layout: str) -> Contents | None:
        """Return its samples in a layout, or None if they are opaque or have not been surveyed."""
        survey, pipeline = _NO_IMAGES if self.source.records else self.survey, self.pipeline
        if survey is not None and layout not in self._contents:
            fixed = Stage(pipeline.first.takes, pipeline.first.takes)
            # An unknown step may want to see the boxes, and then all steps run on each image with its boxes.
            if layout == "decoded" and self.source.images and not (self.source.has_boxes and self.has_unknown_steps):
                fixed, pipeline = pipeline.split(np.unique(survey.sizes, axis=0))
            self._contents[layout] = Contents(self.source, layout, self.cache, survey, fixed, pipeline, self.scale)
        return self._contents.get(layout) if survey is not None else None

    @cached_property
    def _contents(self) -> dict[str, Contents]:
        return {}


def pipeline_of(source: Source, transform: Transform | None) -> Pipeline:
    """Read the user's transform as it is now."""
    if isinstance(transform, DefaultPipeline):
        return transform.pipeline
    return read_pipeline(transform, source.images.form if source.images else "tensor", has_boxes=source.has_boxes)
