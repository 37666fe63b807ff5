"""Read a .beton file's samples in Python, by FFCV's table of where each lies."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from ffcv.reader import Reader

from speedtune.config import Config
from speedtune.errors import DamagedCopy
from speedtune.libraries.checksums import Checksums
from speedtune.libraries.ffcv.writer import FILE, JPEG, VerbatimImageField
from speedtune.libraries.job import Job
from speedtune.libraries.protocol import Chunk, Task
from speedtune.libraries.shared.batches import Batcher
from speedtune.libraries.shared.mapped import MappedSamples
from speedtune.libraries.shared.pack import runs_of


def _tables(job: Job, folder: Path) -> Any:
    return Reader(str(folder / FILE), {} if job.source.records else {"image": VerbatimImageField})


def samples_of(beton: Any, checksums: Checksums | None) -> MappedSamples:
    places = beton.alloc_table[np.argsort(beton.alloc_table["sample_id"])]
    starts, stops = places["ptr"], places["ptr"] + places["size"]
    return MappedSamples(Path(beton.file_name), starts, stops, beton.metadata["f1"].astype(np.int64), checksums)


def read_beton(job: Job, layout: str, folder: Path) -> Iterator[Chunk]:
    beton = _tables(job, folder)
    samples, fields, labels = samples_of(beton, None), beton.metadata["f0"], beton.metadata["f1"]
    places = beton.alloc_table[np.argsort(beton.alloc_table["sample_id"])]
    if not job.source.records:  # FFCV's own loader goes by these
        is_jpeg = job.survey.plain & (layout == "encoded")
        found = np.column_stack([fields["data_ptr"], fields["height"], fields["width"], fields["mode"] == JPEG])
        if not np.array_equal(found, np.column_stack([places["ptr"], job.sizes_in(layout), is_jpeg])):
            raise DamagedCopy("its table of images is wrong")
    for indices in runs_of(places["size"]):
        yield Chunk(indices, samples.items(indices), labels[indices])


class MappedBeton:
    def __init__(self, job: Job, config: Config, folder: Path) -> None:
        beton = _tables(job, folder)
        self._samples = samples_of(beton, job.checksums)
        self._fields, self._labels = beton.metadata["f0"], beton.metadata["f1"].astype(np.int64)
        self._job, self._batcher = job, Batcher(job, config.layout, in_process=False)

    def __call__(self, task: Task) -> Any:
        items = self._samples.items(task.indices)
        if self._job.source.records:
            return self._batcher(task, items, self._labels[task.indices])
        pixels = [self._pixels(index, item) for index, item in zip(task.indices.tolist(), items, strict=True)]
        return self._batcher.from_pixels(task, pixels, self._labels[task.indices])

    def _pixels(self, index: int, item: np.ndarray) -> np.ndarray:
        field = self._fields[index]
        if field["mode"] == JPEG:
            return self._job.files.decode(np.array([index]), [item])[0]
        return item.reshape(field["height"], field["width"], -1)
