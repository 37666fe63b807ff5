"""Write a .beton file with the images, or the records of other samples, exactly as they are."""

import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from ffcv.fields import BytesField, IntField, RGBImageField
from ffcv.memory_allocator import MemoryAllocator
from ffcv.types import ALLOC_TABLE_TYPE, HeaderType
from ffcv.writer import DatasetWriter, handle_sample

from speedtune.batches.contents import Chunk, Contents
from speedtune.libraries.protocol import CHECKPOINT_SECONDS
from speedtune.libraries.shared.pack import raw_bytes

FILE = "samples.beton"
CHECKPOINT = "checkpoint.npz"
JPEG, PIXELS = 0, 1  # These are FFCV's codes for how an image is stored.


class VerbatimImageField(RGBImageField):
    """A field that stores images unchanged. FFCV's own re-encodes JPEGs, losing detail, and needs three channels."""

    def encode(self, destination: np.ndarray, image: tuple[Any, np.ndarray], malloc: Callable[[int], Any]) -> None:
        item, (height, width) = image
        data = np.frombuffer(raw_bytes(item), np.uint8)
        destination["mode"] = JPEG if isinstance(item, bytes) else PIXELS
        destination["height"], destination["width"] = height, width
        destination["data_ptr"], storage = malloc(len(data))
        storage[:] = data


def write_beton(folder: Path, contents: Contents, chunks: Iterator[Chunk], page_size: int) -> None:
    """Write the file with FFCV's writer in this process, since FFCV's worker pool hangs when a sample fails."""
    fields = {"record": BytesField()} if contents.holds_records else {"image": VerbatimImageField()}
    fields["label"] = IntField()
    resuming = (folder / CHECKPOINT).exists()
    writer = DatasetWriter(os.devnull if resuming else str(folder / FILE), fields, page_size=page_size)
    writer.num_samples = len(contents)
    with patch("ffcv.writer.shared_memory"):  # Only its workers need that, and a kill would leave it in /dev/shm.
        writer.prepare()
    writer.fname = str(folder / FILE)
    metadata = np.zeros(writer.num_samples, writer.metadata_type)
    allocator = MemoryAllocator(writer.fname, writer.data_region_start, page_size)
    if resuming:
        _restore(folder, metadata, allocator)
    saved = time.monotonic()
    with allocator:
        for chunk in chunks:
            for index, item, label in zip(chunk.indices.tolist(), chunk.items, chunk.labels, strict=True):
                sample = _stored(contents, index, item), label
                handle_sample(sample, index, metadata.dtype.names, metadata, allocator, fields)
            if time.monotonic() - saved >= CHECKPOINT_SECONDS:
                _save(folder, metadata, allocator)
                saved = time.monotonic()
    writer.metadata_sm.buf = metadata.tobytes()
    writer.finalize(allocator.allocations)
    (folder / CHECKPOINT).unlink(missing_ok=True)


def _stored(contents: Contents, index: int, item: Any) -> Any:
    """Return the item in the form that its FFCV field takes."""
    if contents.holds_records:
        return np.frombuffer(item, np.uint8)
    return item, contents.sizes[index]


def _save(folder: Path, metadata: np.ndarray, allocator: Any) -> None:
    """Save a checkpoint, after ending the current page so that all samples so far are in the file."""
    allocator.flush_page()
    allocator.my_page = -1
    pages, allocations = allocator.next_page_written.value, np.array(allocator.allocations, np.uint64)
    np.savez(folder / "next.npz", metadata=metadata.view(np.uint8), allocations=allocations, pages=pages)
    (folder / "next.npz").replace(folder / CHECKPOINT)


def _restore(folder: Path, metadata: np.ndarray, allocator: Any) -> None:
    with np.load(folder / CHECKPOINT) as saved:
        metadata.view(np.uint8)[:], pages = saved["metadata"], int(saved["pages"])
        allocator.allocations = list(map(tuple, saved["allocations"].tolist()))
    allocator.next_page_allocated.value = allocator.next_page_written.value = pages
    os.truncate(folder / FILE, allocator.offset + pages * allocator.page_size)


def samples_saved(folder: Path) -> int:
    if not (folder / CHECKPOINT).exists():
        return 0
    with np.load(folder / CHECKPOINT) as saved:
        return len(saved["allocations"])


def pages_of(file: Path) -> range:
    """Return the byte range of the samples, which lies between the file's tables."""
    if file.name != FILE:
        return range(0)
    end = int(np.fromfile(file, HeaderType, 1)[0]["alloc_table_ptr"])
    return range(int(np.fromfile(file, ALLOC_TABLE_TYPE, offset=end)["ptr"].min(initial=end)), end)
