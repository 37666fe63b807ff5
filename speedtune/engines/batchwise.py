"""Run a pipeline on a batch."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import default_collate

from speedtune.engines.floats import collate
from speedtune.engines.numpy import apply_program, same_shape, sizes_of
from speedtune.pipeline.stages import Pipeline, Python, Stage, ToFloat
from speedtune.sources.arrays import as_form
from speedtune.sources.base import Form, Pixels, Transform
from speedtune.system import vision
from speedtune.system.seeding import seeded


def run_pipeline(pipeline: Pipeline, images: Pixels, seed: int, *, finish: bool) -> tuple[Any, ToFloat | None]:
    """The collated images, and the conversion that they still need. With `finish` they need none."""
    stage, images, objects = _run(pipeline, images, seed)
    if stage is None or stage.gives == "pil":  # for PIL images, this raises what DataLoader would
        return default_collate(objects if stage is None else _to_objects(images, stage)), None
    if finish:
        return collate(images, stage.to_float), None
    return collate(images, None), stage.to_float


def run_each(pipeline: Pipeline, images: Pixels, seed: int) -> list[Any]:
    """The images one by one, as the user's pipeline gives them."""
    stage, images, objects = _run(pipeline, images, seed)
    return objects if stage is None else _to_objects(images, stage)


def _run(pipeline: Pipeline, images: Pixels, seed: int) -> tuple[Stage | None, Pixels, list[Any]]:
    """The last stage and its pixels, or no stage and the objects that the user's code gave."""
    stage: Stage | None = pipeline.first
    images = run_stage(pipeline.first, images, seed)
    objects: list[Any] = []
    for place, part in enumerate(pipeline.rest, 1):
        if stage is not None:
            objects, stage = _to_objects(images, stage), None
        if isinstance(part, Stage) and have_form(objects, part.takes):
            images, stage = run_stage(part, [_to_pixels(each) for each in objects], seed + place), part
        else:
            objects = run_python(part, objects, seed + place)
    return stage, images, objects


def run_stage(stage: Stage, images: Pixels, seed: int) -> Pixels:
    return apply_program(images, stage.program(sizes_of(images), seed))


def run_python(part: Stage | Python, objects: Iterable[Any], seed: int) -> list[Any]:
    originals: Sequence[Transform] = part.originals if isinstance(part, Python) else [o for o, _ in part.originals]
    results = []
    with seeded(seed):
        for each in objects:
            for original in originals:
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


def _to_objects(images: Pixels, stage: Stage) -> list[Any]:
    if stage.to_float is None:
        return [as_form(image, stage.gives) for image in images]
    batches = [images] if same_shape(images) else [[image] for image in images]
    tensors = [tensor for batch in batches for tensor in collate(batch, stage.to_float)]
    return [vision.tv_tensors.Image(tensor) for tensor in tensors] if stage.gives == "image" else tensors
