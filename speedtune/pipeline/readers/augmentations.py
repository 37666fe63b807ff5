"""Read those of torchvision's transforms, v1 or v2, that only the compiled engine runs."""

import copy
import numbers
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from speedtune.pipeline import augment, opcodes, ops, policies, warps
from speedtune.pipeline.readers.torchvision import flatten, read_step
from speedtune.pipeline.stages import UNIT, Stage, UnknownStep
from speedtune.system import vision

_ANY_SIZE = 97, 131
_JITTERS = {
    "brightness": opcodes.BRIGHTNESS,
    "contrast": opcodes.CONTRAST,
    "saturation": opcodes.SATURATION,
    "hue": opcodes.HUE,
}


def read_augmentation(stage: Stage, original: Any) -> Stage:
    name = type(original).__name__
    if type(original) not in (getattr(vision.v1, name, None), getattr(vision.v2, name, None)) or name not in _READERS:
        raise UnknownStep
    # They run on bytes, before the conversion to float. Once values are normalised, they would mean something else.
    if stage.to_float not in (None, UNIT) and name != "RandomErasing":
        raise UnknownStep
    try:
        return stage.then(original, _READERS[name](original, stage))
    except (AttributeError, KeyError, TypeError, ValueError) as error:  # another version's, or a mistake of the user's
        raise UnknownStep from error


def _style(stage: Stage) -> int:
    return opcodes.PILLOW if stage.gives == "pil" else opcodes.FLOATS if stage.to_float else opcodes.BYTES


def _range(pair: Any) -> augment.Range:
    low, high = map(float, pair)
    if not low <= high:
        raise UnknownStep
    return low, high


def _colour(value: Any) -> tuple[float, ...]:
    values = [value] if isinstance(value, numbers.Number) else value
    if not isinstance(values, list | tuple) or len(values) not in (1, 3):
        raise UnknownStep
    return (tuple(map(float, values)) * 3)[:3]


def _levels(value: Any, stage: Stage) -> tuple[float, ...]:
    colour = _colour(value)
    if not all(each in range(1 if stage.to_float else 256) for each in colour):
        raise UnknownStep
    return colour


def _sampling(original: Any, stage: Stage) -> warps.Sampling:
    filter = opcodes.FILTERS.index(getattr(original.interpolation, "value", original.interpolation))
    if filter not in (opcodes.NEAREST, opcodes.BILINEAR, *[opcodes.BICUBIC] * (stage.gives == "pil")):
        raise UnknownStep
    has_none = original.fill is None and stage.gives != "pil"
    return warps.Sampling(
        filter, _style(stage), (opcodes.NO_FILL,) * 3 if has_none else _levels(original.fill or 0, stage)
    )


def _centre(original: Any) -> tuple[float, float] | None:
    return None if original.center is None else (float(original.center[0]), float(original.center[1]))


def _rotation(original: Any, stage: Stage) -> ops.Op:
    if original.expand:
        raise UnknownStep
    low, high = _range(original.degrees)
    return warps.Affine(_sampling(original, stage), (-high, -low), _centre(original))


def _affine(original: Any, stage: Stage) -> ops.Op:
    shear, (right, down) = [*(original.shear or (0, 0)), 0, 0], map(float, original.translate or (0, 0))
    scale, shears = _range(original.scale or (1, 1)), (_range(shear[:2]), _range(shear[2:4]))
    sampling, degrees = _sampling(original, stage), _range(original.degrees)
    return warps.Affine(sampling, degrees, _centre(original), (right, down), scale, shears)


def _perspective(original: Any, stage: Stage) -> ops.Op:
    tilt = warps.Perspective(_sampling(original, stage), float(original.distortion_scale))
    return augment.Apply((tilt,), float(original.p))


def _jitter(original: Any, stage: Stage) -> ops.Op:
    ranges = {opcode: getattr(original, name) for name, opcode in _JITTERS.items()}
    parts = [augment.Adjust(opcode, _range(each), _style(stage)) for opcode, each in ranges.items() if each is not None]
    return augment.Shuffle(tuple(parts))


def _sometimes(opcode: int, argument: str | None = None, most: int | None = None) -> Callable[[Any, Stage], ops.Op]:
    """`most` is given for those that go by a byte's value."""

    def read(original: Any, stage: Stage) -> ops.Op:
        value = float(getattr(original, argument)) if argument else 0.0
        if value < (opcode == opcodes.POSTERIZE) or (most is not None and (stage.to_float or value > most)):
            raise UnknownStep
        return augment.Apply((augment.Fixed(((opcode, value, _style(stage)),)),), float(original.p))

    return read


def _grayscale(original: Any, stage: Stage) -> ops.Op:
    if original.num_output_channels not in (1, 3):
        raise UnknownStep
    gray, channels = (opcodes.GRAY, 0, _style(stage)), (opcodes.CHANNELS, original.num_output_channels)
    adds_none = type(original) is vision.v1.Grayscale and stage.gives != "pil" and original.num_output_channels == 3
    return augment.Fixed((gray,) if adds_none else (gray, channels))


def _blur(original: Any, stage: Stage) -> ops.Op:
    width, height = map(int, original.kernel_size)
    return augment.GaussianBlur((width, height), _range(original.sigma))


def _erasing(original: Any, stage: Stage) -> ops.Op:
    is_noise = original.value is None or isinstance(original.value, str)
    if stage.gives == "pil" or (is_noise and not stage.to_float):
        raise UnknownStep
    colour = None if is_noise else _colour(original.value)
    # Black stays black through the conversion, so there may be further steps.
    is_bytes = not stage.to_float or (stage.to_float == UNIT and colour == (0, 0, 0))
    opcode, colour = (opcodes.FILL, _levels(colour, stage)) if is_bytes else (opcodes.ERASE, colour)
    return augment.Erase(opcode, float(original.p), _range(original.scale), _range(original.ratio), colour)


