"""The user's own transform objects, made to take the random choices that a pipeline takes for the same seed."""

import copy
from typing import Any

import numpy as np
from torchvision.transforms import v2
from torchvision.transforms.v2.functional import get_size

from speedtune.engines.batchwise import have_form, run_python
from speedtune.engines.boxes import Target, joint, tidy, twin
from speedtune.pipeline.ops import Op, RandomCrop
from speedtune.pipeline.program import Instruction, Mirror, Window
from speedtune.pipeline.stages import Pipeline, Stage


def run_reference(pipeline: Pipeline, images: list[Any], seed: int) -> list[Any]:
    """`recipe` is the whole one, not what is left after conversion."""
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
        program = iter(drawn)
        for original, step in stage.originals:
            instruction, own = next(program)[0] if step else None, twin(original)
            image, target = joint(_forced(own, step, instruction, row, image) if step and step.random else own)(
                image, target
            )
        results.append(tidy(image, target))
    return results


def _run_one(stage: Stage, drawn: list[list[Instruction]], image: Any, row: int) -> Any:
    program = iter(drawn)
    for original, step in stage.originals:
        instruction = next(program)[0] if step else None
        image = (_forced(original, step, instruction, row, image) if step and step.random else original)(image)
    return image


def _forced(original: Any, step: Op, instruction: Instruction | None, row: int, image: Any) -> Any:
    forced = copy.copy(original)
    if isinstance(instruction, Mirror):
        forced.p = float(instruction.chosen[row])
    elif isinstance(instruction, Window):
        corner = instruction.corners[row]
        if isinstance(step, RandomCrop):
            corner = corner + step.padded(np.array([get_size(image)]))[0][0]
        box = dict(
            zip(("top", "left", "height", "width"), corner.tolist() + instruction.sizes[row].tolist(), strict=True)
        )
        if isinstance(original, v2.Transform):
            forced.make_params = lambda inputs: original.make_params(inputs) | box
        else:
            forced.get_params = lambda *arguments: tuple(box.values())
    return forced
