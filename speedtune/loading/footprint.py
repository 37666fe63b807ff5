"""Whether a setting's queue of batches fits in memory, judged before it is started."""

import sys

from speedtune.config import Config
from speedtune.libraries.job import Job
from speedtune.libraries.registry import get_library
from speedtune.libraries.torch import is_per_sample
from speedtune.pipeline.stages import Stage
from speedtune.system import machine
from speedtune.system.units import show_bytes


def known_sample_bytes(job: Job) -> int:
    """A delivered sample's size, or 0 if it takes the user's code to tell."""
    if job.has_user_code:
        return 0
    return int(job.output_sizes.prod(axis=1).max()) * job.images.channels * (4 if job.pipeline.first.to_float else 1)


def why_too_big(job: Job, config: Config, sample_bytes: int, budget: int | None = None, ranks: int = 1) -> str | None:
    job, count = job.at(config.layout), job.full_count or len(job.source) or sys.maxsize
    batch = min(config.batch_size, count)
    queued = min(ranks * (config.num_workers * config.prefetch + 1), -(-count // batch))
    if get_library(config.library).uses_processes(config) and (shared := machine.shared_memory()):
        last = job.pipeline.last
        as_uint8 = job.source.images and not job.collate and isinstance(last, Stage) and last.to_float
        needed = queued * batch * sample_bytes // (4 if as_uint8 and not is_per_sample(config) else 1)
        if needed > shared[1]:
            return (
                f"it needs {show_bytes(needed)} of shared memory, and /dev/shm has {show_bytes(shared[1])} free "
                "(in Docker, raise --shm-size)"
            )
    elif (needed := queued * batch * sample_bytes) > machine.free_memory():
        return f"its queue needs {show_bytes(needed)} of memory, and {show_bytes(machine.free_memory())} is free"
    if budget is not None and needed > budget:
        return f"its queue alone needs {show_bytes(needed)}, and max_memory is {show_bytes(budget)}"
    return None
