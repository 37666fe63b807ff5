"""Convert a source into a library's format."""

import tempfile
import time
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from speedtune.cache.store import Entry, Send
from speedtune.config import Config
from speedtune.engines.batchwise import shapes_of
from speedtune.engines.numpy import NumpyEngine
from speedtune.identity.keys import key_of
from speedtune.libraries.job import Job
from speedtune.libraries.protocol import Chunk, Format
from speedtune.libraries.registry import get_library
from speedtune.libraries.shared.shards import ORDER, SHARD_BYTES
from speedtune.system.log import logger
from speedtune.system.machine import node_cores
from speedtune.system.parallel import in_order
from speedtune.system.progress import Advance, Watch, progress
from speedtune.system.units import show_bytes, show_seconds

_CHUNK_BYTES = 8 << 20
_CHUNK_SAMPLES = 1024
_MANY_CHUNKS = 4
"""Fewer are not worth starting processes for."""
_LONG_CHUNKS = 60
"""From here on, the time is estimated first."""


@dataclass(frozen=True)
class Copy:
    """Says which copy a setting reads, and how it is written. `materialize` makes it."""

    job: Job
    """As at the layout."""
    format: Format
    layout: str
    for_shuffling: bool = True
    remote: bool = False

    @classmethod
    def of(cls, job: Job, config: Config, for_shuffling: bool = True) -> "Copy":
        library = get_library(config.library)
        remote = job.cache.bucket is not None and library.reads_s3
        return cls(job.at(config.layout), library.format_for(config), str(config.layout), for_shuffling, remote)

    @property
    def _mixed(self) -> bool:
        """A sequential format gets a second, unshuffled copy for `shuffle=False`, which keeps the source's order."""
        return self.format.sequential and self.for_shuffling

    @property
    def name(self) -> str:
        applied = [step.key() for step in self.job.applied_once.ops] if self.layout == "decoded" else None
        key = key_of([self.job.digest, applied, self.format.version, self._mixed, self.remote and str(self.job.cache)])
        return f"{self.format.name}-{self.layout}-{key[:16]}"

    @property
    def title(self) -> str:
        return f"Converting to {self.format.name} ({self.layout})"

    @property
    def expected_bytes(self) -> int:
        return self.format.estimate(self.job, self.layout)

    @property
    def entry(self) -> Entry | None:
        return self.job.cache.entry(self.name, remote=self.remote)

    @property
    def count(self) -> int:
        return len(self.job.source)

    @property
    def staged_bytes(self) -> int:
        """The most that is on the local disk at a time. Shards leave for the bucket as they are finished."""
        return (
            min(2 * SHARD_BYTES, self.expected_bytes) if self.remote and self.format.sequential else self.expected_bytes
        )

    @property
    def resumable(self) -> bool:
        return type(self.format).resume is not Format.resume

    def write(self, folder: Path, send: Send, watch: Watch) -> None:
        done = self.format.resume(folder, self.job, self.layout)
        if done:
            logger.info(f"Resuming an interrupted conversion after {done:,} of {self.count:,} samples")
        if watch is progress and self.count - done > _LONG_CHUNKS * self._chunk_size:
            self._announce(folder, self.count - done)
        with watch(self.title, self.count) as advance, closing(self._chunks(done, advance, send)) as chunks:
            self.format.write(folder, self.job, self.layout, chunks)

    def remove(self) -> bool:
        return self.job.cache.remove(self.name, remote=self.remote)

    def _announce(self, folder: Path, left: int) -> None:
        """Times the reading and the writing of one chunk. Reading is shared among the cores, and writing is not."""
        rows = np.sort(np.random.default_rng(0).choice(len(self.job.source), self._chunk_size, replace=False))
        pilot = replace(self, job=self.job.part(rows))
        began = time.perf_counter()
        chunk = pilot._read(np.arange(len(rows)))
        reading = time.perf_counter() - began
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            self.format.write(Path(scratch), pilot.job, self.layout, iter([chunk]))
        both = time.perf_counter() - began
        seconds = max(both / node_cores(), both - reading) * left / len(rows)
        where = (
            self.job.cache
            if self.remote
            else f"{self.job.cache.root}, which has {show_bytes(self.job.cache.free_bytes())} free"
        )
        logger.info(
            f"The copy will take about {show_seconds(seconds)}, and {show_bytes(self.expected_bytes)} in {where}"
        )

    @property
    def _chunk_size(self) -> int:
        pixels = self.job.holds_pixels(self.layout)
        each = 3 * self.job.survey.sizes.prod(axis=1) if pixels else self.job.bytes_in(self.layout)
        return int(np.clip(_CHUNK_BYTES // each.mean(), 1, _CHUNK_SAMPLES))

    def _chunks(self, done: int, advance: Advance, send: Send) -> Generator[Chunk, None, None]:
        count, size = len(self.job.source), self._chunk_size
        order = np.random.default_rng(0).permutation(count) if self._mixed else np.arange(count)
        parts = [order[start : start + size] for start in range(done, count, size)]
        with closing(in_order(self._read, parts, worth_it=len(parts) >= _MANY_CHUNKS)) as chunks:
            for chunk in chunks:
                yield chunk
                advance(done := done + len(chunk.indices))
                if self.format.sequential:
                    send([ORDER])

    def _read(self, indices: np.ndarray) -> Chunk:
        job, labels = self.job, self.job.readable.labels[indices]
        if not job.holds_pixels(self.layout):
            return Chunk(indices, (job.source.records or job.files).read(indices), labels)
        # Always with this engine, so that a copy is the same for all of them.
        pixels = job.images.pixels(indices)
        return Chunk(
            indices, NumpyEngine().apply(pixels, job.applied_once.program(shapes_of(pixels)[:, :2], 0)), labels
        )
