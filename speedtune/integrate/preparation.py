"""The ways in which one dataset can be read, got ready beside training."""

import math
import sys
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from speedtune.cache.store import Cache
from speedtune.config import REUSE, Config
from speedtune.engines.registry import load_engine
from speedtune.errors import SpeedtuneError, one_line
from speedtune.integrate.background import Waiting, forked, on_a_thread, threaded
from speedtune.integrate.copies import Copied, make_copy, may_copy, open_copy
from speedtune.integrate.examination import Examination, Report, as_examined
from speedtune.integrate.passes import Pass, starts_by_fork
from speedtune.integrate.records import Stored, look_up
from speedtune.integrate.ways import Way, route_of
from speedtune.libraries.job import Job
from speedtune.libraries.registry import engine_of
from speedtune.reuse.view import has_changed_files
from speedtune.sources.dataset.recognise import unpack
from speedtune.sources.options import LoaderOptions, options_of
from speedtune.system import vision

if TYPE_CHECKING:
    from speedtune.integrate.budget import Budget
    from speedtune.integrate.settings import Settings

_LONGEST_EXAMINATION = 600.0
_MOST_COPIES = 4
"""Of a dataset that keeps changing."""
_FILE_CHECK = 2.0
"""Seconds that a pass waits to hear that the copied files are unchanged. After that it starts without the copy."""


