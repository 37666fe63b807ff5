"""Transforms for detection, under which boxes follow their image."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from speedtune.errors import InputError
from speedtune.identity.fingerprint import name_of
from speedtune.pipeline.program import Instruction, Mirror, Scale
from speedtune.pipeline.readers.torchvision import flatten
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
    """The whole pipeline as a function of an image and its target."""
    steps = [_joint_step(twin(step)) for step in flatten(transform)]

    def run(image: Any, target: Target) -> tuple[Any, Target]:
        for step in steps:
            image, target = step(image, _without_empty_boxes(target))
        return image, _without_empty_boxes(target)

    return run


def twin(step: Any) -> Any:
    """The v2 form of a v1 step that moves pixels, since only v2 knows of boxes."""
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


def make_target(boxes: np.ndarray, labels: np.ndarray, image_id: int, size: list[int]) -> Target:
    """As torchvision's v2 transforms take it."""
    corners = torch.from_numpy(_clipped(boxes, size))
    return {
        "boxes": vision.tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=(size[0], size[1])),
        "labels": torch.from_numpy(labels),
        "image_id": image_id,
    }


def moved_target(
    boxes: np.ndarray, labels: np.ndarray, image_id: int, size: list[int], program: list[Instruction], row: int
) -> Target:
    """The target of an image of this height and width, after its row of the moves."""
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
    kept = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    return {"boxes": torch.from_numpy(boxes[kept]), "labels": torch.from_numpy(labels[kept]), "image_id": image_id}


def _without_empty_boxes(target: Any) -> Any:
    """A crop may leave a box no area, and detection models refuse those. Boxes in another form are the user's."""
    boxes = target.get("boxes") if isinstance(target, dict) else None
    if not isinstance(boxes, vision.tv_tensors.BoundingBoxes) or boxes.format.name != "XYXY":
        return target
    kept = (boxes[:, 2:] > boxes[:, :2]).all(dim=1)
    if kept.all():
        return target
    rows = {name: part[kept] for name, part in target.items() if torch.is_tensor(part) and part.shape[:1] == kept.shape}
    return target | rows | {"boxes": vision.tv_tensors.wrap(rows["boxes"], like=boxes)}


def tidy(image: Any, target: Any) -> tuple[Any, Any]:
    """As plain tensors, like those of the batch-wise way."""
    if isinstance(target, dict) and isinstance(target.get("boxes"), torch.Tensor):
        target = target | {"boxes": target["boxes"].as_subclass(torch.Tensor)}
    return image.as_subclass(torch.Tensor) if isinstance(image, torch.Tensor) else image, target


def as_lists(samples: list[Any]) -> list[list[Any]]:
    """Images and targets differ in size, so they are not stacked."""
    return [list(part) for part in zip(*samples, strict=True)]


def _clipped(boxes: np.ndarray, size: list[int]) -> np.ndarray:
    return boxes.clip(0, np.array([size[1], size[0]] * 2, np.float32))
