"""What a loader shows as its `dataset`."""

from typing import Any

import numpy as np
from torch.utils.data import Dataset, Subset

from speedtune.errors import InputError
from speedtune.libraries.job import Job
from speedtune.libraries.shared.batches import transformed
from speedtune.pipeline.readers import read_pipeline


def dataset_of(job: Job) -> Any:
    """The user's own object where there is one and it gives the same samples, since scripts read its attributes."""
    own = job.source.own_dataset
    if job.source.is_stream or (own is not None and job.transform is job.source.transform):
        return own
    return _Samples(job)


def check_unchanged(dataset: Any, job: Job) -> None:
    """A `DataLoader` would follow an edit of its dataset's transform. A pipeline cannot, and must not ignore it."""
    if job.source.images is None or job.has_boxes:
        return
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    pipeline = read_pipeline(getattr(dataset, "transform", job.transform), job.images.form)
    targets = job.source.target_transform
    if pipeline != job.pipeline or getattr(dataset, "target_transform", targets) is not targets:
        raise InputError("The transform has changed since this loader was built. Build a new one with best.loader().")


class _Samples(Dataset[Any]):
    """The samples one at a time, through the user's own transform."""

    def __init__(self, job: Job) -> None:
        self._job, self.transform = job, job.transform
        self.classes = list(job.source.classes)
        self.class_to_idx = dict(job.source.class_numbers)

    def __len__(self) -> int:
        return len(self._job.source)

    def __getitem__(self, index: int) -> Any:
        source = self._job.source
        samples = [source.own_dataset[index]] if source.is_opaque else source.samples(np.array([index]))
        return transformed(self._job.updated(transform=self.transform), samples)[0]
