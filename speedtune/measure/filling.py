"""Fill a table for the trials of one means of reuse, and tell from that what the job's first epoch will cost."""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from speedtune.config import Config
from speedtune.errors import UnsupportedError
from speedtune.libraries.job import Job
from speedtune.libraries.protocol import Task
from speedtune.libraries.shared.reusing import Reuse, ReusingReader
from speedtune.libraries.shared.streams import StreamReader
from speedtune.libraries.shared.workers import usual_workers
from speedtune.loading.probing import first_tasks
from speedtune.loading.sampler import samples_in_an_epoch
from speedtune.reuse.findings import TrialTable
from speedtune.system.page_cache import fits
from speedtune.system.units import show_seconds

_LEAST_BATCHES = 2
"""However slow they are, since the slowest datasets gain most."""


@dataclass(frozen=True)
class Filled:
    table: TrialTable
    size: int
    """The bytes that the job's table will take."""
    rate: float
    """Samples per second while it fills."""


def fill(job: Job, config: Config, empty: TrialTable, budget: int, seconds: float, beat: Callable[[], None]) -> Filled:
    """For about `seconds`. `budget` is the bytes that the job's own table may take."""
    if job.source.is_stream:
        return _fill_from_a_stream(job.updated(trial_table=empty), config, seconds, beat)
    config = replace(config, num_workers=usual_workers(job), prefetch=1)
    job, tasks = job.updated(trial_table=empty), first_tasks(job, config.batch_size)
    reuse, kept, began = Reuse(job, config), list[np.ndarray](), time.monotonic()
    with closing(ReusingReader(job, config, reuse)) as reader:
        for done, _ in enumerate(reader.epoch(tasks), 1):
            beat()
            table = reuse.reuser.table
            is_late = _LEAST_BATCHES < done < len(tasks) and time.monotonic() - began > seconds
            if table is None or table.is_full or is_late:
                break
            kept.append(tasks[done - 1].indices)
        made = sum(len(task.indices) for task in tasks[:done])
        rate = made / (time.monotonic() - began)
    if reuse.reuser.alarm:
        raise RuntimeError(str(reuse.reuser.alarm))
    if table is None or (job.scale == 1 and len(kept) == len(tasks) and made >= (samples_in_an_epoch(job.source) or 0)):
        size = table.size if table else 0
        return Filled(replace(empty, is_cold=not fits(size)), size, rate)
    # The workers were in the middle of further batches.
    stored = sum(map(len, kept)) + config.batch_size * max(1, config.num_workers) / 2
    whole = table.size / stored * (job.full_count or len(job.source) or samples_in_an_epoch(job.source) or made)
    size, share = min(budget, int(whole)), min(1.0, budget / max(1.0, whole))
    return Filled(replace(empty, batches=kept, share=share, is_cold=not fits(size)), size, rate)


def _fill_from_a_stream(job: Job, config: Config, seconds: float, beat: Callable[[], None]) -> Filled:
    """It takes a whole pass, since a stream cannot be asked for the samples that have been kept."""
    reuse, made, began = Reuse(job, config), 0, time.monotonic()
    length = samples_in_an_epoch(job.source) or 0
    with closing(StreamReader(job.updated(reuse=reuse), config)) as reader:
        for batch in reader.epoch([Task(np.zeros(0, np.int64), 0)]):
            beat()
            made, spent, table = made + batch.samples, time.monotonic() - began, reuse.reuser.table
            if table is None or table.is_full:
                raise UnsupportedError("what the stream reads does not fit in the disk budget (max_disk)")
            if spent > seconds or (spent > seconds / 4 and spent * length > seconds * made):
                raise UnsupportedError(
                    f"a pass over the stream takes over {show_seconds(seconds)}, so its later epochs cannot be timed. "
                    "A longer cutoff allows more"
                )
    if reuse.reuser.alarm:
        raise RuntimeError(str(reuse.reuser.alarm))
    assert job.trial_table is not None
    size = reuse.reuser.table.size if reuse.reuser.table else 0
    return Filled(replace(job.trial_table, is_cold=not fits(size)), size, made / (time.monotonic() - began))
