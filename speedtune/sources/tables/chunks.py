"""Read single rows of chunks that can only be read from their start."""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Generator, Sequence
from typing import Any

HELD_BYTES = 256 << 20
"""A process buffers at most this many bytes of the rows that it has read past."""
_OPEN_CHUNKS = 2

ReadChunk = Callable[[int], Generator[tuple[Any, int], None, None]]
"""A `ReadChunk` yields each row of a chunk, with its size in bytes."""


class ChunkReader:
    """A reader that buffers the rows it passes until they are needed, so that in chunk order each is read once."""

    def __init__(self, read: ReadChunk, lengths: Sequence[int]) -> None:
        self._read, self._lengths, self._owner = read, lengths, os.getpid()
        self._lock = threading.Lock()
        self._held: OrderedDict[tuple[int, int], tuple[Any, int]] = OrderedDict()
        self._open: dict[int, tuple[int, Generator[tuple[Any, int], None, None]]] = {}
        self._bytes = 0

    @property
    def is_inherited(self) -> bool:
        """A reader that a fork inherited shares its file offsets with the parent, and its lock may be taken."""
        return self._owner != os.getpid()

    def rows(self, places: Sequence[tuple[int, int]]) -> list[Any]:
        """Return the rows at these places, each of which is a chunk's number and a row in it."""
        with self._lock:
            found = {place: self._row(*place) for place in sorted(set(places))}
        return [found[place] for place in places]

    def _row(self, chunk: int, wanted: int) -> Any:
        if (chunk, wanted) in self._held:
            return self._take((chunk, wanted))
        at, rows = self._open.pop(chunk, (0, None))
        if rows is None or at > wanted:
            at, rows = 0, self._read(chunk)
        for row in range(at, wanted):
            self._hold((chunk, row), next(rows))
        item = next(rows)[0]
        if wanted + 1 < self._lengths[chunk]:
            self._open[chunk] = wanted + 1, rows
        if len(self._open) > _OPEN_CHUNKS:
            self._finish(next(iter(self._open)))
        return item

    def _finish(self, chunk: int) -> None:
        """Buffer the rest of a chunk if it fits. A shuffle buffer may span many small chunks, and will soon want it."""
        at, rows = self._open.pop(chunk)
        for row in range(at, self._lengths[chunk]):
            if self._bytes + (found := next(rows))[1] > HELD_BYTES:
                return
            self._hold((chunk, row), found)

    def _take(self, place: tuple[int, int]) -> Any:
        item, size = self._held.pop(place)
        self._bytes -= size
        return item

    def _hold(self, place: tuple[int, int], row: tuple[Any, int]) -> None:
        if place not in self._held:
            self._held[place] = row
            self._bytes += row[1]
        while self._bytes > HELD_BYTES:
            self._take(next(iter(self._held)))
