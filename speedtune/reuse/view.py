"""See through a dataset that only reads images and transforms them, so that every library and engine can serve it."""

import os
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import default_collate

from speedtune.reuse.draws import Draws, all_generators
from speedtune.reuse.dry_run import DryRun, NotPlain, Outline, Rows
from speedtune.reuse.inputs import Inputs, Surveyor
from speedtune.reuse.proof import Chance
from speedtune.reuse.values import same
from speedtune.sources.arrays import ArraySource
from speedtune.sources.base import ImageSource, Source
from speedtune.sources.files import FileSource
from speedtune.system import vision

_COMPARED = 8


def view_of(
    source: Source, in_a_worker: Callable[[Callable[[], Outline | None]], Outline | None]
) -> ImageSource | None:
    """With the dataset's own transforms. None unless it is shown to give the same samples."""
    inputs = Surveyor({}).survey(source.own_dataset)
    if (
        inputs.doubt
        or inputs.has_memo
        or inputs.files
        or not inputs.steps
        or not (outline := in_a_worker(partial(_outline, source, inputs)))
    ):
        return None
    view = _view(outline, inputs)
    for name in ("label", "classes", "class_to_idx", "loader_options", "stacks", "unpacked_from"):
        setattr(view, name, getattr(source, name))
    return view


def _outline(source: Source, inputs: Inputs) -> Outline | None:
    dataset, chance = source.own_dataset, Chance(Draws([*all_generators(), *inputs.generators.values()]))
    chosen = np.unique(np.linspace(0, len(source) - 1, _COMPARED).astype(int))
    try:
        began = time.monotonic()
        source.samples(chosen[:2])
        outline = DryRun(dataset, _first_equals(inputs.steps)).outline((time.monotonic() - began) / 2)
        view = _view(outline, inputs, chosen)
        collate = source.loader_options.collate or default_collate

        def ours(place: int) -> Any:
            assert view.transform is not None
            return collate([(view.transform(view.load(place)), int(view.labels[place]))])

        def theirs(place: int) -> Any:
            return collate(source.samples(chosen[place : place + 1]))

        agrees = all(same(*chance.twice(partial(ours, at), partial(theirs, at))) for at in range(len(chosen)))
    except (NotPlain, Exception):
        return None
    return outline if agrees and Surveyor({}).survey(dataset).digest == inputs.digest else None


def _first_equals(steps: dict[int, Any]) -> dict[int, int]:
    surveys, first = {key: Surveyor({}).survey(step) for key, step in steps.items()}, dict[object, int]()
    return {key: first.setdefault((each.digest, *each.generators), key) for key, each in surveys.items()}


def _view(outline: Outline, inputs: Inputs, only: np.ndarray | None = None) -> ImageSource:
    images: list[Any] = outline.images
    view: ImageSource
    if isinstance(images[0], Rows):
        pixels, rows = _as_one_array(images, inputs.arrays)
        labels = np.zeros(len(pixels), np.int64)
        view = ArraySource(pixels, labels).take(rows).updated(labels=np.array(outline.labels, np.int64))
        view = view if only is None else view.take(only)
    else:
        samples = [(images[at], outline.labels[at]) for at in (range(len(images)) if only is None else only)]
        root = os.path.commonpath([os.path.dirname(path) for path in (min(images), max(images))])
        view = FileSource(Path(root), samples, scale_16_bit=False)
    steps = [inputs.steps[each] for each in outline.steps]
    view.transform = steps[0] if len(steps) == 1 else vision.v1.Compose(steps)
    return view


def _as_one_array(images: list[Rows], arrays: Iterable[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """In the memory of the dataset's own array, with each image's row."""
    addresses, (_, shape, strides) = np.array([each.address for each in images]), images[0]
    if len({each[1:] for each in images}) == 1 and min(strides) >= 0:
        reach = int(np.dot(np.subtract(shape, 1), strides))
        for array in arrays:
            step, start = array.strides[0], array.ctypes.data
            if min(array.strides) <= 0 or reach > np.dot(np.subtract(array.shape[1:], 1), array.strides[1:]):
                continue
            rows, rest = np.divmod(addresses - start, step)
            if not rest.any() and rows.min() >= 0 and rows.max() < len(array):
                return np.lib.stride_tricks.as_strided(array, (len(array), *shape), (step, *strides)), rows
    raise NotPlain


class ViewWatch:
    """Tells whether a view still shows what its dataset would give."""

    def __init__(self, dataset: Any, view: ImageSource) -> None:
        self._dataset, self._view, self._surveyor = dataset, view, Surveyor({})
        self._digest, self._rng = self._surveyor.survey(dataset).digest, np.random.default_rng()

    def is_outdated(self) -> bool:
        options = self._view.loader_options
        if not (options.persistent and options.num_workers):  # else the user's own workers would not see it
            inputs = self._surveyor.survey(self._dataset)
            if inputs.digest != self._digest or not self._passes_a_spot_check(inputs):
                return True
        return self._view.has_changed()

    def _passes_a_spot_check(self, inputs: Inputs) -> bool:
        if len(self._view) != len(self._dataset):  # a trial's sample
            return True
        chosen = self._rng.integers(len(self._view), size=_COMPARED)
        try:
            places, labels = zip(*DryRun(self._dataset, _first_equals(inputs.steps)).some(chosen.tolist()), strict=True)
        except (NotPlain, Exception):
            return False
        part = self._view.take(chosen)
        return list(labels) == part.labels.tolist() and (part.files is None or list(places) == part.local_files())
