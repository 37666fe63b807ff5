"""Read a .beton file's samples in Python, using FFCV's allocation table."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from ffcv.reader import Reader

from speedtune.batches.batchers import batcher_for
from speedtune.batches.checksums import Checksums
from speedtune.batches.contents import Chunk, Contents
from speedtune.batches.plan import Plan, Task
from speedtune.cache.held import RESIZED
from speedtune.errors import DamagedCopy
from speedtune.libraries.ffcv.writer import FILE, JPEG, VerbatimImageField
from speedtune.libraries.shared.joined import Places, parts_of
from speedtune.libraries.shared.mapped import MappedSamples
from speedtune.libraries.shared.pack import runs_of
from speedtune.system.mapping import mapped_file


def tables_of(contents: Contents, folder: Path) -> Any:
    return Reader(str(folder / FILE), {} if contents.holds_records else {"image": VerbatimImageField})


class _JoinedMaps:
    """One array that spans several mappings, since FFCV reads from only one. The gaps between them are never read."""

    def __init__(self, maps: list[np.ndarray]) -> None:
        self._maps, first = maps, min(each.ctypes.data for each in maps)
        self.offsets = [each.ctypes.data - first for each in maps]
        length = max(offset + len(each) for offset, each in zip(self.offsets, maps, strict=True))
        self.__array_interface__ = {"data": (first, True), "shape": (length,), "typestr": "|u1", "version": 3}


class BetonSamples(MappedSamples):
    """A copy's samples, with FFCV's tables rewritten as if one file held just the job's samples and labels."""

    def __init__(self, contents: Contents, folder: Path, places: Places | None, checksums: Checksums | None) -> None:
        self.path, parts = folder / FILE, parts_of(folder) if places else [folder]
        betons, maps = [tables_of(contents, part) for part in parts], [mapped_file(part / FILE) for part in parts]
        span, metadata, extents = _JoinedMaps(maps), [], []
        for beton, content, offset in zip(betons, maps, span.offsets, strict=True):
            metadata.append(beton.metadata.copy())
            extents.append(own := beton.alloc_table[np.argsort(beton.alloc_table["sample_id"])])
            if (own["ptr"] + own["size"]).max() > len(content):
                raise DamagedCopy(RESIZED)
            own["ptr"] += np.uint64(offset)
            if not contents.holds_records:
                metadata[-1]["f0"]["data_ptr"] += np.uint64(offset)
        self.metadata, self.extents = np.concatenate(metadata, dtype=metadata[0].dtype), np.concatenate(extents)
        if places:
            rows = np.cumsum([0, *map(len, metadata)])[places.parts] + places.rows
            self.metadata, self.extents = self.metadata[rows], self.extents[rows]
            self.metadata["f1"] = contents.labels
        self.metadata.setflags(write=False)  # FFCV's is read-only, and a writable one would recompile its pipeline.
        self.labels, starts = self.metadata["f1"].astype(np.int64), self.extents["ptr"]
        super().__init__(np.asarray(span), starts, starts + self.extents["size"], self.labels, checksums)


def read_beton(contents: Contents, folder: Path) -> Iterator[Chunk]:
    samples = BetonSamples(contents, folder, None, None)
    if not contents.holds_records:  # FFCV's own loader relies on these fields.
        fields, is_jpeg = samples.metadata["f0"], contents.survey.plain & (contents.layout == "encoded")
        found = np.column_stack([fields["data_ptr"], fields["height"], fields["width"], fields["mode"] == JPEG])
        if not np.array_equal(found, np.column_stack([samples.extents["ptr"], contents.sizes, is_jpeg])):
            raise DamagedCopy("its table of images is wrong")
    for indices in runs_of(samples.extents["size"]):
        yield Chunk(indices, samples.items(indices), samples.labels[indices])


class MappedBeton:
    def __init__(self, plan: Plan, samples: BetonSamples) -> None:
        self._samples, self._fields, self._labels = samples, samples.metadata["f0"], samples.labels
        self._contents, self._batcher = plan.contents, batcher_for(plan)

    def __call__(self, task: Task) -> Any:
        items = self._samples.items(task.indices)
        if self._contents.holds_records:
            return self._batcher(task, items, self._labels[task.indices])
        pixels = [self._pixels(index, item) for index, item in zip(task.indices.tolist(), items, strict=True)]
        return self._batcher.from_pixels(task, pixels, self._labels[task.indices])

    def _pixels(self, index: int, item: np.ndarray) -> np.ndarray:
        field = self._fields[index]
        if field["mode"] == JPEG:
            return self._contents.source.decode(np.array([index]), [item])[0]
        return item.reshape(field["height"], field["width"], -1)
