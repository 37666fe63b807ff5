"""Decode every image once, to learn its size and to find the bad ones before a job does."""

import io
import os
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageFile, UnidentifiedImageError

from speedtune.data.cache import Cache
from speedtune.data.decode import UNREADABLE
from speedtune.errors import InputError
from speedtune.machine import usable_cores
from speedtune.progress import progress
from speedtune.units import counted
from speedtune.workload import key_of

if TYPE_CHECKING:
    from speedtune.data.encoded import EncodedSource

_BAD = (0, 0, 0)
_CHUNK = 64
_WORTH_THREADS = 20_000
"""Below this many bytes a file, the work is in Python, and threads only get in each other's way."""
_LISTED = 20


def inspect_images(source: "EncodedSource", cache: Cache) -> np.ndarray:
    """A row an image: height, width, and whether it is an RGB or gray JPEG. A bad image's is all zero.

    Good rows are remembered by their stamps, so only new and changed files are read again.
    """
    rules = [ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS]
    name = f"images-{key_of([str(source.location), rules])[:24]}.npz"
    known, rows = _recall(cache, name)
    stamps = source.stamps()
    table = np.zeros((len(source), 3), np.int32)
    places = np.searchsorted(known, stamps).clip(max=len(known) - 1)
    seen = known[places] == stamps if len(known) else np.zeros(len(source), bool)
    table[seen] = rows[places[seen]]
    todo = np.flatnonzero(~seen)
    if len(todo):
        table[todo] = _inspect_all(source, todo)
        if len(good := todo[table[todo, 0] > 0]):
            known, order = np.unique(np.concatenate([known, stamps[good]]), return_index=True)
            saved = io.BytesIO()
            np.savez(saved, stamps=known, rows=np.concatenate([rows, table[good]])[order])
            cache.keep(name, saved.getvalue())
    return table


def _recall(cache: Cache, name: str) -> tuple[np.ndarray, np.ndarray]:
    saved = cache.recall_arrays(name)
    return (saved["stamps"], saved["rows"]) if saved else (np.zeros(0, np.uint64), np.zeros((0, 3), np.int32))


def _inspect_all(source: "EncodedSource", indices: np.ndarray) -> np.ndarray:
    def inspect(chunk: np.ndarray) -> np.ndarray:
        return np.array([_inspect(source, index) for index in chunk.tolist()], np.int32)

    threads = min(usable_cores(), 16) if source.file_sizes.mean() > _WORTH_THREADS and source.thread_safe else 1
    chunks = np.array_split(indices, -(-len(indices) // _CHUNK))
    parts: list[np.ndarray] = []
    pool = ThreadPoolExecutor(threads)
    try:
        with progress("Checking images", len(indices), quiet_below=500) as advance:
            for part in (pool.map if threads > 1 else map)(inspect, chunks):
                parts.append(part)
                advance(min(len(indices), len(parts) * _CHUNK))
    finally:
        pool.shutdown(cancel_futures=True)
    return np.concatenate(parts)


def _inspect(source: "EncodedSource", index: int) -> tuple[int, int, int]:
    try:
        return _decode_cheaply(source, index)
    except UNREADABLE:
        return _BAD


def _decode_cheaply(source: "EncodedSource", index: int) -> tuple[int, int, int]:
    with Image.open(io.BytesIO(source.read(np.array([index]))[0])) as image:
        row = image.height, image.width, image.format == "JPEG" and image.mode in ("RGB", "L")
        image.draft(None, (1, 1))  # a JPEG is still read to its end, at an eighth of its size
        image.load()
    return row


def problems_in(source: "EncodedSource", table: np.ndarray) -> dict[int, str]:
    """Each bad image's place and fault, by its index. Only as many are explained as can be listed."""
    problems = {}
    for index in np.flatnonzero(table[:, 0] == 0).tolist():
        problems[index] = source.path(index)
        if len(problems) <= _LISTED:
            try:
                _decode_cheaply(source, index)
            except UNREADABLE as error:
                problems[index] += f": {why_unreadable(error) if source.file_sizes[index] else _why_empty(error)}"
    return problems


def _why_empty(error: Exception) -> str:
    return "it is empty" if isinstance(error, UnidentifiedImageError) else why_unreadable(error)


def why_unreadable(error: Exception) -> str:
    if isinstance(error, Image.DecompressionBombError):
        most = 2 * (Image.MAX_IMAGE_PIXELS or 0)
        return f"it has over {most:,} pixels, the limit (twice PIL.Image.MAX_IMAGE_PIXELS)"
    if isinstance(error, UnidentifiedImageError):
        return "it is not in a known image format"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno)
    return str(error) if isinstance(error, InputError | OSError) else f"{type(error).__name__}: {error}"


def list_problems(problems: dict[int, str], verdict: str) -> str:
    lines = list(problems.values())
    more = [f"and {len(lines) - _LISTED:,} more"] if len(lines) > _LISTED else []
    return "\n  ".join([f"{counted(len(lines), 'file')} {verdict}:", *lines[:_LISTED], *more])
