"""Run a dataset with placeholders for its images, to see whether it only reads and transforms them."""

import io
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

from speedtune.reuse.draws import Draws, all_generators
from speedtune.reuse.files import FileLog
from speedtune.reuse.inputs import user_namespaces
from speedtune.reuse.parts import parts_of, read_plainly, read_through
from speedtune.system.patches import Hook, Patches

_CHUNK = 256
_QUICK_SECONDS, _MOST_SHARE = 10.0, 0.25
"""A longer run must take at most this share of an epoch's work."""
_FROM_ARRAY = ("PIL.Image:fromarray", "torchvision.utils:_Image_fromarray")
_CALLS = (
    "torch.nn:Module.__call__",
    *(f"torchvision.transforms:{name}.__call__" for name in ("Compose", "ToTensor", "PILToTensor")),
)


class NotPlain(BaseException):
    """The dataset does more than that. The user's `except` clauses let this pass."""


class Rows(NamedTuple):
    """Where an image lies in an array, as height x width x channels."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Outline:
    images: list[str] | list[Rows]
    labels: list[int]
    steps: tuple[int, ...]
    """The `id` of each transform."""


class _Image(NamedTuple):
    place: str | Rows
    mode: str | None
    """None for a file's own."""
    steps: tuple[int, ...] = ()


def _refuse(*arguments: object) -> NoReturn:
    raise NotPlain


class _Placeholder:
    """Whatever is done with it but for what is listed here ends the run, even asking for its class."""

    def __init__(self, image: _Image, header: Callable[[], Any] | None = None) -> None:
        object.__setattr__(self, "parts", (image, header))

    def __getattribute__(self, name: str) -> Any:
        image, header = _parts(self)
        if not image.steps and name == "convert":
            return lambda *arguments, **keywords: _Placeholder(_as_rgb(image, *arguments, *keywords.values()), header)
        if not image.steps and name == "mode":
            return image.mode or header().mode
        raise NotPlain

    def __enter__(self) -> "_Placeholder":
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    __setattr__ = __bool__ = __eq__ = __len__ = __iter__ = __getitem__ = __repr__ = _refuse


def _parts(placeholder: _Placeholder) -> tuple[_Image, Any]:
    return object.__getattribute__(placeholder, "parts")


def _as_rgb(image: _Image, *arguments: Any) -> _Image:
    if arguments != ("RGB",):
        raise NotPlain
    place = image.place
    if isinstance(place, Rows) and image.mode == "L":
        place = Rows(place.address, (*place.shape[:2], 3), (*place.strides[:2], 0))
    return _Image(place, "RGB")


class DryRun:
    def __init__(self, dataset: Any, steps: Mapping[int, int]) -> None:
        """`steps` maps the `id` of each torchvision transform that it holds to that of the first equal one."""
        self._dataset, self._steps, self._log, self._draws = dataset, steps, FileLog(), Draws()
        hooks: dict[str, Hook] = {"PIL.Image:open": self._open}
        hooks.update(dict.fromkeys(_FROM_ARRAY, self._from_array))
        hooks.update(dict.fromkeys(_CALLS, self._transform))
        stock = [vars(module) for name, module in list(sys.modules.items()) if name.startswith("torchvision.datasets.")]
        namespaces = [*user_namespaces(parts_of(dataset)), *stock]
        self._patches = Patches([hooks, self._log.hooks(), self._draws.hooks()], namespaces)

    def outline(self, seconds_a_sample: float) -> Outline:
        """Raises `NotPlain`."""
        self._draws.watch(all_generators())
        count, began = len(self._dataset), time.monotonic()
        places, labels, steps, state = [], [], set(), self._draws.state()
        most = max(_QUICK_SECONDS, _MOST_SHARE * seconds_a_sample * count)
        with self._patches.applied():
            for start in range(0, count, _CHUNK):
                for image, label in self._samples(range(start, min(count, start + _CHUNK))):
                    places.append(image.place)
                    labels.append(label)
                    steps.add(image.steps)
                is_slow = (time.monotonic() - began) / len(places) * count > most
                if len(steps) > 1 or self._draws.state() != state or (is_slow and start):
                    raise NotPlain
        if len(set(map(type, places))) > 1:
            raise NotPlain
        return Outline(places, labels, steps.pop())  # type: ignore[arg-type]

    def some(self, indices: Iterable[int]) -> list[tuple[str | Rows, int]]:
        """Their images and labels. Raises `NotPlain`."""
        with self._patches.applied():
            return [(image.place, label) for image, label in self._samples(indices)]

    def _samples(self, indices: Iterable[int]) -> Iterator[tuple[_Image, int]]:
        for index in indices:
            self._log.stamps = opened = dict[str, str | None]()
            (sample,) = read_through(self._dataset, [index], True, read_plainly)
            self._log.stamps = None
            if type(sample) not in (tuple, list) or len(sample) != 2 or type(sample[0]) is not _Placeholder:
                raise NotPlain
            (image, header), label = _parts(sample[0]), sample[1]
            if type(label) is torch.Tensor and (label.dtype, label.ndim) == (torch.int64, 0):
                label = int(label)
            is_rgb = image.mode or header().mode == "RGB"
            if type(label) not in (int, np.int64) or not (image.steps and is_rgb) or opened.keys() - {image.place}:
                raise NotPlain
            yield image, int(label)

    def _open(self, original: Callable[..., Any], fp: Any, *arguments: Any, **keywords: Any) -> _Placeholder:
        path = fp.name if type(fp) is io.BufferedReader else fp
        if arguments or keywords or not isinstance(path, str | os.PathLike):
            raise NotPlain

        def header() -> Any:
            with original(path) as image:
                return image

        return _Placeholder(_Image(os.fsdecode(os.path.abspath(path)), None), header)

    def _from_array(self, original: Callable[..., Any], obj: Any, mode: str | None = None) -> _Placeholder:
        if type(obj) is not np.ndarray or obj.dtype != np.uint8 or obj.ndim < 2 or obj.shape[2:] not in ((), (3,)):
            raise NotPlain
        if mode not in (None, own := "L" if obj.ndim == 2 else "RGB"):
            raise NotPlain
        return _Placeholder(_Image(Rows(obj.ctypes.data, (*obj.shape, 1)[:3], (*obj.strides, 1)[:3]), own))

    def _transform(self, original: Callable[..., Any], step: Any, *inputs: Any, **keywords: Any) -> Any:
        if not any(type(each) is _Placeholder for each in inputs) or id(step) not in self._steps:
            return original(step, *inputs, **keywords)
        if len(inputs) > 1 or keywords:
            raise NotPlain
        image, header = _parts(inputs[0])
        return _Placeholder(image._replace(steps=(*image.steps, self._steps[id(step)])), header)
