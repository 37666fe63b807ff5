"""What the engines that work on whole batches share: known stages as programs, with the user's own code between."""

from abc import abstractmethod
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.utils.data import default_collate

from speedtune.engines.protocol import Engine
from speedtune.engines.undecoded import Undecoded
from speedtune.errors import InputError
from speedtune.pipeline.program import Program, erases, sizes_after
from speedtune.pipeline.stages import Pipeline, Python, Stage, ToFloat
from speedtune.sources.base import Form, Pixels
from speedtune.system import vision
from speedtune.system.seeding import seeded


class Drawn(NamedTuple):
    """A stage with its choices made, and not yet run. What follows it decides in which form it is written."""

    stage: Stage
    images: Pixels
    program: Program
    sizes: np.ndarray
    """Each result's height and width."""

    @classmethod
    def of(cls, stage: Stage, images: Pixels | Undecoded, seed: int, before: Program | None = None) -> "Drawn":
        """`before` is what the images still owe."""
        if isinstance(images, Undecoded):
            program = stage.program(images.sizes, seed)
            return cls(stage, *images.decoded_for(program), sizes_after(program, images.sizes))
        sizes = sizes_after(before or [], shapes_of(images)[:, :2])
        program = stage.program(sizes, seed)
        return cls(stage, images, (before or []) + program, sizes_after(program, sizes))

    @property
    def is_uniform(self) -> bool:
        return bool((self.sizes == self.sizes[0]).all())


class BatchEngine(Engine):
    @abstractmethod
    def apply(self, images: Pixels, program: Program) -> Pixels:
        """The images after the program, as uint8 with channels last. They may be views of `images`."""

    @abstractmethod
    def render(self, images: Pixels, program: Program, to_float: ToFloat | None, *, stack: bool) -> Any:
        """The same with channels first, in new memory: one tensor if `stack`, else a list of them."""

    def run(
        self, pipeline: Pipeline, images: Pixels, seed: int, *, finish: bool, stack: bool = True
    ) -> tuple[Any, ToFloat | None]:
        last = self._up_to_the_last_stage(pipeline, images, seed)
        if isinstance(last, list) or last.stage.gives == "pil":  # for PIL images, this raises what DataLoader would
            return (default_collate if stack else list)(self._objects(last)), None
        if stack and not last.is_uniform:
            sizes = " and ".join(f"{height}x{width}" for height, width in np.unique(last.sizes, axis=0)[:2])
            raise InputError(
                f"Images of {sizes} cannot share a batch. End the transform with a crop or a fixed resize."
            )
        now, later = (last.stage.to_float, None) if finish or erases(last.program) else (None, last.stage.to_float)
        return self.render(last.images, last.program, now, stack=stack), later

    def run_each(self, pipeline: Pipeline, images: Pixels, seed: int) -> list[Any]:
        return self._objects(self._up_to_the_last_stage(pipeline, images, seed))

    def _up_to_the_last_stage(self, pipeline: Pipeline, images: Pixels, seed: int) -> Drawn | list[Any]:
        """Or, where the user's code comes last, the objects that it gave."""
        last: Drawn | list[Any] = Drawn.of(pipeline.first, images, seed)
        for place, part in enumerate(pipeline.rest, 1):
            objects = self._objects(last)
            drawn = self.taken_back(part, objects, seed + place) if isinstance(part, Stage) else None
            last = drawn or run_python(part, objects, seed + place)
        return last

    def taken_back(self, stage: Stage, objects: list[Any], seed: int) -> Drawn | None:
        """From those steps. None unless they are what the stage was read for."""
        return Drawn.of(stage, list(map(_to_pixels, objects)), seed) if have_form(objects, stage.takes) else None

    def channels_last(self, planes: np.ndarray) -> np.ndarray:
        """In new memory."""
        return planes.transpose(1, 2, 0).copy()

    def _objects(self, drawn: Drawn | list[Any]) -> list[Any]:
        if isinstance(drawn, list):
            return drawn
        stage = drawn.stage
        if stage.to_float is None:
            return self.as_objects(self.apply(drawn.images, drawn.program), stage.gives)
        tensors = list(self.render(drawn.images, drawn.program, stage.to_float, stack=drawn.is_uniform))
        return [vision.tv_tensors.Image(tensor) for tensor in tensors] if stage.gives == "image" else tensors


def shapes_of(images: Pixels) -> np.ndarray:
    """A row an image: height, width and channels."""
    if isinstance(images, np.ndarray):
        return np.full((len(images), 3), images.shape[1:], np.int64)
    return np.array([image.shape for image in images], np.int64)


def run_python(part: Stage | Python, objects: Iterable[Any], seed: int) -> list[Any]:
    results = []
    with seeded(seed):
        for each in objects:
            for original in part.steps:
                each = original(each)
            results.append(each)
    return results


def have_form(objects: list[Any], form: Form) -> bool:
    """Whether these are uint8 images of the type that a stage was read for."""
    if form == "pil":
        return {each.mode if isinstance(each, Image.Image) else None for each in objects} in ({"RGB"}, {"L"})
    kind = vision.tv_tensors.Image if form == "image" else torch.Tensor
    return all(
        type(each) is kind and each.dtype == torch.uint8 and each.ndim == 3 and len(each) in (1, 3) for each in objects
    )


def _to_pixels(image: Any) -> np.ndarray:
    return image.numpy().transpose(1, 2, 0) if isinstance(image, torch.Tensor) else np.atleast_3d(image)