def _resizing(original: Any, stage: Stage) -> ops.Op:
    """With the filters that release 0.1 left to the user's code."""
    name = getattr(original.interpolation, "value", original.interpolation)
    if stage.gives == "pil":
        filter = {"nearest": "nearest", "nearest-exact": "nearest", "lanczos": "lanczos", "box": "box"}[name]
    else:
        filter = {"nearest": "nearest corner"}[name]
    twin = copy.copy(original)
    twin.interpolation, twin.antialias = vision.v1.InterpolationMode.BILINEAR, True
    return replace(read_step(stage, twin).ops[-1], filter=filter)  # type: ignore[type-var]


def _inner(step: Any, stage: Stage) -> ops.Op:
    """One of a container's steps. It must leave the images' shape and type as they are."""
    inner = Stage(stage.gives, stage.gives, to_float=stage.to_float)
    for each in flatten(step):
        name = type(each).__name__
        if name in ("Grayscale", "RandomErasing", "Resize", "RandomResizedCrop"):
            raise UnknownStep
        is_older = name in ("RandomHorizontalFlip", "RandomVerticalFlip", "Identity")
        inner = (read_step if is_older else read_augmentation)(inner, each)
    return augment.Apply(inner.ops, 1.0)


def _parts(original: Any, stage: Stage) -> tuple[ops.Op, ...]:
    return tuple(_inner(step, stage) for step in original.transforms)


def _choice(original: Any, stage: Stage) -> ops.Op:
    parts = _parts(original, stage)
    weights = np.ones(len(parts)) if original.p is None else np.array(original.p, float)
    if not parts or len(weights) != len(parts) or weights.min() < 0 or not weights.sum():
        raise UnknownStep
    return augment.Choice(parts, tuple((weights / weights.sum()).tolist()))


@lru_cache(maxsize=4096)
def _space_of(kind: Any, bins: int, height: int, width: int) -> tuple[dict[str, bool], np.ndarray]:
    """Whether each of a policy's kinds is signed, and the magnitudes."""
    if is_v2 := hasattr(kind, "_AUGMENTATION_SPACE"):
        space = {name: (make(bins, height, width), signed) for name, (make, signed) in kind._AUGMENTATION_SPACE.items()}
    else:
        space = kind._augmentation_space(None, bins, *[(height, width)] * (kind.__name__ != "TrivialAugmentWide"))
    table = np.zeros((len(policies.NAMES), bins))
    for name, (values, _) in space.items():
        table[policies.NAMES.index(name)] = 0 if values is None else values.to(torch.float64).numpy()
    table[policies.NAMES.index("Solarize")] *= 255 if is_v2 else 1
    return {name: bool(signed) for name, (_, signed) in space.items()}, table


def _space(original: Any, stage: Stage, bins: int) -> policies.Space:
    if stage.to_float or bins < 2:
        raise UnknownStep
    kind: Any = type(original)
    signed, example = _space_of(kind, bins, *_ANY_SIZE)
    return policies.Space(
        tuple(map(policies.NAMES.index, signed)),
        tuple(signed.get(name, False) for name in policies.NAMES),
        _sampling(original, stage),
        lambda height, width: _space_of(kind, bins, height, width)[1],
        example.tobytes(),
    )


def _rand_augment(original: Any, stage: Stage) -> ops.Op:
    if original.magnitude not in range(original.num_magnitude_bins):
        raise UnknownStep
    space = _space(original, stage, original.num_magnitude_bins)
    return policies.RandAugment(space, max(0, int(original.num_ops)), int(original.magnitude))


def _auto_augment(original: Any, stage: Stage) -> ops.Op:
    given = original._policies if isinstance(original, vision.v2.Transform) else original.policies
    pairs = [tuple((policies.NAMES.index(name), float(p), int(bin or 0)) for name, p, bin in pair) for pair in given]
    if {len(pair) for pair in pairs} != {2} or not all(0 <= bin < 10 for pair in pairs for _, _, bin in pair):
        raise UnknownStep
    return policies.AutoAugment(_space(original, stage, 10), tuple(pairs))


_READERS: dict[str, Callable[[Any, Stage], ops.Op]] = {
    "ColorJitter": _jitter,
    "Grayscale": _grayscale,
    "RandomGrayscale": _sometimes(opcodes.GRAY),
    "RandomAutocontrast": _sometimes(opcodes.AUTOCONTRAST, most=0),
    "RandomAdjustSharpness": _sometimes(opcodes.SHARPNESS, "sharpness_factor"),
    "RandomEqualize": _sometimes(opcodes.EQUALIZE, most=0),
    "RandomInvert": _sometimes(opcodes.SOLARIZE),
    "RandomSolarize": _sometimes(opcodes.SOLARIZE, "threshold", most=255),
    "RandomPosterize": _sometimes(opcodes.POSTERIZE, "bits", most=8),
    "GaussianBlur": _blur,
    "RandomRotation": _rotation,
    "RandomAffine": _affine,
    "RandomPerspective": _perspective,
    "RandomErasing": _erasing,
    "Resize": _resizing,
    "RandomResizedCrop": _resizing,
    "RandomApply": lambda original, stage: augment.Apply(_parts(original, stage), float(original.p)),
    "RandomOrder": lambda original, stage: augment.Shuffle(_parts(original, stage)),
    "RandomChoice": _choice,
    "RandAugment": _rand_augment,
    "TrivialAugmentWide": lambda original, stage: policies.RandAugment(
        _space(original, stage, original.num_magnitude_bins), 1, None
    ),
    "AutoAugment": _auto_augment,
}
