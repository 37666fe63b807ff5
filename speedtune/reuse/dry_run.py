"""Run a dataset with placeholders for its images, to see whether it only reads and transforms them."""

import io
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from speedtune.reuse.draws import Draws, all_generators
from speedtune.reuse.files import FileLog
from speedtune.reuse.inputs import Surveyor, user_namespaces
from speedtune.reuse.parts import parts_of, read_plainly, read_through
from speedtune.reuse.placeholder import NotPlain, Placeholder, Rows, Traced, holds_one, traced
from speedtune.samples.fields import OtherFields
from speedtune.samples.records import pack
from speedtune.samples.tree import Path, Tree, paths
from speedtune.sources.dataset.embedded import Content
from speedtune.system.patches import Hook, Patches

AS_A_TENSOR = 0
"""Stands for the `id` of a `PILToTensor`, which is what Hugging Face's format "torch" does."""

_CHUNK = 256
_QUICK_SECONDS, _MOST_SHARE = 10.0, 0.25
"""A longer run must take at most this share of an epoch's work."""
_MOST_FIELD_BYTES = 256 << 20
"""For all samples' other fields, which are held in memory."""
_ALONE = 32
_FROM_ARRAY = ("PIL.Image:fromarray", "torchvision.utils:_Image_fromarray")
_CALLS = (
    "torch.nn:Module.__call__",
    *(f"torchvision.transforms:{name}.__call__" for name in ("Compose", "ToTensor", "PILToTensor")),
)
_TORCH_FORMAT = "datasets.formatting.torch_formatter:TorchFormatter"

Place = str | Content | Rows


class Sample(NamedTuple):
    image: Traced
    shape: tuple[Tree | None, Path] | None
    """Its tree and the image's path in that. None for an image and a whole number."""
    rest: Any
    """That number, or else the other leaves as a record."""

    @property
    def place(self) -> Place:
        return Content.of(self.image.place) if isinstance(self.image.place, bytes) else self.image.place


@dataclass(frozen=True)
class Outline:
    images: list[Any]
    """A `Place` each, all of one class."""
    labels: np.ndarray
    other_fields: OtherFields | None
    steps: tuple[int, ...]
    """The `id` of each transform."""
    other_files: dict[str, str | None]
    """Those that were read besides the images, such as annotations, with their stamps."""


