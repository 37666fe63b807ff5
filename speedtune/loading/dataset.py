"""What a loader shows as its `dataset`."""

from typing import Any

from torch.utils.data import Dataset, IterableDataset

from speedtune.batches.collation import transformed
from speedtune.planning.job import Job


def dataset_of(job: Job) -> Any:
    """The user's own object where there is one and it gives the same samples, since scripts read its attributes."""
    own = job.source.own_dataset
    if own is not None and (job.transform is job.source.transform or isinstance(own, IterableDataset)):
        return own
    return _DatasetView(job)


class _DatasetView(Dataset[Any]):
    """The samples one at a time, through the user's own transform."""

    def __init__(self, job: Job) -> None:
        self._job, self.transform = job, job.transform
        self.classes = list(job.source.classes)
        self.class_to_idx = dict(job.source.class_numbers)

    def __len__(self) -> int:
        return len(self._job.source)

    def __getitem__(self, index: int) -> Any:
        source = self._job.source
        return transformed(source.image_schema, self.transform, [source.sample_at(index)])[0]
