"""Read the user's own dataset through a `Reuser`, with a `DataLoader`'s workers."""

import os
import socket
import time
import uuid
import warnings
from collections.abc import Generator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from speedtune.cache.held import Held
from speedtune.config import REUSE, Config
from speedtune.engines.compiled import CompiledEngine
from speedtune.engines.deferred.batches import collate_deferred, settle_tensors
from speedtune.engines.deferred.renderer import Renderer
from speedtune.errors import one_line
from speedtune.identity.keys import key_of
from speedtune.libraries.job import Job
from speedtune.libraries.protocol import Reader, Task
from speedtune.libraries.shared import slots
from speedtune.libraries.shared.batches import as_pending, collated, per_sample, transformed
from speedtune.libraries.shared.workers import PoolReader, usual_workers
from speedtune.reuse.findings import TRANSFORMS, TrialTable
from speedtune.reuse.keeper import Mismatch
from speedtune.reuse.reuser import Reuser
from speedtune.reuse.table import Table
from speedtune.reuse.workers import SHORT_SECONDS, WorkerWatch
from speedtune.system.launch import rank_and_world
from speedtune.system.seeding import seeded
from speedtune.system.signals import is_from_a_handler

_FEWEST_ENTRIES = 1 << 14
_UNKNOWN_LENGTH = 1 << 20


def open_table(job: Job, folder: Any, limit: int) -> Table:
    assert job.findings is not None
    entries = (len(job.source) or _UNKNOWN_LENGTH) * (1 + 2 * job.findings.reads_a_sample)
    table = Table(folder, max(_FEWEST_ENTRIES, int(entries)), limit)
    table.lends = not job.source.is_stream
    return table


