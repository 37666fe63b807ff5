"""From stored samples to a batch, in the same way for every library that runs Python."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import default_collate

from speedtune.data.opaque import OpaqueSource, TensorSource
from speedtune.libraries.job import Job
from speedtune.libraries.pack import Pack
from speedtune.libraries.protocol import Task
from speedtune.transforms.recipe import ToFloat
from speedtune.transforms.run import run_recipe
from speedtune.transforms.seeding import seeded

Fetch = Callable[[Task], Any]


class Images(NamedTuple):
    """A batch on its way to the caller."""

    images: torch.Tensor
    labels: np.ndarray
    to_float: ToFloat | None = None
    """What the receiver still has to do. uint8 is a quarter of the bytes to pass on."""


class Batcher:
    def __init__(self, job: Job, layout: str | None, *, in_process: bool) -> None:
        """`in_process` says that batches are made in the caller's process, and so need not travel as uint8."""
        self._files = job.files if layout == "encoded" else None
        self._recipe = job.recipe_for(layout)
        self._finish = in_process and job.device == "cpu"

    def __call__(self, task: Task, items: Any, labels: np.ndarray) -> Images:
        """`items` are the task's samples, as in `Chunk`."""
        pixels = items if self._files is None else self._files.decode(task.indices, items)
        images, to_float = run_recipe(self._recipe, pixels, task.seed, finish=self._finish)
        return Images(images, labels, to_float)


def per_batch(job: Job, layout: str | None, copy: Path | None, *, in_process: bool) -> Fetch:
    """Read the source or a pack, and transform a batch at a time."""
    source = job.source
    if isinstance(source, TensorSource) and job.transform is None:
        return lambda task: source.batch(task.indices)
    if isinstance(source, OpaqueSource):
        return per_sample(job)
    batcher = Batcher(job, layout, in_process=in_process)
    if copy is None:
        images = job.images
        return lambda task: batcher(task, images.pixels(task.indices), images.labels[task.indices])
    pack = Pack(copy)
    return lambda task: batcher(task, pack.items(task.indices), pack.labels[task.indices])


def per_sample(job: Job) -> Fetch:
    """Read the source and call the user's transform a sample at a time, as a plain `DataLoader` does."""
    source, transform = job.source, job.transform

    def fetch(task: Task) -> Any:
        with seeded(task.seed):
            if isinstance(source, OpaqueSource):
                return source.samples(task.indices, transform)
            images = map(job.images.load, task.indices.tolist())
            batch = default_collate(list(map(transform, images) if transform else images))
            return Images(batch, job.images.labels[task.indices])

    return fetch