class Preparation:
    def __init__(
        self, current: Pass, settings: "Settings", budget: "Budget", owner: str, earlier: "Preparation | None"
    ) -> None:
        """`earlier` is that of the same loader before, whose tables and copy this one may take over."""
        arguments = current.arguments
        self._settings, self._budget, self._owner, self._earlier = settings, budget, owner, earlier
        self._dataset, self._collate, self._init = arguments.dataset, arguments.collate_fn, arguments.worker_init_fn
        self._digest, self._recent = current.changes.digest, list(current.recent)
        self._is_spawned = bool(arguments.num_workers) and not starts_by_fork(arguments)
        self._ways: dict[Config, Way] = {}
        self._files_changed: Future[bool] | None = None
        self._steps: Waiting[None] | None = self._examine(options_of(arguments))
        self.job: Job
        self.report, self.stored = Report(), Stored()
        self.routes: dict[Config, float | None] = {}
        """With their pixels' difference."""
        self.copied: Copied | None = None
        self.may_copy = self.was_used = self._is_opaque = False
        self._copies_left = _MOST_COPIES
        if earlier:
            earlier._stop()

    @property
    def is_busy(self) -> bool:
        return self._steps is not None

    def advance(self) -> None:
        if self._steps and next(self._steps, True):
            self._steps = None
        if self._files_changed and self._files_changed.done():
            has_changed, self._files_changed = self._files_changed.result(), None
            if has_changed:
                self._forget_the_copy(remove=False)  # the next one adds to it
                self._digest = None  # its files are listed anew
            elif self.copied:
                self._ways[self.copied.config].is_withheld = False

    def _examine(self, options: LoaderOptions) -> Waiting[None]:
        if "torchvision" in sys.modules:
            vision.load()
        as_given, self.job = yield from threaded(partial(self._open, options))
        job, settings, self._is_opaque = self.job, self._settings, self.job.source.is_opaque
        index = self._recent[0] if self._recent else None
        examination = Examination(job, self._collate, index, settings.tolerance, is_spawned=self._is_spawned)
        self.report, self.stored = yield from forked(
            lambda: (examination.run(), look_up(as_given, settings)), _LONGEST_EXAMINATION
        )
        self.job = as_examined(job, self.report)
        for config in self.report.ways:
            load_engine(engine_of(config))
        self.routes = dict(self.report.ways)
        self.may_copy = self.report.is_random and may_copy(self.job)
        if self.may_copy and self._earlier and self._earlier.copied:
            yield from self._copy()

    def _open(self, options: LoaderOptions) -> tuple[Job, Job]:
        """The job as `tune` would know it, and the one that we read, which never touches the loader's sampler."""
        settings, cache = self._settings, Cache(self._settings.cache_dir)
        source = unpack(self._dataset, options)
        source.allows_reuse = settings.reuse
        if settings.data_version is not None:
            source.key_options = {**source.key_options, "data_version": settings.data_version}
        if options.order is not None:
            batches, items = (self._recent, None) if options.batched else (None, self._recent)
            options = replace(options, batch_sampler=batches, sampler=items)
        # A loader with no workers never calls its worker_init_fn.
        options = replace(options, generator=None, worker_init=options.worker_init if options.num_workers else None)
        as_given, read = (
            Job(each, each.transform, "cpu", cache) for each in (source, source.updated(loader_options=options))
        )
        return as_given, read.updated(max_disk=self._budget.disk_left(self._owner))

    def start_copy(self) -> None:
        self._steps = self._copy()

    def _copy(self) -> Waiting[None]:
        job, claim = self.job, f"{self._owner} copy"
        self.may_copy, self._copies_left = False, self._copies_left - 1
        room = self._budget.disk_left(claim)
        self._budget.claim_disk(claim, room)
        try:
            making = partial(make_copy, job, self._collate, self._recent[0], room, self._settings.tolerance)
            copied = yield from forked(making, math.inf)
            job, held = yield from threaded(partial(open_copy, job, copied))
        except SpeedtuneError as error:
            self.report.left_out["a decoded copy"] = one_line(error)
            self._budget.claim_disk(claim, 0)
            return
        load_engine(engine_of(copied.config))
        self._budget.claim_disk(claim, copied.size)
        self.copied, self.routes[copied.config] = copied, copied.difference
        self._ways[copied.config] = Way(job, copied.config, self._collate, copy=held, may_keep_workers=self._may_keep)

    @property
    def _may_keep(self) -> bool:
        return self.report.is_stateless and not self.job.loader_options.worker_init

    def way_for(self, setting: Config) -> Way | None:
        route = route_of(setting)
        if route in self.routes and route not in self._ways:
            job = self.job
            if REUSE in route.options:
                left = self._budget.disk_left(self._owner)
                # Samples vary, and a later loader is to find some room.
                wanted = max(left // 2, int(2 * self.report.kept_bytes_a_sample * len(job.source)))
                job = job.updated(max_disk=min(left, wanted))
                self._budget.claim_disk(self._owner, min(left, wanted))
            self._ways[route] = Way(job, route, self._collate, owner=self._owner, may_keep_workers=self._may_keep)
        return self._ways.get(route)

    def used(self) -> None:
        """A way has delivered, and so holds whatever it shares with the earlier preparation."""
        self.was_used = True
        if earlier := self._earlier:
            self._earlier = None
            earlier.close()

    def fits(self, current: Pass) -> bool:
        """Whether it was made for this pass's dataset. One that runs its own code follows its own changes."""
        arguments = current.arguments
        if arguments.dataset is not self._dataset or current.changes.digest is None:
            return False
        if current.changes.digest == self._digest:
            return True
        return self._is_opaque and arguments.collate_fn == self._collate and arguments.worker_init_fn == self._init

    def begin_pass(self, current: Pass) -> None:
        """Of one that it fits. A copy is only used while the dataset and its files are as they were."""
        if current.changes.digest != self._digest:
            self._digest = current.changes.digest
            if self.copied or (self.is_busy and self.routes):
                self._stop()
                self._forget_the_copy(remove=False)
        if self.copied and not self._files_changed:
            way = self._ways[self.copied.config]
            way.is_withheld = True
            self._files_changed = on_a_thread(partial(has_changed_files, way.job.at("decoded").images))
            wait([self._files_changed], _FILE_CHECK)

    def kept_bytes(self, setting: Config) -> int:
        way = self._ways.get(route_of(setting))
        return way.kept_bytes if way else 0

    def keep_only(self, setting: Config | None) -> None:
        """The others give their disk back, unless an earlier run filled it."""
        winner = setting and route_of(setting)
        if self.copied and self.copied.config != winner:
            self._forget_the_copy(remove=True)
            self.may_copy = False
        elif self.copied:
            self.job.cache.retire_replaced(self.copied.name)
        for route in [route for route in self._ways if route != winner and REUSE in route.options]:
            self._ways.pop(route).close()
            self._budget.claim_disk(self._owner, 0)

    def _forget_the_copy(self, *, remove: bool) -> None:
        copied, self.copied, self.may_copy = self.copied, None, self._copies_left > 0
        self._budget.claim_disk(f"{self._owner} copy", 0)
        if copied:
            del self.routes[copied.config]
            self._ways.pop(copied.config).close()
            if remove and copied.is_new:
                with suppress(OSError):
                    self.job.cache.remove(copied.name)

    def _stop(self) -> None:
        if self._steps:
            self._steps.close()
        self._steps = None

    def close(self) -> None:
        self._stop()
        self.used()
        while self._ways:
            self._ways.popitem()[1].close()
        self.routes.clear()
