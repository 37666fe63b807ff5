"""Estimate whether a setting's prefetch queue fits in memory, before the setting is started."""

import sys

from speedtune.batches.plan import Route
from speedtune.config import Config
from speedtune.planning.job import Job
from speedtune.planning.plans import build_plan
from speedtune.system import machine
from speedtune.system.units import show_bytes


def known_sample_bytes(job: Job) -> int:
    """Return the bytes of one delivered sample, or 0 if only running the user's code could tell."""
    if job.has_unknown_steps or (contents := job.contents("source")) is None:
        return 0
    return int(contents.output_sizes.prod(axis=1).max()) * contents.channels * (4 if job.pipeline.first.to_float else 1)


def why_too_big(job: Job, config: Config, sample_bytes: int, budget: int | None = None, ranks: int = 1) -> str | None:
    plan, count = build_plan(job, config), job.full_count or len(job.source) or sys.maxsize
    batch = min(config.batch_size, count)
    queued = min(ranks * (config.num_workers * config.prefetch + 1), -(-count // batch))
    if plan.in_workers and (shared := machine.shared_memory()):
        as_uint8 = plan.route is Route.KERNELS and plan.stage.to_float and not job.options.collate
        needed = queued * batch * sample_bytes // (4 if as_uint8 else 1)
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
