"""See through a dataset that only reads images and transforms them, so that every library and engine can serve it."""

import os
import sys
import time
from collections.abc import Iterable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import default_collate

from speedtune.errors import InputError
from speedtune.reuse.draws import Draws, all_generators
from speedtune.reuse.dry_run import AS_A_TENSOR, DryRun, Outline
from speedtune.reuse.files import stamp
from speedtune.reuse.inputs import Inputs, Surveyor
from speedtune.reuse.placeholder import NotPlain, Rows
from speedtune.reuse.proof import Chance
from speedtune.reuse.values import same
from speedtune.samples.fields import OtherFields
from speedtune.sources.arrays import ArraySource
from speedtune.sources.base import ImageSource, Source
from speedtune.sources.dataset.embedded import Content, EmbeddedSource
from speedtune.sources.files import FileSource
from speedtune.system import vision

_COMPARED = 8


def may_see_through(source: Source) -> bool:
    """It runs none of the user's code."""
    inputs = Surveyor({}).survey(source.own_dataset)
    return bool(inputs.steps or "datasets" in sys.modules) and not (inputs.doubt or inputs.has_memo)


def view_from(source: Source, outline: Outline) -> ImageSource:
    """With the dataset's own transforms."""
    view = _view(source.own_dataset, outline, Surveyor({}).survey(source.own_dataset))
    for name in ("label", "classes", "class_to_idx", "loader_options", "stacks", "unpacked_from"):
        setattr(view, name, getattr(source, name))
    return view


def outline_of(source: Source) -> Outline | None:
    """None unless its view is shown to give the same samples. It runs the user's code, and so is for a worker."""
    inputs = Surveyor({}).survey(source.own_dataset)
    dataset, chance = source.own_dataset, Chance(Draws([*all_generators(), *inputs.generators.values()]))
    held_open = {path: stamp(path) for path in inputs.files}
    try:
        began = time.monotonic()
        source.samples(np.arange(min(2, len(source))))
        seconds, dry_run = (time.monotonic() - began) / 2, DryRun(dataset, inputs.steps)
        for count in (min(_COMPARED, len(source)), len(source)):  # most datasets that fail do so at once
            outline = dry_run.outline(seconds, count)
            if not _agrees(source, _view(dataset, outline, inputs), chance):
                return None
    except (NotPlain, Exception):
        return None
    outline.other_files.update(held_open)
    is_steady = None not in held_open.values() and Surveyor({}).survey(dataset).digest == inputs.digest
    return outline if is_steady else None


def _agrees(source: Source, view: ImageSource, chance: Chance) -> bool:
    collate = source.loader_options.collate or default_collate

    def ours(index: int) -> Any:
        assert view.transform is not None
        return collate(list(view.join([view.transform(view.load(index))], view.labels[index : index + 1])))

    def theirs(index: int) -> Any:
        return collate(source.samples(np.array([index])))

    chosen = np.unique(np.linspace(0, len(view) - 1, _COMPARED).astype(int)).tolist()
    return all(same(*chance.twice(partial(ours, index), partial(theirs, index))) for index in chosen)


class _FilesOf:
    """The bytes that a dataset hands to Pillow."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __reduce__(self) -> tuple[Any, ...]:
        return _FilesOf, (self._dataset,)

    @cached_property
    def _dry_run(self) -> DryRun:
        return DryRun(self._dataset, Surveyor({}).survey(self._dataset).steps)

    def __call__(self, indices: list[int]) -> list[Any]:
        try:
            return [sample.image.place for sample in self._dry_run.some(indices)]
        except NotPlain:
            raise InputError("The Dataset has changed while its images were being copied.") from None


def _view(dataset: Any, outline: Outline, inputs: Inputs) -> ImageSource:
    images, labels = outline.images, outline.labels
    view: ImageSource
    if isinstance(images[0], Rows):
        pixels, rows = _as_one_array(images, inputs.arrays)
        view = ArraySource(pixels, np.zeros(len(pixels), np.int64)).take(rows).updated(labels=labels)
    elif isinstance(images[0], Content):
        view = EmbeddedSource(_FilesOf(dataset), images, labels)
    else:
        root = os.path.commonpath([os.path.dirname(path) for path in (min(images), max(images))])
        view = FileSource(Path(root), zip(images, labels.tolist(), strict=True), scale_16_bit=False)
    if outline.other_fields:
        view.other_fields, view.schema = outline.other_fields, outline.other_fields.schema
    steps = [vision.v1.PILToTensor() if each == AS_A_TENSOR else inputs.steps[each] for each in outline.steps]
    view.transform, view.other_files = steps[0] if len(steps) == 1 else vision.v1.Compose(steps), outline.other_files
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


def has_changed_files(view: ImageSource) -> bool:
    return view.has_changed() or any(stamp(path) != known for path, known in view.other_files.items())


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
        return has_changed_files(self._view)

    def _passes_a_spot_check(self, inputs: Inputs) -> bool:
        if len(self._view) != len(self._dataset):  # a trial's sample
            return True
        chosen, view = self._rng.integers(len(self._view), size=_COMPARED).tolist(), self._view
        try:
            samples = DryRun(self._dataset, inputs.steps).some(chosen)
        except (NotPlain, Exception):
            return False
        rests = [
            view.other_fields.record(at) if isinstance(view.other_fields, OtherFields) else view.labels[at]
            for at in chosen
        ]
        files = view.files
        return [each.rest for each in samples] == rests and (
            files is None or [each.place for each in samples] == list(map(files.place, chosen))
        )
