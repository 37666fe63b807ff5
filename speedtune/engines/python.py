"""The user's own transform objects, made to take the random choices that a pipeline takes for the same seed.

It is slow, and is the reference that the other engines and the libraries are checked against.
"""

import copy
from typing import Any

import numpy as np
from torch.utils.data import default_collate

from speedtune.engines.batchwise import have_form, run_python
from speedtune.engines.boxes import Target, joint, plain_tensor, tidy, twin
from speedtune.engines.protocol import Engine
from speedtune.pipeline.ops import Op, RandomCrop
from speedtune.pipeline.program import Instruction, Mirror, Program, Window
from speedtune.pipeline.stages import Pipeline, Stage, ToFloat
from speedtune.sources.arrays import as_form
from speedtune.sources.base import Pixels
from speedtune.system import vision
from speedtune.system.seeding import seeded
from speedtune.system.vision import get_size


class PythonEngine(Engine):
    name = "python"
    runs_user_code = True

    def run(
        self, pipeline: Pipeline, images: Pixels, seed: int, *, finish: bool, stack: bool = True
    ) -> tuple[Any, ToFloat | None]:
        objects = self.run_each(pipeline, images, seed)
        return default_collate(objects) if stack else list(map(plain_tensor, objects)), None

    def run_each(self, pipeline: Pipeline, images: Pixels, seed: int) -> list[Any]:
        with seeded(seed):  # a forced step still draws, and must leave the caller's generators alone
            return run_reference(pipeline, [as_form(image, pipeline.first.takes) for image in images], seed)


def run_reference(pipeline: Pipeline, images: list[Any], seed: int) -> list[Any]:
    for place, part in enumerate((pipeline.first, *pipeline.rest)):
        if isinstance(part, Stage) and have_form(images, part.takes):
            drawn = part.draw(np.array([get_size(image) for image in images]), seed + place)
            images = [_run_one(part, drawn, image, row) for row, image in enumerate(images)]
        else:
            images = run_python(part, images, seed + place)
    return images


def run_reference_with_boxes(stage: Stage, pairs: list[tuple[Any, Target]], seed: int) -> list[tuple[Any, Target]]:
    """For a pipeline that is one stage."""
    drawn = stage.draw(np.array([get_size(image) for image, _ in pairs]), seed)
    results = []
    for row, (image, target) in enumerate(pairs):
        programs = iter(drawn)
        for original, op in stage.originals:
            first, own = next(programs)[0] if op else None, twin(original)
            image, target = joint(_forced(own, op, first, row, image) if op and op.random else own)(image, target)
        results.append(tidy(image, target))
    return results


def _run_one(stage: Stage, drawn: list[Program], image: Any, row: int) -> Any:
    programs = iter(drawn)
    for original, op in stage.originals:
        first = next(programs)[0] if op else None
        image = (_forced(original, op, first, row, image) if op and op.random else original)(image)
    return image


def _forced(original: Any, op: Op, instruction: Instruction | None, row: int, image: Any) -> Any:
    forced = copy.copy(original)
    if isinstance(instruction, Mirror):
        forced.p = float(instruction.chosen[row])
    elif isinstance(instruction, Window):
        corner = instruction.corners[row]
        if isinstance(op, RandomCrop):
            corner = corner + op.padded(np.array([get_size(image)]))[0][0]
        values = corner.tolist() + instruction.sizes[row].tolist()
        box = dict(zip(("top", "left", "height", "width"), values, strict=True))
        if isinstance(original, vision.v2.Transform):
            forced.make_params = lambda inputs: original.make_params(inputs) | box
        else:
            forced.get_params = lambda *arguments: tuple(box.values())
    return forced
