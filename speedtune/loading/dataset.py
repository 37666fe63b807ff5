"""The object that a loader exposes as its `dataset`."""

from typing import Any

from torch.utils.data import Dataset, IterableDataset

from speedtune.batches.collation import transformed
from speedtune.planning.job import Job


def dataset_of(job: Job) -> Any:
    """Return the user's own dataset if it gives the same samples, since scripts read its attributes, or else a view."""
    own = job.source.own_dataset
    if own is not None and (job.transform is job.source.transform or isinstance(own, IterableDataset)):
        return own
    return _DatasetView(job)


class _DatasetView(Dataset[Any]):
    """A map-style dataset that reads one sample at a time, and applies the user's own transform."""

    def __init__(self, job: Job) -> None:
        self._job, self.transform = job, job.transform
        self.classes = list(job.source.classes)
        self.class_to_idx = dict(job.source.class_numbers)

    def __len__(self) -> int:
        return len(self._job.source)

    def __getitem__(self, index: int) -> Any:
        source = self._job.source
        return transformed(source.image_schema, self.transform, [source.sample_at(index)])[0]
