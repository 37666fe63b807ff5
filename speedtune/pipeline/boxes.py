"""Apply detection transforms, so that bounding boxes move with their image."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from speedtune.errors import InputError
from speedtune.identity.fingerprint import name_of
from speedtune.pipeline.program import Mirror, Program, Scale
from speedtune.pipeline.reading import flatten
from speedtune.samples.schema import Columns, Schema
from speedtune.samples.tree import part_at, with_part
from speedtune.sources.base import Transform
from speedtune.system import vision
from speedtune.system.vision import get_size

Target = dict[str, Any]
Joint = Callable[[Any, Target], tuple[Any, Target]]

_MOVING = (
    *("Resize", "CenterCrop", "Pad", "RandomCrop", "RandomResizedCrop", "RandomHorizontalFlip", "RandomVerticalFlip"),
    *("RandomRotation", "RandomAffine", "RandomPerspective", "ElasticTransform"),
)
_CHOOSING = ("RandomApply", "RandomChoice", "RandomOrder")
_HOPELESS = ("AutoAugment", "RandAugment", "TrivialAugmentWide", "AugMix", "FiveCrop", "TenCrop")


def joint(transform: Transform | None) -> Joint:
    """Return the whole transform as a function that takes and returns an image and its target."""
    steps = [_joint_step(twin(step)) for step in flatten(transform)]

    def run(image: Any, target: Target) -> tuple[Any, Target]:
        for step in steps:
            image, target = step(image, _without_empty_boxes(target))
        return image, _without_empty_boxes(target)

    return run


def twin(step: Any) -> Any:
    """Return the v2 equivalent of a v1 step that moves pixels, since only v2 moves boxes. Other steps are unchanged."""
    name = next((base.__name__ for base in type(step).__mro__ if base is getattr(vision.v1, base.__name__, None)), None)
    if type(step).__name__ in _HOPELESS or (name in (*_MOVING, *_CHOOSING) and name != type(step).__name__):
        raise InputError(f"Boxes cannot follow {name_of(step)}. Use steps of torchvision.transforms.v2 that move them.")
    if name not in (*_MOVING, *_CHOOSING):
        return step
    kind = getattr(vision.v2, name)
    settings = {key: getattr(step, key) for key in inspect.signature(kind).parameters if hasattr(step, key)}
    if name in _CHOOSING:
        settings["transforms"] = list(map(joint, step.transforms))
    return kind(**settings)


def _joint_step(step: Any) -> Joint:
    if isinstance(step, vision.v2.Transform) or _takes_two(step):
        return step

    def on_the_image(image: Any, target: Target) -> tuple[Any, Target]:
        changed = step(image)
        if np.ndarray not in (type(image), type(changed)) and get_size(changed) != get_size(image):
            raise InputError(f"{name_of(step)} resizes the image alone. Let it take and return (image, target).")
        return changed, target

    return on_the_image


def _takes_two(step: Any) -> bool:
    try:
        parameters = inspect.signature(step.forward if isinstance(step, torch.nn.Module) else step).parameters
    except (TypeError, ValueError):
        return False
    needed = [each for each in parameters.values() if each.default is each.empty and each.kind < each.VAR_POSITIONAL]
    return len(needed) == 2 or list(parameters)[1:2] == ["target"]


def on_canvas(schema: Schema, sample: Any) -> Any:
    """Return the sample with its boxes clipped to the image and wrapped as `BoundingBoxes`, as v2 transforms expect."""
    height, width = size = get_size(part_at(sample, schema.image.path))
    for field in schema.of_kind("boxes"):
        corners = torch.from_numpy(_clipped(part_at(sample, field.path).numpy(), size))
        boxes = vision.tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=(height, width))
        sample = with_part(sample, field.path, boxes)
    return sample


def transform_pairs(schema: Schema, samples: Iterable[Any], transform: Transform | None) -> list[Any]:
    """Run the user's own transform on each (image, target) sample."""
    run = joint(transform)
    return [tidy(*run(*on_canvas(schema, sample))) for sample in samples]


def moved(columns: Columns, sizes: np.ndarray, program: Program) -> Columns:
    """Move the boxes as `program` moves images of these sizes. Drop boxes with no area left, and their other fields."""
    result = dict(columns)
    for field in (each for each in columns if each.kind == "boxes"):
        rows = enumerate(zip(columns[field], sizes.tolist(), strict=True))
        result[field] = [torch.from_numpy(_moved(boxes.numpy(), size, program, row)) for row, (boxes, size) in rows]
        kept = [(boxes[:, 2:] > boxes[:, :2]).all(dim=1) for boxes in result[field]]
        for each in (field, *(other for other in columns if other.rows_of == field.path)):
            result[each] = [values[rows] for values, rows in zip(result[each], kept, strict=True)]
    return result


def _moved(boxes: np.ndarray, size: list[int], program: Program, row: int) -> np.ndarray:
    boxes = _clipped(boxes, size)
    for instruction in program:
        if isinstance(instruction, Mirror):
            if instruction.chosen[row]:
                near, far = (0, 2) if instruction.axis else (1, 3)
                boxes[:, [near, far]] = size[instruction.axis] - boxes[:, [far, near]]
            continue
        after = instruction.sizes[row].tolist()
        if isinstance(instruction, Scale):
            boxes = boxes * np.array([after[1] / size[1], after[0] / size[0]] * 2, np.float32)
        else:
            boxes = boxes - np.tile(instruction.corners[row, ::-1], 2).astype(np.float32)
        boxes, size = _clipped(boxes, after), after
    return boxes


def _without_empty_boxes(target: Any) -> Any:
    """Drop boxes that a crop left with no area, which detection models reject. Only XYXY `BoundingBoxes` count."""
    boxes = target.get("boxes") if isinstance(target, dict) else None
    if not isinstance(boxes, vision.tv_tensors.BoundingBoxes) or boxes.format.name != "XYXY":
        return target
    kept = (boxes[:, 2:] > boxes[:, :2]).all(dim=1)
    if kept.all():
        return target
    rows = {name: part[kept] for name, part in target.items() if torch.is_tensor(part) and part.shape[:1] == kept.shape}
    return target | rows | {"boxes": vision.tv_tensors.wrap(rows["boxes"], like=boxes)}


def tidy(image: Any, target: Any) -> tuple[Any, Any]:
    """Return the image and target with plain tensors in place of `tv_tensors`, as the batched kernels give them."""
    if isinstance(target, dict) and isinstance(target.get("boxes"), torch.Tensor):
        target = target | {"boxes": target["boxes"].as_subclass(torch.Tensor)}
    return image.as_subclass(torch.Tensor) if isinstance(image, torch.Tensor) else image, target


def _clipped(boxes: np.ndarray, size: list[int]) -> np.ndarray:
    return boxes.clip(0, np.array([size[1], size[0]] * 2, np.float32))
