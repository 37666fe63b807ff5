"""Manage a plan's open readers, with the copy and the call cache that they read."""

import os
import warnings
import weakref
from collections import Counter
from collections.abc import Generator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from speedtune.adapters import patches
from speedtune.batches.plan import Plan, Route
from speedtune.cache.calls import CallCache
from speedtune.cache.opening import notice, open_call_cache
from speedtune.config import READS, REUSE
from speedtune.copies.checked import CheckedCopy, CopyReader
from speedtune.copies.downloads import kept_downloads
from speedtune.errors import SpeedtuneError
from speedtune.fetching.link import HANDOVERS, Link, new_switches, spare_threads
from speedtune.libraries.protocol import Reader, Streams
from speedtune.libraries.registry import get_library
from speedtune.loading.warm_cache import WarmCache
from speedtune.planning.job import Job
from speedtune.system.log import logger


class Readers:
    """A loader's readers, one reused across epochs. It has no reference to the loader, so can clean up after it."""

    def __init__(
        self,
        job: Job,
        plan: Plan,
        copy: CheckedCopy | None = None,
        *,
        for_timing: bool = False,
        warm: WarmCache | None = None,
    ) -> None:
        self.job, self.config, self.copy, self.warm = job, plan.config, copy.copy if copy else None, warm
        self.folder = copy.held.path if copy and copy.held else None
        self.counts = Counter[str]()  # This counts the fast path's calls, by feature.
        self._library, self._copy, self._closing = get_library(plan.config.library), copy, ExitStack()
        self.plan = plan
        if copy:
            self._closing.callback(copy.close)
        elif not for_timing and plan.source.keeps_downloads:
            self._keep_downloads()
        self._calls = self._call_cache() if plan.config.options.get(REUSE) == READS else None
        self._switches = new_switches()
        self._switches.is_fast, self._switches.threads = True, spare_threads(plan.config.num_workers)
        self._switches.handover, self._switches.can_expand = HANDOVERS.index("uint8"), True
        self._idle: list[Reader] = []
        self._owner = os.getpid()
        self.closed, self._is_replaced, self._taken = False, False, 0
        self.passes: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()

    def _keep_downloads(self) -> None:
        job, source = self.job, self.plan.source
        if kept := kept_downloads(job.cache, job.max_disk, source.label, f"{source.remote} {source.digest()}"):
            self._closing.enter_context(kept[1])
            self.plan = replace(self.plan, source=source.keeping(kept[0]))

    def _call_cache(self) -> CallCache | None:
        job = self.job
        if self.warm:
            self._closing.callback((calls := CallCache(self.warm.folder, self.warm.limit)).close)
            return calls
        if job.max_disk == 0:
            return None
        try:
            return open_call_cache(job.cache, job.source.key_options.get("data_version"), job.max_disk, self._closing)
        except (SpeedtuneError, OSError) as error:
            warnings.warn(f"Decoded files are not cached. {error}", stacklevel=1)
            return None

    @property
    def has_parents_shards(self) -> bool:
        return bool(self.copy and self.copy.format.sequential and self.copy.rows is not None)

    def take(self) -> Reader:
        """Return a reader for a new epoch."""
        self.plan.seeder.refresh()
        if self.plan.is_fast and self.plan.route in (Route.STEPS, Route.DATASET, Route.STREAM):
            patches.find()  # Forked workers then need not import anything.
            if self._calls:
                patches.adopt(self.plan.source.own_dataset, self.plan.transform, self.plan.options.collate)
        if self._copy:
            self._copy.begin_an_epoch()
        reader = self._idle.pop() if self._idle else self._open()
        self._taken += 1
        return reader

    def _open(self) -> Reader:
        plan, report = self.plan, partial(_report, self.counts, self._switches, None if self.warm else self._calls)
        plan = replace(plan, link=Link(self._switches, self._calls, None, False, report)) if plan.is_fast else plan
        if self._copy:
            return CopyReader(self._copy, self._library, plan)
        reader = self._library.open(plan, None)
        if reader.streams is None and (chunks := plan.source.chunks()):
            reader.streams = Streams(chunks.samples, plan.config.num_workers if plan.in_workers else 1, chunks.buffer)
        return reader

    def give_back(self, reader: Reader, *, finished: bool) -> None:
        if os.getpid() != self._owner:  # A forked worker may collect its copy of an abandoned iterator.
            return
        if self._idle or self.closed or not (finished and reader.reusable):
            reader.close()
        else:
            self._idle.append(reader)
        self._taken -= 1
        if self._is_replaced and not self._taken:
            self.close()

    def give_way_to(self, others: "Readers") -> None:
        """Hand the running iterators to `others`, and close once those have finished with their current readers."""
        others.passes, self.passes, self._is_replaced = self.passes, weakref.WeakSet(), True
        if not self._taken:
            self.close()

    def forget(self) -> None:
        """Drop the mappings and caches of the idle readers and the source. Call this between epochs."""
        while self._idle:
            self._idle.pop().close()
        self.job.source.forget()
        self.plan.source.forget()

    def close(self) -> None:
        if not self.closed and os.getpid() == self._owner:
            self.closed = True
            for running in list(self.passes):
                with suppress(ValueError):  # Another thread is running this generator.
                    running.close()
            with self._closing:
                self.forget()


def _report(
    total: Counter[str], switches: Any, calls: CallCache | None, counts: Counter[str], differences: list[str]
) -> None:
    if calls and counts["stored"] and not total["stored"]:
        logger.info(f"This loader is {notice(calls, 'reuse=False')}")
    total.update(counts)
    for feature in set(differences) - set(switches.off.decode().split()):
        switches.off += f" {feature}".encode()
        warnings.warn(
            f"{feature} differed from its library, which does it from now on. Please report this.", stacklevel=1
        )
