"""What a loader shows as its `dataset`."""

from typing import Any

from torch.utils.data import Dataset, Subset

from speedtune.engines.boxes import joint
from speedtune.errors import InputError
from speedtune.libraries.job import Job
from speedtune.libraries.shared.batches import sample_with_boxes
from speedtune.pipeline.readers.torchvision import read_pipeline
from speedtune.sources.base import ImageSource
from speedtune.sources.coco import CocoSource
from speedtune.sources.dataset.opaque import OpaqueSource, StreamSource, transform_first


def dataset_of(job: Job) -> Any:
    """The user's own object where there is one and it gives the same samples, since scripts read its attributes."""
    own = job.source.dataset if isinstance(job.source, OpaqueSource) else job.source.unpacked_from
    if isinstance(job.source, StreamSource) or (own is not None and job.transform is job.source.transform):
        return own
    return _Samples(job)


def check_unchanged(dataset: Any, job: Job) -> None:
    """A `DataLoader` would follow an edit of its dataset's transform. A pipeline cannot, and must not ignore it."""
    if not isinstance(job.source, ImageSource) or job.has_boxes:
        return
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    pipeline = read_pipeline(getattr(dataset, "transform", job.transform), job.source.form)
    targets = job.source.target_transform
    if pipeline != job.pipeline or getattr(dataset, "target_transform", targets) is not targets:
        raise InputError("The transform has changed since this loader was built. Build a new one with best.loader().")


class _Samples(Dataset[Any]):
    """The samples one at a time, through the user's own transform."""

    def __init__(self, job: Job) -> None:
        self._source, self.transform = job.source, job.transform
        self.classes = list(job.source.classes)
        self.class_to_idx = dict(job.source.class_numbers)

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, index: int) -> Any:
        source: Any = self._source
        if isinstance(source, OpaqueSource):
            return transform_first(source.dataset[index], self.transform)
        if isinstance(source, CocoSource):
            return sample_with_boxes(source, joint(self.transform), index, source.load(index))
        label, targets = int(source.labels[index]), source.target_transform
        return transform_first((source.load(index), targets(label) if targets else label), self.transform)
