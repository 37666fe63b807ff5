"""Swap the steps of a `Compose` that turn an image into floats for the engine's.

They give a deferred tensor, which becomes an ordinary one when anything uses it. Those that reach the collation
unused are rendered as one batch, with the crops, flips and resize that their images still owe.
"""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.utils._pytree import tree_map_only
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from speedtune.engines.batchwise import BatchEngine
from speedtune.pipeline.program import Mirror, Program, Scale, Window
from speedtune.pipeline.readers import READERS, extended
from speedtune.pipeline.stages import Stage, ToFloat
from speedtune.reuse.checks import Alarm, SpotCheck
from speedtune.reuse.images import PLAIN_MODES, Calls, DeferredImage, apply
from speedtune.reuse.patches import Hooks
from speedtune.samples.tree import leaves, map_leaves
from speedtune.system import vision

_FILTERS = {Image.Resampling.BILINEAR: "bilinear", Image.Resampling.BICUBIC: "bicubic"}
_FLIPS = {Image.Transpose.FLIP_TOP_BOTTOM: 0, Image.Transpose.FLIP_LEFT_RIGHT: 1}
_MOST_PIPELINES = 256
_MOST_LEVELS = 6.0
"""Of 255: the mean difference from the user's own steps that a spot check allows in one image."""
_ABOUT = {torch.Tensor.size, torch.Tensor.dim, *(getattr(torch.Tensor, name).__get__ for name in ("shape", "dtype"))}


class _Geometry(NamedTuple):
    """A crop, a resize, a crop and flips, in this order. Each pair has its vertical part first."""

    corner: tuple[int, int]
    size: tuple[int, int]
    scaled: tuple[int, int]
    filter: str | None
    last_corner: tuple[int, int]
    last_size: tuple[int, int]
    flips: tuple[bool, bool]


def _fold(height: int, width: int, calls: Calls) -> _Geometry | None:
    """None if the calls do not come to that."""
    corner, size, flips = [0, 0], (height, width), [False, False]
    first, scaled, filter = None, size, None
    for name, *arguments in calls:
        if name == "crop":
            left, top, right, bottom = arguments[0]
            for axis, (start, end) in enumerate([(top, bottom), (left, right)]):
                corner[axis] += size[axis] - end if flips[axis] else start
            size = bottom - top, right - left
        elif name == "transpose" and arguments[0] in _FLIPS:
            flips[_FLIPS[arguments[0]]] ^= True
        elif name == "resize" and first is None and arguments[1] in _FILTERS:
            first, filter = ((corner[0], corner[1]), size), _FILTERS[arguments[1]]
            corner, size = [0, 0], (scaled := arguments[0][::-1])
        else:
            return None
    return _Geometry(*(first or ((0, 0), scaled)), scaled, filter, (corner[0], corner[1]), size, (flips[0], flips[1]))


class _Owed(NamedTuple):
    engine: BatchEngine
    pixels: np.ndarray
    geometry: _Geometry
    to_float: ToFloat


def _render(owed: Sequence[_Owed], *, finish: bool = True) -> torch.Tensor:
    corners, sizes, scaled, filters, last_corners, last_sizes, flips = zip(
        *(each.geometry for each in owed), strict=True
    )
    program: Program = []
    if filter := next((each for each in filters if each), None):
        program += [Window(np.array(corners), np.array(sizes)), Scale(np.array(scaled), filter)]
    program += [Window(np.array(last_corners), np.array(last_sizes))]
    program += [Mirror(chosen, axis) for axis, chosen in enumerate(np.array(flips).T) if chosen.any()]
    first = owed[0]
    return first.engine.render([each.pixels for each in owed], program, first.to_float if finish else None, stack=True)


class DeferredTensor(torch.Tensor):
    owed: _Owed
    rendered: torch.Tensor | None
    on_new: ClassVar[Callable[["DeferredTensor"], None] | None] = None

    @staticmethod
    def __new__(cls, owed: _Owed) -> "DeferredTensor":
        shape = owed.pixels.shape[2], *owed.geometry.last_size
        tensor: Any = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=torch.float32)
        tensor.owed, tensor.rendered = owed, None
        if DeferredTensor.on_new:
            DeferredTensor.on_new(tensor)
        return tensor

    def settled(self) -> torch.Tensor:
        if self.rendered is None:
            self.rendered = _render([self.owed])[0]
        return self.rendered

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.settled().__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function in _ABOUT and arguments[0].rendered is None:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*arguments, **keywords or {})
        if function is torch.stack and len(arguments) == 1 and not keywords and (owed := _alike(arguments[0])):
            return _render(owed)
        return cls.__torch_dispatch__(function, types, arguments, keywords)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:  # type: ignore[override]
        arguments, keywords = tree_map_only(cls, cls.settled, (arguments, keywords or {}))
        return function(*arguments, **keywords)


def _alike(tensors: Sequence[Any]) -> list[_Owed] | None:
    """What they owe, if all are unused and one call of the engine can render them."""
    if not all(type(each) is DeferredTensor and each.rendered is None for each in tensors):
        return None
    owed = [each.owed for each in tensors]
    kinds = {(each.pixels.shape[2], each.geometry.last_size, each.to_float) for each in owed}
    return owed if len(kinds) == 1 and len({each.geometry.filter for each in owed} - {None}) <= 1 else None


def settle_tensors(batch: Any) -> Any:
    is_deferred = any(isinstance(leaf, DeferredTensor) for _, leaf in leaves(batch))
    return map_leaves(DeferredTensor.settled, batch, DeferredTensor) if is_deferred else batch


