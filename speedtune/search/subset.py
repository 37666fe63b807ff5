"""The bounded part of a large dataset that trials convert and read."""

from dataclasses import replace

from speedtune.cache.materialize import surveyed
from speedtune.libraries.job import Job
from speedtune.sources.base import SampleBound
from speedtune.system.machine import node_cores

MOST_SAMPLES = 50_000
BYTES_FOR_FOUR_CORES = 1_000_000_000
"""More cores read faster, and get up to eight times as much."""
_PILOT = 200


def sampled(job: Job, largest_batch: int, share: float = 1.0) -> Job:
    """The job itself where its data is small enough. Otherwise `share` makes the sample smaller still."""
    bound = SampleBound(MOST_SAMPLES, BYTES_FOR_FOUR_CORES * min(8, max(1, node_cores() // 4)), largest_batch)
    if job.source.is_opaque:
        return replace(job, sample_bound=bound, full_count=len(job.source))
    source = job.readable
    if len(source) <= _PILOT:
        return job
    pilot = surveyed(job.part(source.some(_PILOT)))
    count = bound.count_for(len(source), float(pilot.bytes_in("decoded").mean()))
    if count == len(source):
        return job
    sample = source.sample(max(min(count, largest_batch), int(share * count)))
    return replace(job, source=sample, surveyed=None, full_count=len(source))
