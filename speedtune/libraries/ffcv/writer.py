"""Write a .beton file with the images exactly as they are."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from ffcv.fields import IntField, RGBImageField
from ffcv.memory_allocator import MemoryAllocator
from ffcv.writer import DatasetWriter, handle_sample

from speedtune.libraries.job import Job
from speedtune.libraries.pack import raw_bytes
from speedtune.libraries.protocol import Chunk

FILE = "samples.beton"
JPEG, PIXELS = 0, 1
"""FFCV's numbers for how an image is stored."""


class VerbatimImageField(RGBImageField):
    """FFCV's own field encodes JPEGs a second time, which loses detail, and takes only three channels."""

    def encode(self, destination: np.ndarray, image: tuple[Any, np.ndarray], malloc: Callable[[int], Any]) -> None:
        item, (height, width) = image
        data = np.frombuffer(raw_bytes(item), np.uint8)
        destination["mode"] = JPEG if isinstance(item, bytes) else PIXELS
        destination["height"], destination["width"] = height, width
        destination["data_ptr"], storage = malloc(len(data))
        storage[:] = data


def write_beton(folder: Path, job: Job, layout: str, chunks: Iterator[Chunk], page_size: int) -> None:
    """Drives FFCV's writer in this process. Its own worker pool waits for ever when a sample fails."""
    fields = {"image": VerbatimImageField(), "label": IntField()}
    writer = DatasetWriter(str(folder / FILE), fields, page_size=page_size)
    writer.num_samples = len(job.source)
    writer.prepare()
    writer.metadata_sm.unlink()  # it stays mapped, and a killed conversion leaves nothing in /dev/shm
    metadata = np.zeros(writer.num_samples, writer.metadata_type)
    allocator = MemoryAllocator(writer.fname, writer.data_region_start, page_size)
    sizes = job.sizes_in(layout)
    try:
        with allocator:
            for chunk in chunks:
                for row, (index, item) in enumerate(zip(chunk.indices.tolist(), chunk.items, strict=True)):
                    if layout == "encoded" and not job.survey.plain[index]:
                        item = job.files.decode(chunk.indices[row : row + 1], [item])[0]
                    sample = (item, sizes[index]), chunk.labels[row]
                    handle_sample(sample, index, metadata.dtype.names, metadata, allocator, fields)
        writer.metadata_sm.buf[: metadata.nbytes] = metadata.tobytes()
        writer.finalize(allocator.allocations)
    finally:
        writer.metadata_sm.close()