class Reuse:
    """What one loader keeps of a dataset, for as long as it is open."""

    def __init__(self, job: Job, config: Config, owner: str | None = None) -> None:
        """Loaders with one `owner` share a table."""
        assert job.findings is not None
        self._job, self._means = job, str(config.options[REUSE])
        renderer = Renderer(CompiledEngine()) if job.engine.augments and job.findings.swaps else None
        self.reuser = Reuser(job.reused_dataset, job.findings, self._means, renderer, self._table_for)
        self._held: Held | None = None
        self._damaged: Path | None = None
        self._token, self._has_warned = owner or uuid.uuid4().hex, False

    def _table_for(self, version: str) -> Table:
        job = self._job
        if trial := job.trial_table:
            table = open_table(job, trial.folder, trial.limit)
            table.is_cold = trial.is_cold
            if trial.share < 1:
                table.take_no_more()
            return table
        self._release()
        lasting = job.source.key_options.get("data_version")
        launch = [os.environ.get(name) for name in ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID")]
        # The ranks of one launch on one node share a table. Its keys tell their datasets apart.
        owner = lasting if lasting is not None else launch if rank_and_world()[1] > 1 else self._token
        name = key_of([socket.gethostname(), owner, self._means, version, job.source.label, len(job.source)])[:24]
        about = f"{job.source.label}: work that is the same in every epoch"
        self._held = job.cache.scratch(f"reuse-{name}", about, lasting=lasting is not None)
        return open_table(job, self._held.path, job.disk_budget())

    def _release(self) -> None:
        held, self._held = self._held, None
        if held:
            held.release()

    def warn_if_ended(self) -> None:
        """Or if what is kept has been damaged."""
        if (table := self.reuser.table) and table.is_damaged and table.folder != self._damaged:
            self._damaged = table.folder
            message = f"What is kept of your Dataset in {table.folder} is damaged. Those samples are made again."
            warnings.warn(message, stacklevel=1)
        if self.reuser.alarm and not self._has_warned:
            self._has_warned = True
            message = f"Reuse has ended, and your Dataset's own code runs from here on: {self.reuser.alarm}."
            warnings.warn(message, stacklevel=1)

    @property
    def is_slow(self) -> bool:
        """Whether samples take as long as in a plain loader."""
        is_trial = self._job.trial_table is not None
        return bool(self.reuser.alarm) or (self.reuser.is_filling and self._means != TRANSFORMS and not is_trial)

    def close(self) -> None:
        self.reuser.close()
        self._release()


class ReusingFetch:
    def __init__(self, job: Job, reuser: Reuser, workers: int, watch: WorkerWatch | None) -> None:
        self._watch = watch
        self._job, self._reuser, self._plain = job, reuser, per_sample(job)
        self._transforms = job.source.is_opaque and job.transform is not None
        self._is_default = job.collate is None and job.loader_options.batched and job.source.stacks
        self._finish = not workers and job.device == "cpu"
        self._follows_an_init = bool(workers and job.loader_options.worker_init)

    def __call__(self, task: Task) -> Any:
        batch = self._batch(task)
        if self._watch:
            self._watch.after_a_batch()
        return batch

    def _batch(self, task: Task) -> Any:
        reuser, job = self._reuser, self._job
        if reuser.alarm:
            return self._plain(task)
        if self._follows_an_init:
            self._follows_an_init = False
            reuser.begin_worker()
        try:
            with seeded(task.seed):
                stacks, batched = self._is_default and not self._transforms, job.loader_options.batched
                batch = reuser.batch(task.indices.tolist(), self._collate, batched=batched, stacks=stacks)
            failure = ""
        except (Exception, Mismatch) as error:
            if is_from_a_handler(error):
                raise
            failure = one_line(error)
        if reuser.table and not reuser.table.was_whole():
            return self._plain(task)
        if not (failure or reuser.alarm):
            return batch
        batch = self._plain(task)  # an error of the user's own is raised here, as it would have been
        reuser.alarm.ring(f"a batch failed with it ({failure}), and not without")
        return batch

    def _collate(self, samples: Any) -> Any:
        samples = transformed(self._job, samples) if self._transforms else samples
        if not self._is_default:
            batch = collated(self._job, samples)
            return settle_tensors(batch) if self._reuser.renderer else batch
        return as_pending(collate_deferred(samples, finish=self._finish, stacker=slots.stack))


class ReusingReader(Reader):
    """Until its table is filled it has the plain loader's workers, if the setting has fewer."""

    def __init__(self, job: Job, config: Config, reuse: Reuse) -> None:
        self._job, self._config, self._reuse = job, config, reuse
        self._pool: Reader | None = None
        self._workers: int | None = None
        self._watch: WorkerWatch | None = None
        self._last_epoch = 0.0
        """The seconds of the last one that did not fill the table."""

    def _begin_epoch(self) -> Reader:
        job, config, reuse = self._job, self._config, self._reuse
        if self._watch and not self._watch.are_as_new():
            self.close()
        # Workers that stay do not see the user's changes, in a DataLoader either.
        stay = self._watch or (self._pool and self._workers and config.options.get("persistent"))
        if not stay and not reuse.reuser.alarm:
            reuse.reuser.begin_epoch()
        workers = max(config.num_workers, usual_workers(job) if reuse.is_slow else 0)
        assert job.findings is not None
        may_keep = job.findings.is_stateless and not (
            job.loader_options.worker_init or config.options.get("persistent")
        )
        keeps = bool(may_keep and workers and self._last_epoch < SHORT_SECONDS and not reuse.reuser.is_waiting)
        if self._pool is None or workers != self._workers or (keeps and not self._watch):
            self.close()
            self._watch, self._workers = WorkerWatch(job.user_code) if keeps else None, workers
            options = {**config.options, **({"persistent": True} if keeps else {})}
            config = replace(config, num_workers=workers, prefetch=config.prefetch or 2, options=options)
            self._pool = PoolReader(ReusingFetch(job, reuse.reuser, workers, self._watch), job, config)
        return self._pool

    def epoch(self, tasks: Sequence[Task]) -> Generator[Any, None, None]:
        job, reuse, began, pool = self._job, self._reuse, time.monotonic(), self._begin_epoch()
        is_slow = reuse.is_slow
        if job.trial_table and job.trial_table.batches:
            tasks = _onto_kept_samples(tasks, job.trial_table, as_they_are=job.loader_options.sets_own_batches)
        for number, batch in enumerate(pool.epoch(tasks), 1):
            reuse.reuser.is_filling &= number < len(tasks)
            reuse.warn_if_ended()
            yield batch
        self._last_epoch = 0.0 if is_slow else time.monotonic() - began
        if self._watch and (self._watch.is_over or time.monotonic() - began >= SHORT_SECONDS):
            self.close()

    def close(self) -> None:
        if self._pool:
            self._pool.close()
        self._pool = self._watch = None


def _onto_kept_samples(tasks: Sequence[Task], table: TrialTable, *, as_they_are: bool) -> list[Task]:
    order, starts = np.concatenate(table.batches * 2), np.cumsum([0, *map(len, table.batches)])
    moved = []
    for number, task in enumerate(tasks):
        place = task.seed % len(table.batches)
        indices = table.batches[place] if as_they_are else order[starts[place] : starts[place] + len(task.indices)]
        is_kept = int((number + 1) * table.share) > int(number * table.share)
        indices = indices if as_they_are or len(indices) == len(task.indices) else np.resize(indices, len(task.indices))
        moved.append(task._replace(indices=indices) if is_kept else task)
    return moved
