"""What a library is asked to load."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from speedtune.cache.store import Cache
from speedtune.engines.boxes import as_lists
from speedtune.errors import UnsupportedError
from speedtune.identity.fingerprint import fingerprint, generators_in, name_of
from speedtune.pipeline.default import DefaultPipeline
from speedtune.pipeline.readers.torchvision import read_pipeline
from speedtune.pipeline.stages import Pipeline, Stage
from speedtune.sources.base import ImageSource, SampleBound, Source, Survey, Transform
from speedtune.sources.coco import CocoSource
from speedtune.sources.dataset.frozen import FrozenSamples, freeze
from speedtune.sources.dataset.opaque import OpaqueSource, StreamSource
from speedtune.sources.encoded import EncodedSource
from speedtune.sources.options import LoaderOptions
from speedtune.system import deadline


@dataclass
class Job:
    source: Source
    transform: Transform | None
    device: str
    cache: Cache
    max_disk: int | None = None
    full_count: int | None = None
    """In trials on a sample of a large dataset: that dataset's size."""
    sample_bound: SampleBound | None = None

    @property
    def on_cuda(self) -> bool:
        return self.device.startswith("cuda")

    @property
    def loader_options(self) -> LoaderOptions:
        return self.source.loader_options

    @property
    def pins_for_the_user(self) -> bool:
        """Their loader pinned its batches, and their own code sends those to the GPU."""
        return self.loader_options.pin_memory and not self.on_cuda and torch.cuda.is_available()

    @property
    def images(self) -> ImageSource:
        if not isinstance(self.source, ImageSource):
            raise UnsupportedError(self.why_not_native())
        return self.source

    @property
    def files(self) -> EncodedSource:
        if not isinstance(self.source, EncodedSource):
            raise UnsupportedError(self.why_not("encoded"))
        return self.source

    @property
    def has_boxes(self) -> bool:
        return isinstance(self.source, CocoSource)

    @cached_property
    def collate(self) -> Callable[[Any], Any] | None:
        """What makes a batch of a list of samples, where that is not torch's default."""
        return self.loader_options.collate or (as_lists if getattr(self.source, "detection", False) else None)

    @cached_property
    def pipeline(self) -> Pipeline:
        if isinstance(self.transform, DefaultPipeline):
            return self.transform.pipeline
        return read_pipeline(self.transform, self.source.form if isinstance(self.source, ImageSource) else "tensor")

    def pipeline_identity(self) -> list[str]:
        targets = self.source.target_transform
        labels = [f"labels: {name_of(targets)} {fingerprint(targets)}"] if targets else []
        return self.pipeline.identity() + labels + self.loader_options.identity()

    @property
    def runs_user_code(self) -> bool:
        """Such code draws from global generators and may not be thread-safe, so it never runs in threads."""
        return not isinstance(self.source, ImageSource) or bool(self.pipeline.unknown) or self.collate is not None

    @cached_property
    def own_generators(self) -> list[Any]:
        dataset = self.source.dataset if isinstance(self.source, OpaqueSource) else None
        return generators_in([dataset, self.transform, self.collate]) if self.runs_user_code else []

    @property
    def transforms_pairs(self) -> bool:
        """Whether the whole pipeline runs on each image with its boxes, which an unknown step may want to see."""
        return self.has_boxes and self.runs_user_code

    def part(self, indices: np.ndarray) -> "Job":
        """The same job on some of its samples, with the same steps applied at conversion if those are settled."""
        part = replace(self, source=self.source.take(indices))  # type: ignore[attr-defined]
        vars(part).update({name: value for name, value in vars(self).items() if name == "_split"})
        return part

    @property
    def scale(self) -> float:
        """How many times larger the whole dataset is."""
        return (self.full_count or 1) / len(self.source) if self.full_count else 1.0

    def at(self, layout: str | None) -> "Job":
        """The job as a library sees it in this layout. Copies of an opaque dataset hold its frozen samples."""
        if layout in (None, "source") or not isinstance(self.source, OpaqueSource):
            return self
        if isinstance(self._frozen, str):
            raise UnsupportedError(self._frozen)
        return self._frozen

    @property
    def is_frozen(self) -> bool:
        return isinstance(vars(self).get("_frozen"), Job)

    @cached_property
    def _frozen(self) -> "Job | str":
        source = self.source
        assert isinstance(source, OpaqueSource)
        if isinstance(source, StreamSource) or source.count is None or not self.loader_options.batched:
            return f"it needs a copy, and the Dataset can only be read in place: {source.why}"
        if not source.key_options.get("convert"):
            return (
                f"it needs a copy, and the Dataset can only be read in place: {source.why}. "
                "convert=True copies it, and freezes any augmentation inside it"
            )
        try:
            with deadline.limited(deadline.left() / 3):
                job = replace(self, source=freeze(source, self.cache, self.max_disk, self.sample_bound))
        except deadline.OutOfTime:
            return "copying the Dataset would take too much of the timeout"
        except UnsupportedError as error:
            return str(error)
        job.collate = self.collate
        return job

    @cached_property
    def survey(self) -> Survey:
        return self.images.survey(self.cache)

    @cached_property
    def digest(self) -> str:
        source = self.source if isinstance(self.source, FrozenSamples) else self.images
        if isinstance(source, EncodedSource) and not source.scale_16_bit and not self.survey.has_16_bit:
            source = copy.copy(source)
            source.scale_16_bit = True  # it changes no pixel, so a dataset shares the copies of its folder
        return source.digest()

    @cached_property
    def _split(self) -> tuple[Stage, Pipeline]:
        if self.transforms_pairs or not isinstance(self.source, ImageSource):
            return Stage(self.pipeline.first.takes, self.pipeline.first.takes), self.pipeline
        return self.pipeline.split(np.unique(self.survey.sizes, axis=0))

    @property
    def applied_once(self) -> Stage:
        """The steps that a decoded copy has behind it."""
        return self._split[0]

    @cached_property
    def decoded_sizes(self) -> np.ndarray:
        return self.applied_once.sizes_after(self.survey.sizes)

    def pipeline_for(self, layout: str | None) -> Pipeline:
        """What is left to do to images read from this layout."""
        return self._split[1] if layout == "decoded" else self.pipeline

    def sizes_in(self, layout: str | None) -> np.ndarray:
        return self.decoded_sizes if layout == "decoded" else self.survey.sizes

    def holds_pixels(self, layout: str | None) -> bool:
        """Whether a sample in this layout is an array. If not, it is bytes."""
        return layout == "decoded" and isinstance(self.source, ImageSource)

    def bytes_in(self, layout: str | None) -> np.ndarray:
        """How much each sample takes in this layout."""
        if self.holds_pixels(layout):
            return self.decoded_sizes.prod(axis=1) * self.images.channels
        return (self.source if isinstance(self.source, FrozenSamples) else self.files).file_sizes

    @cached_property
    def output_sizes(self) -> np.ndarray:
        """The distinct heights and widths that the pipeline's first stage gives."""
        return np.unique(self.pipeline.first.sizes_after(np.unique(self.survey.sizes, axis=0)), axis=0)

    def why_not(self, layout: str) -> str | None:
        """Why no library can have this source in this layout."""
        if layout != "source" and isinstance(self.source, OpaqueSource) and isinstance(self._frozen, str):
            return self._frozen
        if layout == "encoded" and not isinstance(self.source, EncodedSource):
            return "the source is pixels in memory, with no files to keep encoded"
        return None

    def why_not_native(self) -> str | None:
        """Why a library that runs no Python cannot run this pipeline."""
        if isinstance(self.source, OpaqueSource):
            return f"it cannot run the Dataset's code: {self.source.why}"
        if isinstance(self.source, FrozenSamples):
            return self.source.why
        if unknown := [*self.pipeline.unknown, *(["your collate_fn"] if self.collate else [])]:
            return f"it cannot run {', '.join(unknown)}, which only your own Python can"
        if self.loader_options.batch_sampler is not None:
            return "its batches have one size, and your batch_sampler's may not"
        if self.pipeline.first.gives == "pil":
            return "the transform does not end in a tensor"
        if len(self.output_sizes) > 1:
            return "it stacks a batch, and the transform does not give images of one size"
        return None
