"""Make batches of a .beton file's samples in Python, by FFCV's table of where each lies."""

from pathlib import Path
from typing import Any

import numpy as np
from ffcv.reader import Reader

from speedtune.config import Config
from speedtune.libraries.ffcv.writer import FILE, JPEG, VerbatimImageField
from speedtune.libraries.job import Job
from speedtune.libraries.protocol import Task
from speedtune.libraries.shared.batches import Batcher


class MappedBeton:
    def __init__(self, job: Job, config: Config, folder: Path) -> None:
        beton = Reader(str(folder / FILE), {} if job.source.records else {"image": VerbatimImageField})
        self._places = beton.alloc_table[np.argsort(beton.alloc_table["sample_id"])]
        self._fields, self._labels = beton.metadata["f0"], beton.metadata["f1"].astype(np.int64)
        self._bytes = np.asarray(np.memmap(folder / FILE, np.uint8, "r"))
        self._job, self._batcher = job, Batcher(job, config.layout, in_process=False)

    def __call__(self, task: Task) -> Any:
        items = [self._bytes[start : start + size] for _, start, size in self._places[task.indices].tolist()]
        if self._job.source.records:
            return self._batcher(task, items, self._labels[task.indices])
        pixels = [self._pixels(index, item) for index, item in zip(task.indices.tolist(), items, strict=True)]
        return self._batcher.from_pixels(task, pixels, self._labels[task.indices])

    def _pixels(self, index: int, item: np.ndarray) -> np.ndarray:
        field = self._fields[index]
        if field["mode"] == JPEG:
            return self._job.files.decode(np.array([index]), [item])[0]
        return item.reshape(field["height"], field["width"], -1)
