"""Convert a source into a library's format."""

from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from speedtune.data.cache import Held
from speedtune.libraries.job import Job
from speedtune.libraries.protocol import Chunk, Format
from speedtune.machine import usable_cores
from speedtune.progress import Advance, progress
from speedtune.transforms.run import run_stage
from speedtune.workload import key_of

_CHUNK_BYTES = 8 << 20
_CHUNK_SAMPLES = 1024

Watch = Callable[[str, int], AbstractContextManager[Advance]]


@dataclass(frozen=True)
class Copy:
    job: Job
    """As at the layout."""
    format: Format
    layout: str
    for_shuffling: bool = True

    @property
    def _mixed(self) -> bool:
        """A sequential format gets a second, unshuffled copy for `shuffle=False`, which keeps the source's order."""
        return self.format.sequential and self.for_shuffling

    @property
    def name(self) -> str:
        applied = repr(self.job.applied_once.steps) if self.layout == "decoded" else None
        key = key_of([self.job.digest, applied, self.format.version, self._mixed])
        return f"{self.format.name}-{self.layout}-{key[:16]}"

    @property
    def title(self) -> str:
        return f"Converting to {self.format.name} ({self.layout})"

    @property
    def expected_bytes(self) -> int:
        return self.format.estimate(self.job, self.layout)

    @property
    def size(self) -> int | None:
        """Its bytes on disk, or None if it is not there."""
        entry = self.job.cache.entry(self.name)
        return entry.size if entry else None

    def hold(self, watch: Watch = progress) -> Held:
        """The copy, made first if it is missing."""

        def write(folder: Path) -> None:
            with watch(self.title, len(self.job.source)) as advance, closing(self._chunks(advance)) as chunks:
                self.format.write(folder, self.job, self.layout, chunks)

        about = f"{self.job.source.label}, {len(self.job.source):,} samples"
        return self.job.cache.hold(self.name, write, about=about, expected_bytes=self.expected_bytes)

    def _chunks(self, advance: Advance) -> Generator[Chunk, None, None]:
        """Threads read ahead of the writer. Decoding and resizing release the interpreter's lock."""
        count = len(self.job.source)
        order = np.random.default_rng(0).permutation(count) if self._mixed else np.arange(count)
        pixels = self.job.holds_pixels(self.layout)
        each = 3 * self.job.survey.sizes.prod(axis=1) if pixels else self.job.bytes_in(self.layout)
        size = int(np.clip(_CHUNK_BYTES // each.mean(), 1, _CHUNK_SAMPLES))
        threads = min(usable_cores(), 16) if self.job.source.thread_safe else 1
        ahead: deque[Future[Chunk]] = deque()
        with ThreadPoolExecutor(threads) as pool:
            for start in range(0, count + threads * size, size):
                if start < count:
                    ahead.append(pool.submit(self._read, order[start : start + size]))
                if start >= threads * size:
                    yield ahead.popleft().result()
                    advance(min(count, start - (threads - 1) * size))

    def _read(self, indices: np.ndarray) -> Chunk:
        source: Any = self.job.source
        labels = source.labels[indices]
        if not self.job.holds_pixels(self.layout):
            return Chunk(indices, source.read(indices), labels)
        return Chunk(indices, run_stage(self.job.applied_once, self.job.images.pixels(indices), 0), labels)
