"""What a library is asked to load."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from speedtune.data.cache import Cache
from speedtune.data.files import FileSource
from speedtune.data.opaque import OpaqueSource
from speedtune.data.source import ImageSource, Source, Survey, Transform
from speedtune.errors import UnsupportedError
from speedtune.fingerprint import fingerprint, name_of
from speedtune.transforms.read import read_pipeline
from speedtune.transforms.recipe import Recipe, Stage


@dataclass
class Job:
    source: Source
    transform: Transform | None
    device: str
    cache: Cache

    @property
    def on_cuda(self) -> bool:
        return self.device.startswith("cuda")

    @property
    def images(self) -> ImageSource:
        if not isinstance(self.source, ImageSource):
            raise UnsupportedError(self.why_not("decoded"))
        return self.source

    @property
    def files(self) -> FileSource:
        if not isinstance(self.source, FileSource):
            raise UnsupportedError(self.why_not("encoded"))
        return self.source

    @cached_property
    def recipe(self) -> Recipe:
        return read_pipeline(self.transform, self.source.form if isinstance(self.source, ImageSource) else "tensor")

    def pipeline_identity(self) -> list[str]:
        targets = self.source.target_transform
        return self.recipe.identity() + ([f"labels: {name_of(targets)} {fingerprint(targets)}"] if targets else [])

    @property
    def runs_user_code(self) -> bool:
        """Such code draws from global generators and may not be thread-safe, so it never runs in threads."""
        return isinstance(self.source, OpaqueSource) or bool(self.recipe.unknown)

    @cached_property
    def survey(self) -> Survey:
        return self.images.survey(self.cache)

    @cached_property
    def digest(self) -> str:
        return self.images.digest()

    @cached_property
    def _split(self) -> tuple[Stage, Recipe]:
        return self.recipe.split(np.unique(self.survey.sizes, axis=0))

    @property
    def applied_once(self) -> Stage:
        """The steps that a decoded copy has behind it."""
        return self._split[0]

    @cached_property
    def decoded_sizes(self) -> np.ndarray:
        return self.applied_once.sizes_after(self.survey.sizes)

    def recipe_for(self, layout: str | None) -> Recipe:
        """What is left to do to images read from this layout."""
        return self._split[1] if layout == "decoded" else self.recipe

    def sizes_in(self, layout: str | None) -> np.ndarray:
        return self.decoded_sizes if layout == "decoded" else self.survey.sizes

    def bytes_in(self, layout: str | None) -> np.ndarray:
        """How much each sample takes in this layout."""
        return self.decoded_sizes.prod(axis=1) * self.images.channels if layout == "decoded" else self.files.file_sizes

    @cached_property
    def output_sizes(self) -> np.ndarray:
        """The distinct heights and widths that the recipe's first stage gives."""
        return np.unique(self.recipe.first.sizes_after(np.unique(self.survey.sizes, axis=0)), axis=0)

    def why_not(self, layout: str) -> str | None:
        """Why no library can have this source in this layout."""
        if layout != "source" and isinstance(self.source, OpaqueSource):
            return f"it needs a copy, and the Dataset can only be read in place: {self.source.why}"
        if layout == "encoded" and not isinstance(self.source, FileSource):
            return "the source is pixels in memory, with no files to keep encoded"
        return None

    def why_not_native(self) -> str | None:
        """Why a library that runs no Python cannot run this pipeline."""
        if isinstance(self.source, OpaqueSource):
            return f"it cannot run the Dataset's code: {self.source.why}"
        if unknown := self.recipe.unknown:
            return f"it cannot run {', '.join(unknown)}, which only your own Python can"
        if self.recipe.first.gives == "pil":
            return "the transform does not end in a tensor"
        if len(self.output_sizes) > 1:
            return "the transform does not give images of one size"
        return None
