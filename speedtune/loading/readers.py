"""A setting's open readers, and the copy that they read."""

import os
import weakref
from collections.abc import Generator
from contextlib import suppress
from typing import Any

from speedtune.config import Config
from speedtune.libraries.job import Job
from speedtune.libraries.protocol import Library, Reader, Streams
from speedtune.loading.copies import CheckedCopy, CopyReader
from speedtune.loading.downloads import kept_downloads
from speedtune.pipeline.stages import Pipeline
from speedtune.reuse.view import ViewWatch


class Readers:
    """Keeps one reader between epochs. It does not refer to its loader, and so can clean up after it."""

    def __init__(
        self,
        library: Library,
        job: Job,
        config: Config,
        copy: CheckedCopy | None = None,
        *,
        keeps_downloads: bool = False,
    ) -> None:
        self.job, self.config, self.copy = job, config, copy.copy if copy else None
        self.served = job.at(config.layout)
        """The job as the library sees it."""
        self.folder = copy.held.path if copy and copy.held else None
        self._library, self._copy = library, copy
        is_remote = keeps_downloads and job.source.remote and job.source.format != "deeplake"
        self._kept = kept_downloads(job, f"{job.source.remote} {job.readable.digest()}") if is_remote else None
        self._in_place = self.served.updated(source=job.source.keeping(self._kept[0])) if self._kept else self.served
        self._idle: list[Reader] = []
        self._owner = os.getpid()
        self.watch = ViewWatch(job.source.own_dataset, self.served.images) if copy and job.is_seen_through else None
        self._translated = self._translation()
        self.closed, self._is_replaced, self._taken = False, False, 0
        self.passes: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()

    @property
    def has_parents_shards(self) -> bool:
        return bool(self.copy and self.copy.format.sequential and self.copy.rows is not None)

    def _translation(self) -> Pipeline | None:
        return self.served.engine.translate(self.served.pipeline) if self.served.source.images else None

    def has_stale_ops(self) -> bool:
        """Whether the user has changed a step that the engine stands in for, such as a RandAugment's magnitude."""
        return self._translation() != self._translated

    def take(self) -> Reader:
        reader = self._idle_or_new()
        self._taken += 1
        return reader

    def _idle_or_new(self) -> Reader:
        if self._copy is None:
            return self._idle.pop() if self._idle else self._of_the_source()
        self._copy.begin_an_epoch()
        return self._idle.pop() if self._idle else CopyReader(self._copy, self._library, self.config)

    def _of_the_source(self) -> Reader:
        reader = self._library.open(self._in_place, self.config, None)
        if reader.streams is None and (chunks := self.served.source.chunks()):
            lanes = self.config.num_workers if self._library.uses_processes(self.config) else 1
            reader.streams = Streams(chunks.samples, lanes, chunks.buffer)
        return reader

    def give_back(self, reader: Reader, *, finished: bool) -> None:
        if os.getpid() != self._owner:  # a forked worker may collect its copy of an abandoned iterator
            return
        if self._idle or self.closed or not (finished and reader.reusable):
            reader.close()
        else:
            self._idle.append(reader)
        self._taken -= 1
        if self._is_replaced and not self._taken:
            self.close()

    def give_way_to(self, others: "Readers") -> None:
        """Passes that are under way end as they began."""
        others.passes, self.passes, self._is_replaced = self.passes, weakref.WeakSet(), True
        if not self._taken:
            self.close()

    def forget(self) -> None:
        """Between epochs: drop the mappings and caches that the readers and the source hold."""
        self._drop_idle()
        self.job.source.forget()
        if self._kept:
            self._in_place.source.forget()

    def _drop_idle(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def close(self) -> None:
        if not self.closed and os.getpid() == self._owner:
            self.closed = True
            for running in list(self.passes):
                with suppress(ValueError):  # another thread is inside it
                    running.close()
            self._drop_idle()
            if not self.job.source.is_opaque:
                self.job.source.forget()
            if self._kept:
                self._in_place.source.forget()
                self._kept[1].release()
            if self.job.reuse:
                self.job.reuse.close()
            if self._copy:
                self._copy.close()
