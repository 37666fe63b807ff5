"""From stored samples to a batch, in the same way for every library that runs Python."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import default_collate, default_convert

from speedtune.config import Config
from speedtune.engines.boxes import moved, transform_pairs
from speedtune.engines.deferred.batches import Unconverted, collate_deferred, settle_tensors
from speedtune.engines.deferred.recording import RecordingEngine
from speedtune.engines.protocol import Engine
from speedtune.engines.undecoded import Undecoded
from speedtune.errors import one_line
from speedtune.libraries.checksums import errors_as_damage
from speedtune.libraries.job import Job
from speedtune.libraries.protocol import Folder, Task
from speedtune.libraries.shared.pack import open_pack
from speedtune.pipeline.stages import Stage, ToFloat
from speedtune.reuse.inputs import user_namespaces
from speedtune.samples.collate import as_lists, collate_fields, collate_with_images
from speedtune.samples.records import unpack, unpack_stacked
from speedtune.samples.tree import Path, leaves, map_leaves, part_at, with_part
from speedtune.sources.records import RecordSource
from speedtune.system.seeding import seeded

Fetch = Callable[[Task], Any]


class Images(NamedTuple):
    """A batch on its way to the caller."""

    images: torch.Tensor | list[torch.Tensor]
    labels: np.ndarray
    """As they were stored. The receiver makes the samples' other fields of them."""
    to_float: ToFloat | None = None
    """What the receiver still has to do. uint8 is a quarter of the bytes to pass on."""


class PendingBatch(NamedTuple):
    batch: Any
    conversions: tuple[tuple[Path, ToFloat], ...] = ()
    """Where its images are still uint8, and what is left to do to them."""


class Batcher:
    def __init__(self, job: Job, layout: str | None, *, in_process: bool) -> None:
        """`in_process` says that batches are made in the caller's process, and so need not travel as uint8."""
        self._job, self._holds_pixels = job, job.holds_pixels(layout)
        self._pipeline = job.engine.translate(job.pipeline_for(layout))
        self._finish = in_process and job.device == "cpu"
        self._decodes_late = job.engine.augments and not job.transforms_pairs and bool(self._pipeline.first.ops)
        self._recorder = RecordingEngine(user_namespaces([])) if job.records_calls else None

    def __call__(self, task: Task, items: Any, labels: np.ndarray) -> Any:
        """`items` are the task's samples, as in `Chunk`."""
        if records := self._job.source.records:
            return self._from_records(task, records, items)
        return self.from_pixels(task, items if self._holds_pixels else self._decoded(task, items), labels)

    def _decoded(self, task: Task, files: Any) -> Any:
        source, indices = self._job.files, task.indices
        if not self._decodes_late:
            return source.decode(indices, files)
        return Undecoded(files, lambda place: source.decode(indices[place : place + 1], [files[place]])[0])

    def _from_records(self, task: Task, source: RecordSource, records: Any) -> Any:
        job = self._job
        as_they_are = job.transform is None and job.collate is None and source.stacks
        if as_they_are and source.schema.is_fixed and (batch := unpack_stacked(records, source.containers)) is not None:
            return batch
        with seeded(task.seed):
            return collate_samples(job, [unpack(record, source.containers) for record in records])

    def from_pixels(self, task: Task, pixels: Any, labels: np.ndarray) -> Any:
        if not (recorder := self._recorder) or (alarm := recorder.renderer.alarm):
            return self._with(self._job.engine, task, pixels, labels)
        try:
            with recorder.recording():
                batch = self._recorded(recorder, task, pixels, labels)
            if not alarm:
                return batch
            failure = ""
        except Exception as error:
            failure = one_line(error)
        batch = self._with(self._job.engine, task, pixels, labels)  # an error of the user's own is raised here
        alarm.ring(f"a batch failed with it ({failure}), and not without")
        warnings.warn(f"Your own steps run without the engine from here on: {alarm}.", stacklevel=1)
        return batch

    def _recorded(self, engine: RecordingEngine, task: Task, pixels: Any, labels: np.ndarray) -> Any:
        job, source, pipeline = self._job, self._job.images, self._pipeline
        if job.transforms_pairs or job.collate or not source.stacks or isinstance(pipeline.last, Stage):
            batch = self._with(engine, task, pixels, labels)
            return (
                batch._replace(images=settle_tensors(batch.images)) if type(batch) is Images else settle_tensors(batch)
            )
        images = collate_deferred(engine.run_each(pipeline, pixels, task.seed), finish=self._finish)
        return as_pending(with_targets(job, task, images, labels))

    def _with(self, engine: Engine, task: Task, pixels: Any, labels: np.ndarray) -> Any:
        job, source = self._job, self._job.images
        if job.transforms_pairs:
            with seeded(task.seed):
                return collate_samples(job, source.join(engine.as_objects(pixels, source.form), labels))
        if job.collate:
            images = engine.run_each(self._pipeline, pixels, task.seed)
            with seeded(task.seed ^ (1 << 61)):
                return job.collate(list(source.join(images, labels)))
        batch, to_float = engine.run(self._pipeline, pixels, task.seed, finish=self._finish, stack=source.stacks)
        return Images(batch, labels, to_float)


