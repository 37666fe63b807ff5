"""The ways in which one dataset can be read, got ready beside training."""

import math
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from speedtune.cache.store import Cache
from speedtune.config import Config
from speedtune.engines.registry import load_engine
from speedtune.errors import SpeedtuneError, one_line
from speedtune.integrate.background import Waiting, forked, on_a_thread, threaded
from speedtune.integrate.copies import Copied, make_copy, may_copy, open_copy
from speedtune.integrate.examination import Examination, Report
from speedtune.integrate.passes import Pass
from speedtune.integrate.records import Stored, look_up
from speedtune.integrate.ways import Way, route_of
from speedtune.libraries.job import Job
from speedtune.libraries.registry import engine_of
from speedtune.loading.probing import with_findings
from speedtune.reuse.findings import REUSE
from speedtune.reuse.view import has_changed_files
from speedtune.sources.dataset.recognise import unpack
from speedtune.sources.options import LoaderOptions, options_in
from speedtune.system import vision

if TYPE_CHECKING:
    from speedtune.integrate.budget import Budget
    from speedtune.integrate.settings import Settings

_LONGEST_EXAMINATION = 600.0
_FILE_CHECK = 2.0
"""Seconds that a pass waits to hear that the copied files are unchanged. After that it starts without the copy."""


class Preparation:
    def __init__(self, current: Pass, settings: "Settings", budget: "Budget", owner: str, earlier: Any) -> None:
        """`earlier` is that of the same loader before, whose tables and copy this one may take over."""
        arguments = current.arguments
        self._settings, self._budget, self._owner, self._earlier = settings, budget, owner, earlier
        self._dataset, self._collate, self._init = arguments.dataset, arguments.collate_fn, arguments.worker_init_fn
        self._digest, self._recent = current.changes.digest, list(current.recent)
        self._ways: dict[Config, Way] = {}
        self._files_changed: Future[bool] | None = None
        self._steps: Waiting[None] | None = self._examine(options_in(arguments))
        self.job: Job
        self.report, self.stored = Report(), Stored()
        self.routes: dict[Config, float | None] = {}
        """With their pixels' difference."""
        self.copied: Copied | None = None
        self.may_copy = self.was_used = False

    @property
    def is_busy(self) -> bool:
        return self._steps is not None

    def advance(self) -> None:
        if self._steps and next(self._steps, True):
            self._steps = None
        if self._files_changed and self._files_changed.done():
            has_changed, self._files_changed = self._files_changed.result(), None
            if self.copied and has_changed:
                self.drop(self.copied.config)
            elif self.copied:
                self._ways[self.copied.config].is_withheld = False

    def _examine(self, options: LoaderOptions) -> Waiting[None]:
        vision.load()
        as_given, self.job = yield from threaded(partial(self._open, options))
        job, settings = self.job, self._settings
        examination = Examination(job, self._collate, self._recent[0] if self._recent else None, settings.tolerance)
        self.report, self.stored = yield from forked(
            lambda: (examination.run(), look_up(as_given, settings)), _LONGEST_EXAMINATION
        )
        self.job = job if self.report.probe is None else with_findings(job, self.report.probe)
        for config in self.report.ways:
            load_engine(engine_of(config))
        self.routes = dict(self.report.ways)
        self.may_copy = self.report.is_random and may_copy(self.job)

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
        self._steps, self.may_copy = self._copy(), False

    def _copy(self) -> Waiting[None]:
        job, claim = self.job, f"{self._owner} copy"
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
        is_same_code = arguments.collate_fn == self._collate and arguments.worker_init_fn == self._init
        return is_same_code and hasattr(self, "job") and self.job.source.is_opaque and not self._is_copying_or_copied

    @property
    def _is_copying_or_copied(self) -> bool:
        return self.copied is not None or (self.is_busy and bool(self.routes))

    def check_files(self) -> None:
        """As a pass begins."""
        if self.copied and not self._files_changed:
            way = self._ways[self.copied.config]
            way.is_withheld = True
            self._files_changed = on_a_thread(partial(has_changed_files, way.job.at("decoded").images))
            wait([self._files_changed], _FILE_CHECK)

    def drop(self, setting: Config) -> None:
        """With what it keeps on disk, unless an earlier run made that."""
        route = route_of(setting)
        self.routes.pop(route, None)
        if way := self._ways.pop(route, None):
            way.close()
        if REUSE in route.options:
            self._budget.claim_disk(self._owner, 0)
        if (copied := self.copied) and route == copied.config:
            self.copied = None
            self._budget.claim_disk(f"{self._owner} copy", 0)
            if copied.is_new:
                with suppress(OSError):
                    self.job.cache.remove(copied.name)

    def stop(self) -> None:
        if self._steps:
            self._steps.close()
        self._steps = None

    def close(self) -> None:
        self.stop()
        self.used()
        while self._ways:
            self._ways.popitem()[1].close()
        self.routes.clear()
