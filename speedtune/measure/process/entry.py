"""The functions that run in host processes. The job is installed in the first host, and the others fork from that."""

import gc
import pickle
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from speedtune.batches.batchers import batcher_for
from speedtune.batches.plan import Plan, Route, Task
from speedtune.config import Config
from speedtune.copies.checked import CheckedCopy
from speedtune.copies.materialize import materialize
from speedtune.libraries.protocol import Folder
from speedtune.libraries.registry import get_library, load_library
from speedtune.loading.build import build_loader, load_kernels
from speedtune.loading.device import map_tensors
from speedtune.loading.loader import LONGEST_TRIAL_EPOCH
from speedtune.loading.sampler import can_seek, take_rank
from speedtune.loading.warm_cache import WarmCache
from speedtune.measure import filling
from speedtune.measure.breakdown import breakdown, decoding_seconds, loader_breakdown
from speedtune.measure.ceiling import Replay
from speedtune.measure.equivalence import pixel_difference
from speedtune.measure.heartbeat import beat_while_compiling
from speedtune.measure.meter import Bound, Meter, Reading
from speedtune.measure.process.host import Beat
from speedtune.measure.process.inherited import ProcessSettings
from speedtune.measure.process.setup import Place, mapped_buffers, place_tensors
from speedtune.measure.ranks import RankGroup, rank_gpus, wait_for_device
from speedtune.measure.splitting import Pass, probe
from speedtune.measure.stage_time import StageTime
from speedtune.measure.training import Step, Training
from speedtune.planning.job import Job
from speedtune.planning.plans import build_plan, plain_loader
from speedtune.planning.preparing import copy_for
from speedtune.system.launch import in_a_group
from speedtune.system.page_cache import Cold, evict

Part = Literal["both", "loader", "step"]
"""A trial times the loader feeding the step, or either one alone."""


@dataclass(frozen=True)
class Setup:
    """The facts that a trial needs before it unpickles the job, which may import the user's modules."""

    device: str
    has_step: bool
    has_own_step: bool
    cpus: list[list[int]]  # These are each rank's CPUs, if the launcher binds ranks to CPUs.
    settings: ProcessSettings = field(default_factory=ProcessSettings.here)
    in_a_group: bool = field(default_factory=in_a_group)


_setup: Setup
_unpickled: Any  # It unpickles the job and its training, and caches the result.
_has_gpu_tensors = False
_kept: list[Meter] = []
"""A trial's loader stays open so that its workers' memory can be measured. Killing it is then quicker than closing."""


def ready(beat: Beat) -> None:
    """Finish starting a host after its imports. Use one thread, since a child that uses a forked OpenMP pool hangs."""
    torch.set_num_threads(1)
    gc.freeze()
    gc.enable()


def install(beat: Beat, setup: Setup, pickled: bytes, path: Path | None, places: list[Place], on_gpu: bool) -> None:
    global _setup, _unpickled, _has_gpu_tensors
    _setup, _has_gpu_tensors = setup, on_gpu
    _unpickled = cache(partial(pickle.loads, pickled, buffers=mapped_buffers(path, places)))
    setup.settings.apply_in_a_host()


def unpickle(beat: Beat) -> bool:
    """Unpickle the job for all trials, and return whether they can still fork. An import may have started CUDA."""
    _unpickled()
    _setup.settings.apply_in_a_host()
    gc.freeze()  # Otherwise each trial's first full collection copies every page that holds an object.
    return not torch.cuda.is_initialized()


def _in_a_trial(gpu: int | None = None) -> tuple[Job, Training]:
    """Return the job and its training, with their tensors on the user's devices, or on this rank's GPU."""
    current = _setup.settings.gpu
    _setup.settings.apply_in_a_trial(current if gpu is None else gpu)
    place_tensors(lambda was: was if gpu in (None, current) or was.type != "cuda" else torch.device("cuda", gpu))
    return _unpickled.__wrapped__() if _has_gpu_tensors else _unpickled()


def _plain_plan() -> Plan:
    job = _in_a_trial()[0]
    return build_plan(job, plain_loader(job, 1, 0))


def load(beat: Beat, library: str) -> None:
    load_library(library)


def load_engine(beat: Beat) -> None:
    load_kernels()
    gc.freeze()


def convert(beat: Beat, config: Config) -> None:
    if copy := copy_for(_unpickled()[0], config):
        materialize(copy, lambda title, total: nullcontext(beat)).release()


def warm(beat: Beat, config: Config, folder: Folder | None) -> None:
    if _unpickled.cache_info().currsize:
        plan = build_plan(job := _unpickled()[0], config)
        copy = copy_for(job, config)
        get_library(config.library).warm(replace(plan, stored=copy.contents) if copy else plan, folder)
        gc.freeze()


