"""A job as the user described it. Nothing here reads data."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from speedtune.identity.fingerprint import fingerprint, name_of
from speedtune.pipeline.default import DefaultPipeline
from speedtune.pipeline.readers import read_pipeline
from speedtune.pipeline.stages import Pipeline
from speedtune.sources.base import Form, Source, Transform
from speedtune.sources.options import LoaderOptions


@dataclass(frozen=True, eq=False)
class JobSpec:
    source: Source
    transform: Transform | None
    device: str

    @property
    def on_cuda(self) -> bool:
        return self.device.startswith("cuda")

    @property
    def loader_options(self) -> LoaderOptions:
        return self.source.loader_options

    @property
    def has_boxes(self) -> bool:
        return self.source.has_boxes

    @property
    def collate(self) -> Callable[[Any], Any] | None:
        """The user's `collate_fn`."""
        return self.loader_options.collate

    @property
    def _form(self) -> Form:
        return self.source.images.form if self.source.images else "tensor"

    @cached_property
    def pipeline(self) -> Pipeline:
        if isinstance(self.transform, DefaultPipeline):
            return self.transform.pipeline
        return read_pipeline(self.transform, self._form)

    def pipeline_identity(self) -> list[str]:
        targets = self.source.target_transform
        labels = [f"labels: {name_of(targets)} {fingerprint(targets)}"] if targets else []
        return self.pipeline.identity() + labels + self.loader_options.identity()

    @property
    def has_user_code(self) -> bool:
        """Whether making a batch takes code that speedtune does not know."""
        return self.source.images is None or bool(self.pipeline.unknown) or self.collate is not None

    @property
    def transforms_pairs(self) -> bool:
        """Whether the whole pipeline runs on each image with its boxes, which an unknown step may want to see."""
        return self.has_boxes and self.has_user_code