class DryRun:
    def __init__(self, dataset: Any, steps: Mapping[int, Any]) -> None:
        """`steps` are the torchvision transforms that it holds, by `id`."""
        self._dataset, self._steps, self._log, self._draws = dataset, _first_equals(steps), FileLog(), Draws()
        hooks: dict[str, Hook] = {"PIL.Image:open": self._open}
        hooks |= {f"{_TORCH_FORMAT}.recursive_tensorize": _tensorize, f"{_TORCH_FORMAT}._consolidate": _consolidate}
        hooks.update(dict.fromkeys(_FROM_ARRAY, self._from_array))
        hooks.update(dict.fromkeys(_CALLS, self._transform))
        stock = [vars(module) for name, module in list(sys.modules.items()) if name.startswith("torchvision.datasets.")]
        namespaces = [*user_namespaces(parts_of(dataset)), *stock]
        self._patches = Patches([hooks, self._log.hooks(), self._draws.hooks()], namespaces)

    def outline(self, seconds_a_sample: float, count: int) -> Outline:
        """Of its first `count` samples. Raises `NotPlain`."""
        self._draws.watch(all_generators())
        places, rests, kinds, files = list[Place](), list[Any](), set[Any](), dict[str, str | None]()
        most, size = max(_QUICK_SECONDS, _MOST_SHARE * seconds_a_sample * count), 0
        state, began = self._draws.state(), time.monotonic()
        for start in range(0, count, _CHUNK):
            self._log.stamps = opened = dict[str, str | None]()
            samples = self.some(range(start, min(count, start + _CHUNK)))
            self._log.stamps = None
            places += (own := [sample.place for sample in samples])
            rests += [sample.rest for sample in samples]
            kinds |= {(type(each.image.place), each.image.steps, each.shape) for each in samples}
            files |= {path: opened[path] for path in opened.keys() - own}
            size += sum(len(sample.rest) for sample in samples if sample.shape)
            is_slow = start and (time.monotonic() - began) / len(places) * count > most
            is_large = size / len(places) * len(self._dataset) > _MOST_FIELD_BYTES
            if len(kinds) > 1 or self._draws.state() != state or is_slow or is_large or None in files.values():
                raise NotPlain
        # What a sample holds may depend on its batch, as padding does.
        if any(self.some([at])[0].rest != rests[at] for at in range(0, count, -(-count // _ALONE))):
            raise NotPlain
        _, steps, shape = kinds.pop()
        if shape is None:
            return Outline(places, np.array(rests, np.int64), None, steps, files)
        return Outline(places, np.arange(count), OtherFields(shape[0], shape[1], rests), steps, files)

    def some(self, indices: Sequence[int]) -> list[Sample]:
        """Raises `NotPlain`."""
        with self._patches.applied():
            return list(map(_taken_apart, read_through(self._dataset, list(indices), True, read_plainly)))

    def _open(self, original: Callable[..., Any], fp: Any, *arguments: Any, **keywords: Any) -> Placeholder:
        path = fp.name if type(fp) is io.BufferedReader else fp
        if arguments or keywords or not (isinstance(path, str | os.PathLike) or type(fp) is io.BytesIO):
            raise NotPlain
        return Placeholder(
            Traced(fp.getvalue() if type(fp) is io.BytesIO else os.fsdecode(os.path.abspath(path)), None)
        )

    def _from_array(self, original: Callable[..., Any], obj: Any, mode: str | None = None) -> Placeholder:
        if type(obj) is not np.ndarray or obj.dtype != np.uint8 or obj.ndim < 2 or obj.shape[2:] not in ((), (3,)):
            raise NotPlain
        if mode not in (None, own := "L" if obj.ndim == 2 else "RGB"):
            raise NotPlain
        return Placeholder(Traced(Rows(obj.ctypes.data, (*obj.shape, 1)[:3], (*obj.strides, 1)[:3]), own))

    def _transform(self, original: Callable[..., Any], step: Any, *inputs: Any, **keywords: Any) -> Any:
        if not any(type(each) is Placeholder for each in inputs) or id(step) not in self._steps:
            return original(step, *inputs, **keywords)
        if len(inputs) > 1 or keywords:
            raise NotPlain
        return _after(inputs[0], self._steps[id(step)])


def _first_equals(steps: Mapping[int, Any]) -> dict[int, int]:
    surveys, first = {key: Surveyor({}).survey(step) for key, step in steps.items()}, dict[object, int]()
    return {key: first.setdefault((each.digest, *each.generators), key) for key, each in surveys.items()}


def _after(placeholder: Placeholder, step: int) -> Placeholder:
    image = traced(placeholder)
    return Placeholder(image._replace(steps=(*image.steps, step)))


def _tensorize(original: Callable[..., Any], formatter: Any, value: Any) -> Any:
    if not holds_one(value):
        return original(formatter, value)
    if type(value) is Placeholder:
        return _after(value, AS_A_TENSOR)
    if type(value) is dict:
        return {name: _tensorize(original, formatter, part) for name, part in value.items()}
    return [_tensorize(original, formatter, part) for part in value]


def _consolidate(original: Callable[..., Any], formatter: Any, column: Any) -> Any:
    return column if holds_one(column) else original(formatter, column)


def _tree_of(value: Any, found: list[Any]) -> Tree | None:
    """Only as deep as it takes to reach the placeholders. The leaves are appended to `found`."""
    if type(value) is Placeholder or not holds_one(value):
        found.append(value)
        return None
    parts = value if type(value) is dict else dict(enumerate(value))
    return Tree(type(value).__name__, tuple(parts), tuple(_tree_of(part, found) for part in parts.values()))


def _taken_apart(sample: Any) -> Sample:
    tree = _tree_of(sample, found := list[Any]())
    places = [at for at, leaf in enumerate(found) if type(leaf) is Placeholder]
    if (
        len(places) != 1
        or not (image := traced(found.pop(places[0]))).steps
        or not (image.mode or image.known_mode == "RGB")
    ):
        raise NotPlain
    if tree and tree.name != "dict" and paths(tree) == [(0,), (1,)] and not places[0]:
        (label,) = found
        if type(label) in (int, np.int64) or (
            type(label) is torch.Tensor and (label.dtype, label.ndim) == (torch.int64, 0)
        ):
            return Sample(image, None, int(label))
    return Sample(image, (tree, paths(tree)[places[0]]), pack(found))
