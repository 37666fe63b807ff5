"""The seam between a pipeline and what carries it out."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch

from speedtune.engines import floats
from speedtune.pipeline.readers import with_augmentations
from speedtune.pipeline.stages import Pipeline, ToFloat
from speedtune.sources.arrays import as_form
from speedtune.sources.base import Form, Pixels


class Engine(ABC):
    """All engines take the same random choices for a seed. None writes to the images that it is given."""

    name: ClassVar[str]
    module: ClassVar[str] = "numpy"
    """The package that it needs."""
    runs_user_code: ClassVar[bool] = False
    """Also for the steps that speedtune knows. Such an engine never runs in threads."""
    augments: ClassVar[bool] = False
    """Whether it takes `Rows`, and so colour, warps, filters, and the calls that the user's own steps make."""

    def load(self) -> None:  # noqa: B027
        """Import and compile. It is called before workers are forked."""

    def translate(self, pipeline: Pipeline) -> Pipeline:
        """With all the steps that it knows. The user's objects are read as they are now."""
        return with_augmentations(pipeline) if self.augments else pipeline

    @abstractmethod
    def run(
        self, pipeline: Pipeline, images: Pixels, seed: int, *, finish: bool, stack: bool = True
    ) -> tuple[Any, ToFloat | None]:
        """The collated images, and the conversion that they still need. With `finish` they need none.

        Without `stack` they come as a list of tensors, which may differ in size.
        """

    @abstractmethod
    def run_each(self, pipeline: Pipeline, images: Pixels, seed: int) -> list[Any]:
        """The images one by one, as the user's pipeline gives them."""

    def as_objects(self, images: Pixels, form: Form) -> list[Any]:
        """For the user's own steps."""
        return [as_form(image, form) for image in images]

    def to_float(self, images: torch.Tensor, to_float: ToFloat, out: torch.Tensor | None = None) -> torch.Tensor:
        """A channels-first uint8 batch on the CPU, as float32."""
        converted = floats.collate(images.numpy().transpose(0, 2, 3, 1), to_float)
        return converted if out is None else out.copy_(converted)
