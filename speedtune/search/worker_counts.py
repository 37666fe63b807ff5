"""Find the worker counts under which an `IterableDataset` yields different samples, before it is searched."""

from contextlib import suppress

from speedtune.errors import SpeedtuneError
from speedtune.measure.process.client import Fault
from speedtune.measure.runner import TrialRunner
from speedtune.measure.splitting import why_changed
from speedtune.planning.candidates import barred_for_a_stream
from speedtune.planning.plans import usual_workers
from speedtune.planning.space import Space
from speedtune.system import deadline
from speedtune.system.log import logger
from speedtune.system.progress import progress
from speedtune.system.units import counted

_UNCHECKED = "the timeout left no time to check that the samples stay the same"


def barred_workers(space: Space, cores: int, runner: TrialRunner) -> dict[int, str]:
    """Return the worker counts that change a stream's samples, each with how. Data that is not a stream has none."""
    if (job := runner.job).source.stream_key is None:
        return {}
    counts = sorted({*space.num_workers, usual_workers(job, cores)} - {1})
    if why := barred_for_a_stream(job):
        return {count: why for count in (1, *counts) if count}
    own = job.options.num_workers
    counts.sort(key=lambda count: count != own)
    # Until it is checked, only the user's own count is trusted, or else one that cannot split at all.
    barred = {count: _UNCHECKED for count in counts if count != (own or 0)}
    one = None
    with (
        suppress(deadline.OutOfTime),
        deadline.limited(deadline.left() / 3),
        progress("Checking how the dataset splits among workers", len(counts)) as advance,
    ):
        try:
            one = runner.read_stream(1, 0, None)
            known = one.samples.total() if one.ended else None
            repeatable = one.ended and runner.read_stream(1, 1, known).samples == one.samples
        except Fault as fault:
            logger.info(f"The dataset cannot be read in a worker: {fault}")
            if job.options.num_workers or 0 not in space.num_workers:
                raise SpeedtuneError(f"The dataset cannot be read: {fault}") from None
            return {count: f"it fails in a worker: {fault}" for count in (1, *counts) if count}
        for done, count in enumerate(counts, 1):
            try:
                theirs = count == job.options.num_workers
                reason = why_changed(count, runner.read_stream(count, 0, known), one, repeatable, is_theirs=theirs)
            except Fault as fault:
                reason = str(fault)
            barred.pop(count, None)
            if reason:
                barred[count] = reason
            advance(done)
    if own is not None and own in barred:
        logger.warning(f"with your DataLoader's {counted(own, 'worker')}, {barred[own]}. The baseline has one worker.")
    if one and not one.ended:
        start = counted(one.samples.total(), "sample")
        runner.notes.append(f"Worker counts were checked on the dataset's first {start} only.")
    return barred
