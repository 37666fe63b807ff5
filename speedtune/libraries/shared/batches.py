"""From stored samples to a batch, in the same way for every library that runs Python."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import default_collate, default_convert

from speedtune.engines import floats
from speedtune.engines.batchwise import run_each, run_pipeline, run_stage
from speedtune.engines.boxes import as_lists, joint, make_target, tidy
from speedtune.libraries.job import Job
from speedtune.libraries.protocol import Folder, Task
from speedtune.libraries.shared.pack import Pack
from speedtune.pipeline.stages import ToFloat
from speedtune.samples.codecs import unpack_sample
from speedtune.sources.arrays import as_form
from speedtune.sources.coco import CocoSource
from speedtune.sources.dataset.frozen import FrozenSamples
from speedtune.sources.dataset.opaque import OpaqueSource, TensorSource, transform_first
from speedtune.system.seeding import seeded
from speedtune.system.vision import get_size

Fetch = Callable[[Task], Any]


class Images(NamedTuple):
    """A batch on its way to the caller."""

    images: torch.Tensor | list[torch.Tensor]
    labels: np.ndarray
    to_float: ToFloat | None = None
    """What the receiver still has to do. uint8 is a quarter of the bytes to pass on."""


class Batcher:
    def __init__(self, job: Job, layout: str | None, *, in_process: bool) -> None:
        """`in_process` says that batches are made in the caller's process, and so need not travel as uint8."""
        self._job, self._layout = job, layout
        self._pipeline = job.pipeline_for(layout)
        self._finish = in_process and job.device == "cpu"

    def __call__(self, task: Task, items: Any, labels: np.ndarray) -> Any:
        """`items` are the task's samples, as in `Chunk`."""
        if isinstance(self._job.source, FrozenSamples):
            with seeded(task.seed):
                return collate_samples(self._job, list(map(unpack_sample, items)))
        is_pixels = self._job.holds_pixels(self._layout)
        return self.from_pixels(task, items if is_pixels else self._job.files.decode(task.indices, items), labels)

    def from_pixels(self, task: Task, pixels: Any, labels: np.ndarray) -> Any:
        job, stage = self._job, self._pipeline.first
        if job.transforms_pairs:
            with seeded(task.seed):
                return _with_boxes(job, task, (as_form(image, "pil") for image in pixels))
        if job.has_boxes:  # the receiver moves the boxes
            now, later = (stage.to_float, None) if self._finish else (None, stage.to_float)
            images = [floats.collate([image], now)[0] for image in run_stage(stage, pixels, task.seed)]
            return Images(images, labels, later)
        if job.collate:
            images = run_each(self._pipeline, pixels, task.seed)
            with seeded(task.seed ^ (1 << 61)):
                return job.collate(labelled(job, images, labels))
        batch, to_float = run_pipeline(self._pipeline, pixels, task.seed, finish=self._finish)
        return Images(batch, labels, to_float)


def per_batch(job: Job, layout: str | None, copy: Folder | None, *, in_process: bool) -> Fetch:
    """Read the source or a pack, and transform a batch at a time."""
    source = job.source
    if not reads_in_batches(job):
        return per_sample(job)
    if isinstance(source, TensorSource):
        return lambda task: source.batch(task.indices)
    batcher = Batcher(job, layout, in_process=in_process)
    if copy is None:
        images = job.images
        return lambda task: batcher.from_pixels(task, images.pixels(task.indices), images.labels[task.indices])
    pack = Pack(copy)
    return lambda task: batcher(task, pack.items(task.indices), pack.labels[task.indices])


def reads_in_batches(job: Job) -> bool:
    """Whether `per_batch` differs from `per_sample`."""
    if isinstance(job.source, TensorSource):
        return job.transform is None and job.collate is None
    return not isinstance(job.source, OpaqueSource)


def per_sample(job: Job) -> Fetch:
    """Read the source and call the user's transform a sample at a time, as a plain `DataLoader` does."""
    source, transform = job.source, job.transform

    def fetch(task: Task) -> Any:
        with seeded(task.seed):
            if isinstance(source, OpaqueSource):
                return collate_samples(job, source.samples(task.indices))
            images = map(job.images.load, task.indices.tolist())
            if job.has_boxes:
                return _with_boxes(job, task, images)
            done, labels = list(map(transform, images) if transform else images), job.images.labels[task.indices]
            return job.collate(labelled(job, done, labels)) if job.collate else Images(default_collate(done), labels)

    return fetch


def collate_samples(job: Job, samples: Any) -> Any:
    """A batch of an opaque dataset's samples."""
    if job.transform is not None:
        samples = [transform_first(sample, job.transform) for sample in samples]
    return collated(job, samples)


def collated(job: Job, samples: Any) -> Any:
    if not job.loader_options.batched:
        return (job.collate or default_convert)(samples[0])
    return (job.collate or (as_lists if job.has_boxes else default_collate))(samples)


def sample_with_boxes(source: CocoSource, transform: Any, index: int, image: Any) -> tuple[Any, Any]:
    return tidy(*transform(image, make_target(*source.target(index), get_size(image))))


def _with_boxes(job: Job, task: Task, images: Iterable[Any]) -> Any:
    assert isinstance(job.source, CocoSource)
    transform, pairs = joint(job.transform), zip(task.indices.tolist(), images, strict=True)
    return (job.collate or as_lists)([sample_with_boxes(job.source, transform, *pair) for pair in pairs])


def labelled(job: Job, images: list[Any], labels: np.ndarray) -> list[tuple[Any, Any]]:
    change = job.source.target_transform or int
    return list(zip(images, map(change, labels.tolist()), strict=True))
