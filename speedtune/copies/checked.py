"""Read a copy so that damage to it never reaches a batch."""

import multiprocessing
import warnings
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from speedtune.batches.batchers import batcher_for
from speedtune.batches.checksums import Checksums
from speedtune.batches.plan import Plan, Task
from speedtune.cache.held import Held, HeldCopy
from speedtune.cache.kept import KeptDownloads
from speedtune.copies.copy import Copy
from speedtune.copies.downloads import kept_downloads
from speedtune.copies.materialize import materialize
from speedtune.errors import DamagedCopy, SpeedtuneError, one_line
from speedtune.libraries.protocol import Library, Reader, Streams
from speedtune.libraries.shared.shards import buffer_samples, shard_samples
from speedtune.libraries.shared.workers import PoolReader
from speedtune.system.launch import rank_and_world

_LONGEST_WAIT_OF_RANKS = 60.0
"""Ranks remake only a copy that took fewer seconds than this, as the others wait in a collective that can time out."""


class CheckedCopy:
    """A loader's handle on a copy. While the copy is damaged, the same samples are read from the source instead."""

    def __init__(self, copy: Copy, *, may_write: bool, may_bypass: bool, download_limit: int | None = 0) -> None:
        """Open the copy. For one in a bucket, keep what is read, with `download_limit` as its `max_disk`."""
        self.copy, self._may_write, self._may_bypass = copy, may_write, may_bypass
        self.held: HeldCopy | None = None
        self._checksums: Checksums | None = None
        self.version = 0  # This goes up whenever the copy's readers must be reopened.
        self._seconds = 0.0
        self._streams: Streams | None = None
        self._download_limit = download_limit if copy.remote else 0
        self._kept: tuple[KeptDownloads, Held] | None = None
        self._hold(may_write)

    def _hold(self, may_write: bool) -> None:
        try:
            self.held = materialize(self.copy, may_write=may_write)
            self._checksums = self.copy.checksums(self.held.path)
            if may_write and self._may_bypass and (entry := self.copy.entry):  # Only a job does this, not a search.
                self.copy.cache.retire_replaced(entry.name)
            label = self.copy.contents.source.label
            self._kept = kept_downloads(self.copy.cache, self._download_limit, label, str(self.held.path))
        except DamagedCopy as error:
            self.bypass(str(error))
        except BaseException:
            self.close()
            raise
        self.version += 1

    def bypass(self, reason: str) -> None:
        if self.held:
            self._seconds = entry.seconds if (entry := self.copy.entry) else 0.0
            self.held.mark_damaged(reason)
        self.close()
        self.version += 1
        problem = f"The copy {self.copy.name} in {self.copy.cache} is damaged: {reason}."
        if not self._may_bypass:
            raise DamagedCopy(problem)
        later = "until it is made again" if self._may_rebuild else "which is slower. `speedtune prepare` mends it"
        warnings.warn(f"{problem} Reading the same samples from the source, {later}.", stacklevel=1)

    @property
    def _may_rebuild(self) -> bool:
        return self._may_write and (rank_and_world()[1] == 1 or self._seconds < _LONGEST_WAIT_OF_RANKS)

    def begin_an_epoch(self) -> None:
        """Remake a damaged copy, but only once, since the disk may be at fault."""
        if self.held is None and self._may_rebuild:
            self._may_write = False
            try:
                with warnings.catch_warnings(action="ignore"):  # The damage has been reported already.
                    self._hold(may_write=True)
            except SpeedtuneError as error:
                warnings.warn(f"Going on without the copy {self.copy.name}. {error}", stacklevel=1)

    def check_again(self) -> None:
        """Verify the copy again after its files have changed, which may have been just a `touch`."""
        if self.held and (damage := self.held.damage()):
            return self.bypass(damage)
        self._checksums = self._checksums and self._checksums.anew()
        self.version += 1

    def serving(self, plan: Plan) -> Plan:
        """Return the plan for reading this copy, which for a `Subset` may be that of its whole dataset."""
        source = plan.source if self.copy.rows is None else self.copy.contents.source
        return replace(plan, source=source, stored=self.copy.contents, checksums=self._checksums)

    def open(self, library: Library, plan: Plan) -> Reader:
        if self.held and not self.held.is_untouched():
            self.check_again()
        if self.held:
            try:
                folder = self._kept[0].path(self.held.path) if self._kept else self.held.path
                reader = library.open(self.serving(plan), folder)
                self._streams = reader.streams
                return reader
            except Exception as error:
                if not (damage := str(error) if isinstance(error, DamagedCopy) else self.held.damage()):
                    raise
                self.bypass(damage)
        return self._reader_of_the_source(self.serving(plan))

    def _reader_of_the_source(self, plan: Plan) -> Reader:
        copy, workers = self.copy, 0 if multiprocessing.current_process().daemon else plan.config.num_workers
        plan = replace(plan, config=replace(plan.config, num_workers=workers, options={}), in_workers=bool(workers))
        batcher = batcher_for(plan)
        reader = PoolReader(lambda task: batcher(task, *copy.contents.read(task.indices)[1:]), plan)
        reader.streams = self._streams  # The other ranks plan their epochs by these shards.
        if reader.streams is None and copy.format.sequential:
            size = shard_samples(copy.contents)
            shards = np.split(copy.order, range(size, copy.count, size))
            reader.streams = Streams(shards, max(1, workers), buffer_samples(copy.contents))
        return reader

    def stop_keeping(self) -> None:
        """Stop using the download cache, from which a damaged download would be read again."""
        kept, self._kept = self._kept, None
        if kept:
            kept[1].release()

    def close(self) -> None:
        self.stop_keeping()
        held, self.held = self.held, None
        if held:
            held.release()


class CopyReader(Reader):
    """A wrapper of a library's reader. If the copy changes or fails a check, a new reader resumes at the same batch."""

    def __init__(self, copy: CheckedCopy, library: Library, plan: Plan) -> None:
        self._copy, self._library, self._plan = copy, library, plan
        self._open()
        streams, rows = self._reader.streams, copy.copy.rows
        self.streams = streams.of_a_subset(rows) if streams and rows is not None else streams

    def _open(self) -> None:
        self._reader = self._copy.open(self._library, self._plan)
        self._version, self.reusable, self._is_open = self._copy.version, self._reader.reusable, True

    def _is_outdated(self) -> bool:
        if (held := self._copy.held) and held.has_changed():
            self._copy.check_again()
        return self._version != self._copy.version

    def epoch(self, tasks: Sequence[Task]) -> Generator[Any, None, None]:
        done, has_failed = 0, False
        if (rows := self._copy.copy.rows) is not None:
            tasks = [task._replace(indices=rows[task.indices]) for task in tasks]
        while done < len(tasks):
            if self._is_outdated() or not self._is_open:
                self.close()
                self._open()
            try:
                with closing(self._reader.epoch(tasks[done:])) as batches:
                    for batch in batches:
                        if self._is_outdated():  # The copy may have changed while this batch was being made.
                            break
                        done += 1
                        yield batch
                    else:
                        return
            except Exception as error:
                if not self._is_outdated():
                    if not isinstance(error, DamagedCopy) or self._copy.held is None:
                        raise
                    if has_failed:  # The first failure may have been transient.
                        self._copy.bypass(one_line(error).removeprefix("DamagedCopy: "))
                    has_failed = True
                    self._copy.stop_keeping()
            self.close()

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self._reader.close()
