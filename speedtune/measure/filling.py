"""Fill a call cache for trials on the user's own Dataset, and estimate what the job's first epoch will cost."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from speedtune.batches.plan import Route, Task
from speedtune.cache.calls import CallCache
from speedtune.config import Config
from speedtune.errors import UnsupportedError
from speedtune.loading.build import open_readers
from speedtune.loading.readers import Readers
from speedtune.loading.sampler import first_tasks, samples_in_an_epoch
from speedtune.loading.warm_cache import WarmCache
from speedtune.planning.job import Job
from speedtune.system.machine import free_memory
from speedtune.system.page_cache import fits
from speedtune.system.units import show_seconds

_LEAST_BATCHES = 2
"""This many batches are made however slow they are, since the slowest datasets gain most from the cache."""
_FULL = 0.9


@dataclass(frozen=True)
class Filled:
    warm: WarmCache
    size: int  # The job's cache will take this many bytes.
    rate: float  # These are the samples per second while the cache fills.


def fill(job: Job, config: Config, empty: WarmCache, seconds: float, beat: Callable[[], None]) -> Filled:
    """Fill the cache for about `seconds`, or with one whole epoch for a stream."""
    calls, began = CallCache(empty.folder, empty.limit), time.monotonic()
    with closing(open_readers(job, config, shuffle=True, prepare=False, for_timing=True, warm=empty)) as readers:
        is_stream, length = readers.plan.route is Route.STREAM, samples_in_an_epoch(job.source) or 0
        tasks = [Task(np.zeros(0, np.int64), 0)] if is_stream else first_tasks(job.source, config.batch_size)
        made, batches, spent = 0, 0, 0.0
        for batch in _epoch(readers, tasks, beat):
            made += batch.samples if is_stream else len(tasks[batches].indices)
            batches, spent = batches + 1, time.monotonic() - began
            if is_stream:
                _check_a_stream(calls, spent, seconds, length / made)
            elif batches > _LEAST_BATCHES and (spent > seconds or calls.size > _FULL * empty.limit / 2):
                break
        tasks = tasks if is_stream else tasks[:batches]
        # A value that does not come from a persistent file is cached only when its key is seen a second time.
        for _ in _epoch(readers, tasks, beat) if calls.size else ():
            pass
    budget = job.disk_budget()
    whole = calls.size * (1 if is_stream else max(1.0, (len(job.source) or length) / max(1, made)))
    # Entries that would not stay in memory count as misses, which underestimates the rate.
    room = min(budget, whole if fits(whole) else free_memory() // 2)
    share, is_whole = min(1.0, room / whole) if whole else 1.0, is_stream or made >= max(length, len(job.source), 1)
    cached = [] if not whole or (is_whole and share == 1) else [task.indices for task in tasks]
    warm = replace(empty, limit=0, batches=[] if is_stream else cached, share=share)
    return Filled(warm, int(min(budget, whole)), made / max(spent, 1e-9))


def _epoch(readers: Readers, tasks: Sequence[Task], beat: Callable[[], None]) -> Any:
    reader = readers.take()
    try:
        for batch in reader.epoch(tasks):
            beat()
            yield batch
    finally:
        readers.give_back(reader, finished=False)


def _check_a_stream(calls: CallCache, spent: float, seconds: float, passes: float) -> None:
    """Raise unless the stream's epoch fits the time and disk limits. `passes` is its length over the samples read."""
    if calls.size > _FULL * (calls.max_bytes or 0):
        raise UnsupportedError("what the stream reads does not fit in the disk budget (max_disk)")
    if spent > seconds or (spent > seconds / 4 and spent * passes > seconds):
        raise UnsupportedError(
            f"a pass over the stream takes over {show_seconds(seconds)}, so its later epochs cannot be timed. "
            "A longer cutoff allows more"
        )
