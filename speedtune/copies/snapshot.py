"""Store the samples of an opaque dataset, by running its own code once for each."""

import os
import tempfile
import uuid
import weakref
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from speedtune.batches.checksums import errors_as_damage
from speedtune.cache.budget import default_limit
from speedtune.cache.description import Entry, Send
from speedtune.cache.held import Held
from speedtune.cache.store import Cache
from speedtune.errors import UnsupportedError, one_line
from speedtune.identity.fingerprint import fingerprint
from speedtune.identity.keys import key_of
from speedtune.libraries.shared.workers import show_in_worker_info
from speedtune.samples.records import FORMAT_VERSION
from speedtune.sources.base import SampleBound, Source
from speedtune.sources.dataset.frozen import FrozenWriter, entry_of, open_frozen, read_back
from speedtune.system import deadline
from speedtune.system.children import end_with_parent, in_workers
from speedtune.system.machine import node_cores
from speedtune.system.progress import progress
from speedtune.system.units import show_bytes

_TIMEOUT = 600.0
_BATCH = 32
_MANY = 200


@dataclass(frozen=True)
class Snapshot:
    """The stored samples of an opaque dataset, from which its copies are made. Any augmentation in it is frozen."""

    source: Source
    cache: Cache
    max_disk: int | None
    name: str
    count: int  # In trials on a large dataset, only this many random samples are stored.

    @classmethod
    def of(cls, source: Source, cache: Cache, max_disk: int | None) -> "Snapshot":
        """Describe a source's snapshot. Without `data_version` the data may have changed, so the name is random."""
        key = uuid.uuid4().hex
        if (version := source.key_options.get("data_version")) is not None:
            key = key_of([len(source), fingerprint(source.own_dataset, "exact"), version, FORMAT_VERSION])
        return cls(source, cache, max_disk, f"samples-{key[:16]}", len(source))

    @property
    def entry(self) -> Entry | None:
        return self.cache.entry(self.name)

    def bounded(self, bound: SampleBound | None) -> "Snapshot":
        """Return a snapshot that fits the bound. This reads a few samples to estimate their size."""
        if bound is None or self.count <= _MANY or self.entry:
            return self
        with tempfile.TemporaryDirectory() as scratch:
            written = replace(self, count=_BATCH)._write(Path(scratch))
        count = bound.count_for(self.count, written / _BATCH)
        return replace(self, name=f"{self.name}-{count}", count=count) if count < self.count else self

    def write(self, folder: Path, send: Send) -> None:
        self._write(folder)

    def read_back(self, folder: Path) -> None:
        with errors_as_damage():
            read_back(folder)

    def open(self, held: Held) -> Source:
        """Return a source that keeps the snapshot open. Without `data_version`, it is deleted with that source."""
        source, cache = self.source, self.cache
        unwanted = None if "data_version" in source.key_options else (cache, self.name)
        try:
            frozen = open_frozen(held.path)
        except BaseException:
            _let_go(held, os.getpid(), unwanted)
            raise
        weakref.finalize(frozen, _let_go, held, os.getpid(), unwanted)
        kept = {name: getattr(source, name) for name in ("label", "classes", "loader_options", "stacks")}
        return frozen.updated(**kept, made_in=entry.seconds if (entry := self.entry) else 0.0)

    def _write(self, folder: Path) -> int:
        source, free = self.source, self.cache.free_bytes()
        budget = default_limit(self.cache) if self.max_disk is None else min(self.max_disk, free)
        indices = np.sort(np.random.default_rng(0).permutation(len(source))[: self.count])
        writer, done = FrozenWriter(folder), 0
        with (
            closing(_batches(source, indices)) as batches,
            progress("Reading samples", len(indices), quiet_below=_MANY) as advance,
        ):
            for entries in batches:
                writer.add(entries)
                advance(done := done + len(entries))
                if (expected := writer.written * len(source) // done) > budget:
                    raise UnsupportedError(
                        f"its samples need about {show_bytes(expected)}, and the disk budget (max_disk) is "
                        f"{show_bytes(budget)}"
                    )
        writer.finish()
        return writer.written


def _let_go(held: Held, owner: int, unwanted: tuple[Cache, str] | None) -> None:
    held.release()
    if unwanted and os.getpid() == owner:
        unwanted[0].remove(unwanted[1])


def _batches(source: Source, indices: np.ndarray) -> Generator[Any, None, None]:
    """Yield samples read in workers, so a hang or crash spares the caller. Fixed seeds make the content repeatable."""

    def begin(worker: int) -> None:
        end_with_parent()
        show_in_worker_info(source.own_dataset)
        if source.loader_options.worker_init:
            source.loader_options.worker_init(worker)

    def read(some: np.ndarray) -> list[Any]:
        return list(map(entry_of, source.samples(some)))

    parts, timeout = np.split(indices, range(_BATCH, len(indices), _BATCH)), min(_TIMEOUT, max(0.1, deadline.left()))
    try:
        yield from in_workers(read, parts, min(node_cores(), 16), begin=begin, timeout=timeout)
    except Exception as error:
        deadline.check()
        raise UnsupportedError(f"the Dataset cannot be copied: {one_line(error)}") from error