def from_a_copy(job: Job, config: Config, read: Callable[[np.ndarray], Any]) -> Fetch:
    """For a library whose `read` gives some samples' bytes. Those are checked at every read."""
    batcher = Batcher(job, config.layout, in_process=not config.num_workers)

    def fetch(task: Task) -> Any:
        labels = job.readable.labels[task.indices]
        with errors_as_damage():
            items = read(task.indices)
            if job.checksums:
                job.checksums.check(task.indices, items, labels)
        return batcher(task, shaped(job, config.layout, task.indices, items), labels)

    return fetch


def shaped(job: Job, layout: str | None, indices: np.ndarray, items: Any) -> Any:
    """What a `Batcher` takes, from these samples' bytes."""
    if not job.holds_pixels(layout):
        return items
    sizes = job.decoded_sizes[indices].tolist()
    return [np.frombuffer(item, np.uint8).reshape(*size, -1) for item, size in zip(items, sizes, strict=True)]


def with_targets(job: Job, task: Task, images: Any, labels: np.ndarray) -> Any:
    """Collated images, joined by the samples' other fields."""
    source = job.images
    # Each epoch and not once, since a transform of the labels may be random.
    with seeded(task.seed ^ (1 << 62)) if source.target_transform else nullcontext():
        others = source.targets(labels)
    if source.has_boxes:
        sizes = job.survey.sizes[task.indices]
        others = moved(others, sizes, job.pipeline.first.program(sizes, task.seed))
    return collate_with_images(source.schema, images, others, stack=source.stacks)


def as_pending(batch: Any) -> Any:
    """For a batch that may hold `Unconverted` images."""
    if not (owed := [(path, leaf.to_float) for path, leaf in leaves(batch) if isinstance(leaf, Unconverted)]):
        return batch
    return PendingBatch(map_leaves(lambda leaf: leaf.images, batch, Unconverted), tuple(owed))


def per_batch(job: Job, layout: str | None, copy: Folder | None, *, in_process: bool) -> Fetch:
    """Read the source or a pack, and transform a batch at a time."""
    source = job.source
    if not reads_in_batches(job):
        return per_sample(job)
    if source.reads_batches:
        return lambda task: source.batch(task.indices)
    batcher = Batcher(job, layout, in_process=in_process)
    if copy is not None:
        pack = open_pack(copy, job)
        return lambda task: batcher(task, pack.items(task.indices), pack.labels[task.indices])
    if records := source.records:
        return lambda task: batcher(task, records.read(task.indices), records.labels[task.indices])
    if files := source.files:
        return lambda task: batcher(task, files.read(task.indices), files.labels[task.indices])
    images = job.images
    return lambda task: batcher.from_pixels(task, images.pixels(task.indices), images.labels[task.indices])


def reads_in_batches(job: Job) -> bool:
    """Whether `per_batch` differs from `per_sample`."""
    if job.source.reads_batches:
        return job.transform is None and job.collate is None
    return not job.source.is_opaque


def per_sample(job: Job) -> Fetch:
    """Read the source and call the user's transform a sample at a time, as a plain `DataLoader` does."""
    source, transform = job.source.images, job.transform

    def fetch(task: Task) -> Any:
        with seeded(task.seed):
            if source is None:
                return collate_samples(job, job.source.samples(task.indices))
            images, labels = map(source.load, task.indices.tolist()), source.labels[task.indices]
            if job.has_boxes:
                return collate_samples(job, source.join(images, labels))
            done = list(map(transform, images) if transform else images)
            if job.collate:
                return job.collate(list(source.join(done, labels)))
            return Images(default_collate(done) if source.stacks else done, labels)

    return fetch


def collate_samples(job: Job, samples: Any) -> Any:
    return collated(job, transformed(job, samples))


def transformed(job: Job, samples: Any) -> Any:
    """The user's transform on each sample: on its image, or with no schema on its first part."""
    transform, source = job.transform, job.source.images
    if source and source.has_boxes:
        return transform_pairs(source.schema, samples, transform)
    if transform is None:
        return samples
    if source:
        path = source.schema.image.path
        return [with_part(each, path, transform(part_at(each, path))) for each in samples]
    return [_first_transformed(each, transform) for each in samples]


def _first_transformed(sample: Any, transform: Callable[[Any], Any]) -> Any:
    if not isinstance(sample, tuple | list):
        return transform(sample)
    parts = transform(sample[0]), *sample[1:]
    return sample._make(parts) if hasattr(sample, "_make") else parts


def collated(job: Job, samples: Any) -> Any:
    if not job.loader_options.batched:
        return (job.collate or default_convert)(samples[0])
    if job.collate:
        return job.collate(samples)
    return collate_fields(job.source.schema, samples) if job.source.stacks else as_lists(samples)
