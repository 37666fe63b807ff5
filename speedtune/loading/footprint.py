"""Whether a setting's queue of batches fits in memory, judged before it is started."""

from speedtune import machine
from speedtune.config import Config
from speedtune.libraries.job import Job
from speedtune.libraries.registry import get_library
from speedtune.libraries.torch import is_per_sample
from speedtune.transforms.recipe import Stage
from speedtune.units import show_bytes


def known_sample_bytes(job: Job) -> int:
    """A delivered sample's size, or 0 if it takes the user's code to tell."""
    if job.runs_user_code:
        return 0
    return int(job.output_sizes.prod(axis=1).max()) * job.images.channels * (4 if job.recipe.first.to_float else 1)


def why_too_big(job: Job, config: Config, sample_bytes: int) -> str | None:
    batch = min(config.batch_size, len(job.source))
    queued = min(config.num_workers * config.prefetch + 1, -(-len(job.source) // batch))
    if get_library(config.library).uses_processes(config) and (shared := machine.shared_memory()):
        last = job.recipe.last
        as_uint8 = job.why_not("decoded") is None and isinstance(last, Stage) and last.to_float
        needed = queued * batch * sample_bytes // (4 if as_uint8 and not is_per_sample(config) else 1)
        if needed > shared[1]:
            return (
                f"it needs {show_bytes(needed)} of shared memory, and /dev/shm has {show_bytes(shared[1])} free "
                "(in Docker, raise --shm-size)"
            )
    elif (needed := queued * batch * sample_bytes) > machine.free_memory():
        return f"its queue needs {show_bytes(needed)} of memory, and {show_bytes(machine.free_memory())} is free"
    return None