def check(beat: Beat, config: Config, tolerance: float) -> float:
    copy = copy_for(job := _in_a_trial()[0], config)
    checked = CheckedCopy(copy, may_write=False, may_bypass=False) if copy else None
    return pixel_difference(build_plan(job, config), checked, tolerance)


def fill(beat: Beat, config: Config, empty: WarmCache, seconds: float) -> filling.Filled:
    return filling.fill(_in_a_trial()[0], config, empty, seconds, beat)


def measure(
    beat: Beat,
    config: Config,
    bound: Bound,
    floor: float,
    seed: int,
    ranks: int,
    cold: Cold | None,
    part: Part,
    warm: WarmCache | None,
) -> Reading:
    with suppress(OSError):  # If memory runs out, the OOM killer must pick the trial and not the user's job.
        Path("/proc/self/oom_score_adj").write_text("1000")
    settings, device, has_step = _setup.settings, _setup.device, part != "loader" and _setup.has_step
    in_ranks, on_cuda = ranks > 1 or _setup.in_a_group, device.startswith("cuda")
    uses_gpus = on_cuda or (has_step and _setup.has_own_step and settings.gpus > 0)
    first_gpu = torch.device(device).index if on_cuda else None
    gpus = rank_gpus(ranks, settings.gpus * uses_gpus, settings.gpu if first_gpu is None else first_gpu)
    trains_alone, plans = uses_gpus and None in gpus, list[tuple[Job, Plan]]()

    def build(rank: int) -> tuple[Any, Step | None]:
        torch.set_num_threads(settings.threads)
        if trains_alone and rank:
            return loader_for(_unpickled()[0].updated(device="cpu"), rank), (lambda batch: None) if has_step else None
        job, training = _in_a_trial(gpus[rank] if in_ranks else None)
        job = job.updated(device=f"cuda:{gpus[rank]}") if in_ranks and on_cuda else job
        own_beat = beat if rank == 0 else lambda: None
        step = training.build(job.source, job.device, own_beat, with_the_others=not trains_alone) if has_step else None
        return loader_for(job, rank), step

    def loader_for(job: Job, rank: int) -> Any:
        if in_ranks:
            take_rank(job.options.order, rank)
        loader = build_loader(job, config, seed=seed, prepare=False, for_timing=True, warm=warm)
        plans.append((job.at(config.layout), loader.readers.plan))
        return Replay(loader) if part == "step" else loader

    group = RankGroup(gpus, _setup.cpus, device, build) if in_ranks else None
    loader, step = (group.loader, group.step) if group else build(0)
    beat()
    if step:
        beat_while_compiling(beat)

    def chill() -> None:
        if cold:
            (group or loader.readers).forget()
            evict(cold.paths)

    (job, plan), workers = plans[0], 0 if part == "step" else config.num_workers
    ahead = get_library(config.library).read_ahead(plan) if part != "step" else 0
    is_a_long_sample = job.scale > 1 and job.options.order is None
    meter = Meter(
        group or loader,
        delivered=group.delivered if group else lambda: loader.stats().samples,
        seekable=part != "step" and plan.route is not Route.STREAM and can_seek(job.options, config.batch_size),
        workers=workers,
        queue=workers * config.prefetch + (on_cuda or workers > 0),
        bound=bound,
        step=step,
        reserve=-(-ahead // config.batch_size),
        floor=floor,
        scale=max(1.0, (job.full_count or 0) / LONGEST_TRIAL_EPOCH) if is_a_long_sample else 1.0,
        most_batches=max(1, len(job.source) // (ranks * config.batch_size)) if cold and job.scale > 1 else None,
        between_epochs=chill,
        synchronize=group.synchronize if group else partial(wait_for_device, device),
        beat=beat,
    )
    _kept.append(meter)
    with group.explained() if group else nullcontext():
        return meter.read()


def break_down(beat: Beat, plain: Config, seconds: float) -> list[StageTime]:
    return breakdown(_plain_plan(), plain.batch_size, seconds, beat).stages


def break_down_a_setting(beat: Beat, config: Config, seconds: float, warm: WarmCache | None) -> list[StageTime]:
    job, alone = _in_a_trial()[0], replace(config, num_workers=0)
    return loader_breakdown(build_loader(job, alone, seed=0, prepare=False, for_timing=True, warm=warm), seconds, beat)


def time_decoding(beat: Beat) -> float:
    return decoding_seconds(_unpickled()[0].source)


def read_stream(beat: Beat, workers: int, seed: int, known: int | None) -> Pass:
    return probe(_in_a_trial()[0].source, workers, seed, known, beat)


def weigh(beat: Beat) -> int:
    """Return the bytes of one sample, by running the user's code on it. Return 0 for a stream."""
    sizes, plan = list[int](), _plain_plan()
    if plan.route is not Route.STREAM:
        batch = batcher_for(plan).from_source(Task(np.zeros(1, np.int64), 0)).batch
        map_tensors(batch, lambda tensor: sizes.append(tensor.nbytes))
    return sum(sizes)
