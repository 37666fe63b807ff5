"""Decode every image once, to learn its size and to find the bad ones before a job does."""

import io
import os
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from PIL import Image, ImageFile, UnidentifiedImageError
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from speedtune.cache.store import Cache
from speedtune.cache.team import SharedWork, in_a_team
from speedtune.errors import InputError
from speedtune.identity.keys import key_of
from speedtune.sources.decode import UNREADABLE, is_16_bit
from speedtune.system.children import in_order
from speedtune.system.progress import progress
from speedtune.system.s3 import Missing
from speedtune.system.units import counted

OTHER, PLAIN_JPEG, DEEP = range(3)
"""These are the kinds of image. A plain JPEG is RGB or gray, and a deep image has 16 bits."""

_VERSION = 3
_BAD = (0, 0, 0, 0)
_CHUNK = 128
_WORTH_PROCESSES = 5_000
LISTED = 20


class ImageFiles(Protocol):
    """The interface that inspection needs from a source."""

    remote: str | None
    location: Path | None

    @property
    def file_sizes(self) -> np.ndarray: ...

    def __len__(self) -> int: ...

    def path(self, index: int) -> str: ...

    def read(self, indices: np.ndarray) -> list[bytes]: ...

    def stamps(self) -> np.ndarray: ...


def inspect_images(source: ImageFiles, cache: Cache) -> np.ndarray:
    """Return each image's height, width, kind and checksum, or zeros if it is bad. Good rows are cached by stamp."""
    rules = [_VERSION, ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS]
    name = f"images-{key_of([source.remote or str(source.location), rules])[:24]}.npz"
    work, done = None, ""
    if in_a_team() and len(todo := _known(source, cache.notes.recall(name))[1]) > _CHUNK:
        chunks, done = _in_chunks(todo), f"checked-{xxh3_64_hexdigest(source.stamps()[todo].tobytes())}"
        work = SharedWork(cache, done, len(chunks), lambda number: {"rows": _inspect_chunk(source, chunks[number])})
        work.help_until(lambda: cache.notes.recall(done) is not None)
    with work.leading() if work else nullcontext(), cache.alone(name):  # Only one rank per node reads the images.
        table, left = _known(source, saved := cache.notes.recall(name, fresh=work is not None))
        if len(left):
            table[left] = _inspect_all(source, left, work if work and np.array_equal(left, todo) else None)
            _remember(cache, name, saved, source.stamps()[left], table[left])
        if work:
            cache.notes.keep(done)
    return table


def _known(source: ImageFiles, saved: dict[str, Any] | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the table with its cached rows filled in, and the indices of the rows that missed."""
    table, seen = np.zeros((len(source), len(_BAD)), np.int64), np.zeros(len(source), bool)
    if saved:
        known, stamps = saved["stamps"], source.stamps()
        places = np.searchsorted(known, stamps).clip(max=len(known) - 1)
        seen = known[places] == stamps
        table[seen] = saved["rows"][places[seen]]
    return table, np.flatnonzero(~seen)


def _remember(cache: Cache, name: str, saved: dict[str, Any] | None, stamps: np.ndarray, rows: np.ndarray) -> None:
    if (good := rows[:, 0] > 0).any():
        saved = saved or {"stamps": stamps[:0], "rows": rows[:0]}
        known, order = np.unique(np.concatenate([saved["stamps"], stamps[good]]), return_index=True)
        cache.notes.keep(name, stamps=known, rows=np.concatenate([saved["rows"], rows[good]])[order])


def _in_chunks(indices: np.ndarray) -> list[np.ndarray]:
    return np.array_split(indices, -(-len(indices) // _CHUNK))


def _inspect_all(source: ImageFiles, indices: np.ndarray, work: SharedWork | None) -> np.ndarray:
    def inspect(number: int) -> np.ndarray:
        return work.take(number)["rows"] if work else _inspect_chunk(source, chunks[number])

    chunks, parts = _in_chunks(indices), list[np.ndarray]()
    much = len(indices) > _WORTH_PROCESSES or source.file_sizes[indices].sum() > _WORTH_PROCESSES * 10_000
    with progress("Checking new images", len(indices), quiet_below=500) as advance:
        for part in in_order(inspect, range(len(chunks)), worth_it=much, cores=work.cores if work else None):
            parts.append(part)
            advance(min(len(indices), len(parts) * _CHUNK))
    return np.concatenate(parts)


def _inspect_chunk(source: ImageFiles, chunk: np.ndarray) -> np.ndarray:
    try:
        files: list[bytes | None] = list(source.read(chunk))
    except UNREADABLE:
        files = [None] * len(chunk)  # Each file is then read alone, to find the bad one.
    return np.array([_inspect(source, *each) for each in zip(chunk.tolist(), files, strict=True)], np.int64)


def _inspect(source: ImageFiles, index: int, content: bytes | None) -> tuple[int, ...]:
    try:
        return _decode_cheaply(source, index, content)
    except UNREADABLE as error:
        if isinstance(error, InputError) and not isinstance(error, Missing):
            raise  # A refusal by the server says nothing about the image.
        return _BAD


def _decode_cheaply(source: ImageFiles, index: int, content: bytes | None = None) -> tuple[int, ...]:
    content = source.read(np.array([index]))[0] if content is None else content
    with Image.open(io.BytesIO(content)) as image:
        is_plain = image.format == "JPEG" and image.mode in ("RGB", "L")
        row = image.height, image.width, PLAIN_JPEG if is_plain else DEEP if is_16_bit(image) else OTHER
        image.draft(None, (1, 1))  # A JPEG is still read to its end, at an eighth of its size.
        image.load()
    return *row, xxh3_64_intdigest(content) >> 1


def problems_in(source: ImageFiles, table: np.ndarray) -> dict[int, str]:
    """Return each bad image's location by index. Only as many as a message can list also get their fault."""
    problems = {}
    for index in np.flatnonzero(table[:, 0] == 0).tolist():
        problems[index] = source.path(index)
        if len(problems) <= LISTED:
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
    more = [f"and {len(lines) - LISTED:,} more"] if len(lines) > LISTED else []
    return "\n  ".join([f"{counted(len(lines), 'file')} {verdict}:", *lines[:LISTED], *more])
