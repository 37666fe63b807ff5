"""What a loader shows as its `dataset`."""

from typing import Any

import numpy as np
from torch.utils.data import Dataset

from speedtune.libraries.job import Job
from speedtune.libraries.shared.batches import transformed


def dataset_of(job: Job) -> Any:
    """The user's own object where there is one and it gives the same samples, since scripts read its attributes."""
    own = job.source.own_dataset
    if job.source.is_stream or (own is not None and job.transform is job.source.transform):
        return own
    return _Samples(job)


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