class Unconverted:
    """A batch of images as uint8, and the conversion that its receiver is to do."""

    def __init__(self, images: torch.Tensor, to_float: ToFloat) -> None:
        self.images, self.to_float = images, to_float


def collate_deferred(
    samples: Sequence[Any], *, finish: bool, stack: Callable[[Any], torch.Tensor | None] | None = None
) -> Any:
    """As `default_collate`, but `stack` is tried first. Without `finish`, the result may hold `Unconverted` leaves."""

    def tensors(batch: Any, *, collate_fn_map: Any = None) -> Any:
        if owed := _alike(batch):
            return _render(owed) if finish else Unconverted(_render(owed, finish=False), owed[0].to_float)
        batch = [each.settled() if type(each) is DeferredTensor else each for each in batch]
        stacked = stack(batch) if stack else None
        return usual[torch.Tensor](batch, collate_fn_map=collate_fn_map) if stacked is None else stacked

    usual = default_collate_fn_map
    return collate(samples, collate_fn_map={**usual, torch.Tensor: tensors})


class Swaps:
    def __init__(self, engine: BatchEngine, alarm: Alarm, is_off: Callable[[], bool]) -> None:
        self._engine, self._alarm, self._is_off = engine, alarm, is_off
        self._swapped: dict[tuple[int, ...], tuple[list[Any], list[Any]]] = {}
        self.check = SpotCheck()
        self.seen: dict[str, None] = {}
        """The steps that were swapped."""
        self.differences: deque[float] = deque(maxlen=256)
        """What the latest spot checks have found, of 255."""

    def forget(self) -> None:
        """The steps may have been changed."""
        self._swapped.clear()

    def hooks(self) -> Hooks:
        return {
            "torchvision.transforms.transforms:Compose.__call__": self._compose,
            "torchvision.transforms.v2._container:Compose.forward": self._compose,
        }

    def _compose(self, original: Callable[..., Any], compose: Any, *inputs: Any, **keywords: Any) -> Any:
        if len(inputs) != 1 or keywords or type(compose.transforms) not in (list, tuple) or self._is_off():
            return original(compose, *inputs, **keywords)
        (value,) = inputs
        for step in self.swapped(compose.transforms):
            value = step(value)
        return value

    def swapped(self, steps: Sequence[Any]) -> Sequence[Any]:
        """With one step of ours for each run that only turns a PIL image into floats."""
        if (key := tuple(map(id, steps))) not in self._swapped:
            if len(self._swapped) >= _MOST_PIPELINES:
                self.forget()
            done, place = [], 0
            while place < len(steps):
                stage = _conversion(steps[place:])
                done.append(partial(self._run, stage) if stage else steps[place])
                place += len(stage.originals) if stage else 1
            self._swapped[key] = list(steps), done
        return self._swapped[key][1]

    def _run(self, stage: Stage, *inputs: Any) -> Any:
        if len(inputs) == 1 and _fits(inputs[0], stage):
            return self._convert(inputs[0], stage)
        for step, _ in stage.originals:
            outputs = step(*inputs)
            inputs = outputs if len(inputs) > 1 else (outputs,)
        return outputs

    def _convert(self, image: Image.Image, stage: Stage) -> Any:
        assert stage.to_float is not None
        pixels, calls = image.start() if isinstance(image, DeferredImage) else (image, ())
        height, width = pixels.shape[:2] if isinstance(pixels, np.ndarray) else (pixels.height, pixels.width)
        if (geometry := _fold(height, width, calls)) is None:
            pixels, calls = apply(pixels, calls), ()
            geometry = _fold(pixels.height, pixels.width, ())
        assert geometry is not None
        owed = _Owed(self._engine, np.atleast_3d(np.asarray(pixels)), geometry, stage.to_float)
        if self.check.is_due:
            with self.check.running():
                self._compare(_render([owed])[0], apply(pixels, calls), stage)
        return vision.tv_tensors.Image(_render([owed])[0]) if stage.gives == "image" else DeferredTensor(owed)

    def _compare(self, ours: torch.Tensor, theirs: Any, stage: Stage) -> None:
        assert stage.to_float is not None
        names = [type(step).__name__ for step, _ in stage.originals]
        self.seen |= dict.fromkeys(names)
        for step, _ in stage.originals:
            theirs = step(theirs)
        difference = np.inf
        if (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype):
            levels = np.abs(stage.to_float.scale).reshape(-1, 1, 1)
            difference = float((np.abs(ours.numpy() - theirs.numpy()) / levels).mean())
        self.differences.append(difference)
        if not difference <= _MOST_LEVELS:
            self._alarm.ring(
                f"the engine's pixels differ from those of {' and '.join(names)} by {difference:.3g} of 255"
            )


def _conversion(steps: Sequence[Any]) -> Stage | None:
    """The longest run at their start that only turns a PIL image into floats."""
    found, stage = None, Stage("pil", "pil")
    for step in steps:
        if (longer := extended(stage, step, READERS)) is None or longer.ops:
            break
        stage, found = longer, longer if longer.to_float else found
    return found


def _fits(value: Any, stage: Stage) -> bool:
    if not (isinstance(value, Image.Image) and value.mode in PLAIN_MODES and stage.to_float and min(value.size)):
        return False
    return max(len(stage.to_float.scale), len(stage.to_float.bias)) <= len(value.mode)
