"""Choose the bounded sample of a large dataset that trials convert and read."""

from dataclasses import replace
from typing import cast

from speedtune.planning.job import Job
from speedtune.planning.preparing import check_batchable, runnable, surveyed, with_a_snapshot, with_its_parent
from speedtune.planning.space import Space
from speedtune.sources.base import ReadableSource, SampleBound
from speedtune.system.log import logger
from speedtune.system.machine import node_cores

MOST_SAMPLES = 50_000
BYTES_FOR_FOUR_CORES = 1_000_000_000
"""More cores read faster, so the limit grows with them, up to eight times this."""
_PILOT = 200


def job_for_trials(job: Job, space: Space, ranks: int, share: float = 1.0) -> Job:
    """Return the job ready for a search: surveyed, and cut down to a sample if it is large."""
    job = sampled(runnable(job), 2 * ranks * max(space.batch_size), share)
    if job.scale > 1:
        logger.info(f"Measuring on a sample of {len(job.source):,} of the {job.full_count:,} samples")
    check_batchable(job := surveyed(job), max(space.batch_size))
    return job if space.layouts == ("source",) else with_its_parent(with_a_snapshot(job))


def sampled(job: Job, largest_batch: int, share: float = 1.0) -> Job:
    """Return the job on a sample of its data, or unchanged if the data is small. `share` shrinks the sample further."""
    bound = SampleBound(MOST_SAMPLES, BYTES_FOR_FOUR_CORES * min(8, max(1, node_cores() // 4)), largest_batch)
    if job.source.is_opaque:
        return replace(job, sample_bound=bound, full_count=len(job.source))
    source = cast(ReadableSource, job.source)
    if len(source) <= _PILOT:
        return job
    pilot = surveyed(replace(job, source=source.take(source.some(_PILOT)), survey=None)).contents("decoded")
    assert pilot is not None
    count = bound.count_for(len(source), float(pilot.lengths.mean()))
    if count == len(source):
        return job
    sample = source.sample(max(min(count, largest_batch), int(share * count)))
    return replace(job, source=sample, survey=None, full_count=len(source))
