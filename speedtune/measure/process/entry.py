"""The functions that run in host processes. The job is installed once, in the first, and reaches the rest by fork."""

import gc
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from speedtune.cache.convert import Copy
from speedtune.cache.materialize import materialize
from speedtune.config import REUSE, Config
from speedtune.engines import registry as engines
from speedtune.libraries.job import Job
from speedtune.libraries.protocol import Folder, Task
from speedtune.libraries.registry import engine_of, get_library, load_library
from speedtune.libraries.shared.batches import per_sample
from speedtune.loading.build import build_loader
from speedtune.loading.copies import CheckedCopy
from speedtune.loading.device import map_tensors
from speedtune.loading.loader import LONGEST_TRIAL_EPOCH
from speedtune.loading.sampler import can_seek, take_rank
from speedtune.measure import filling
from speedtune.measure.breakdown import breakdown, decoding_seconds, loader_breakdown
from speedtune.measure.ceiling import Replay
from speedtune.measure.equivalence import (
    OfTheSteps,
    checked_difference,
    pixel_difference,
    steps_difference,
    swap_difference,
)
from speedtune.measure.meter import Bound, Meter, Reading
from speedtune.measure.process.host import Beat
from speedtune.measure.process.settings import ProcessSettings
from speedtune.measure.process.setup import Place, mapped_buffers, place_tensors
from speedtune.measure.ranks import RankGroup, rank_gpus, wait_for_device
from speedtune.measure.splitting import Pass, probe
from speedtune.measure.stage_time import StageTime
from speedtune.measure.training import Step, Training
from speedtune.reuse.findings import TrialTable
from speedtune.system.launch import in_a_group
from speedtune.system.page_cache import Cold, evict
from speedtune.system.progress import Advance

Part = Literal["both", "loader", "step"]
"""What a trial times: the loader feeding the step, or either alone."""


@dataclass(frozen=True)
class Setup:
    job: Job
    training: Training
    settings: ProcessSettings = field(default_factory=ProcessSettings.here)
    in_a_group: bool = field(default_factory=in_a_group)
    cpus: list[list[int]] = field(default_factory=list)
    """Each rank's own, where the launcher binds them."""


_setup: Setup
_unpickle_again: Callable[[], Setup] | None = None
"""Where the job holds tensors on a GPU, which `_setup` has on the CPU."""
_kept: list[Meter] = []
"""A trial's loader stays open, to be weighed with its workers and then killed, which is quicker than closing it."""


def ready(beat: Beat) -> None:
    """Importing this module was the work. One thread, because a child that uses a forked OpenMP pool hangs."""
    torch.set_num_threads(1)
    gc.freeze()
    gc.enable()


def install(beat: Beat, pickled: bytes, path: Path | None, places: list[Place], has_gpu_tensors: bool) -> None:
    global _setup, _unpickle_again
    unpickle = partial(pickle.loads, pickled, buffers=mapped_buffers(path, places))
    _setup, _unpickle_again = unpickle(), unpickle if has_gpu_tensors else None
    _setup.settings.apply_in_a_host()
    gc.freeze()  # else each trial's first full collection copies every page that holds an object


def _in_a_trial(gpu: int | None = None) -> Setup:
    """The job with its tensors where the user has them, or on this rank's GPU."""
    current = _setup.settings.gpu
    _setup.settings.apply_in_a_trial(current if gpu is None else gpu)
    place_tensors(lambda was: was if gpu in (None, current) or was.type != "cuda" else torch.device("cuda", gpu))
    return _unpickle_again() if _unpickle_again else _setup


def load(beat: Beat, library: str) -> None:
    load_library(library)


def load_engine(beat: Beat, name: str) -> None:
    engines.load_engine(name)
    gc.freeze()


def convert(beat: Beat, config: Config) -> None:
    @contextmanager
    def watch(title: str, total: int) -> Iterator[Advance]:
        yield beat

    materialize(Copy.of(_setup.job, config), watch).release()


def warm(beat: Beat, config: Config, copy: Folder | None) -> None:
    job = _setup.job if copy is None else Copy.of(_setup.job, config).job
    get_library(config.library).warm(job, str(config.layout), copy)
    gc.freeze()


def check(beat: Beat, config: Config, tolerance: float, steps: OfTheSteps | None) -> tuple[float, OfTheSteps | None]:
    """`steps` is what an earlier check with the same engine gave."""
    job, library = _in_a_trial().job, get_library(config.library)
    if REUSE in config.options:
        return swap_difference(job, config, tolerance), steps
    steps = steps or steps_difference(job.at(config.layout), config, tolerance)
    if config.layout == "source":
        return pixel_difference(library, job, config, None, tolerance, steps), steps
    copy = CheckedCopy(Copy.of(job, config), may_write=False, may_bypass=False)
    return checked_difference(library, copy, config, tolerance, steps), steps


def fill(beat: Beat, config: Config, empty: TrialTable, budget: int, seconds: float) -> filling.Filled:
    return filling.fill(_in_a_trial().job.updated(engine_name=engine_of(config)), config, empty, budget, seconds, beat)


def measure(
    beat: Beat,
    config: Config,
    bound: Bound,
    floor: float,
    seed: int,
    ranks: int,
    cold: Cold | None,
    part: Part,
    table: TrialTable | None,
) -> Reading:
    with suppress(OSError):  # if memory runs out, the kernel is to end the trial and not the user's job
        Path("/proc/self/oom_score_adj").write_text("1000")
    job, settings = _setup.job, _setup.settings
    training = Training() if part == "loader" else _setup.training
    in_ranks = ranks > 1 or _setup.in_a_group
    uses_gpus = job.on_cuda or (training.step is not None and settings.gpus > 0)
    first_gpu = torch.device(job.device).index if job.on_cuda else None
    gpus = rank_gpus(ranks, settings.gpus * uses_gpus, settings.gpu if first_gpu is None else first_gpu)
    trains_alone = uses_gpus and None in gpus

    def build(rank: int) -> tuple[Any, Step | None]:
        torch.set_num_threads(settings.threads)
        if trains_alone and rank:
            return loader_for(job.updated(device="cpu"), rank), training.placeholder()
        setup = _in_a_trial(gpus[rank] if in_ranks else None)
        own = setup.job.updated(device=f"cuda:{gpus[rank]}") if in_ranks and job.on_cuda else setup.job
        step = (training if part == "loader" else setup.training).build(
            own.source, own.device, beat if rank == 0 else lambda: None, with_the_others=not trains_alone
        )
        return loader_for(own, rank), step

    def loader_for(own: Job, rank: int) -> Any:
        if in_ranks:
            take_rank(own.loader_options.order, rank)
        loader = build_loader(own.updated(trial_table=table), config, seed=seed, prepare=False, for_timing=True)
        return Replay(loader) if part == "step" else loader

    group = RankGroup(gpus, _setup.cpus, job.device, build) if in_ranks else None
    loader, step = (group.loader, group.step) if group else build(0)
    beat()

    def chill() -> None:
        if cold:
            (group or loader.readers).forget()
            evict(cold.paths)

    served, workers = job.at(config.layout), 0 if part == "step" else config.num_workers
    ahead = get_library(config.library).read_ahead(served, config) if part != "step" else 0
    meter = Meter(
        group or loader,
        delivered=group.delivered if group else lambda: loader.stats().samples,
        seekable=part != "step" and not job.source.is_stream and can_seek(job.loader_options, config.batch_size),
        workers=workers,
        queue=workers * config.prefetch + (job.on_cuda or workers > 0),
        bound=bound,
        step=step,
        reserve=-(-ahead // config.batch_size),
        floor=floor,
        scale=max(1.0, (served.full_count or 0) / LONGEST_TRIAL_EPOCH)
        if served.scale > 1 and job.loader_options.order is None
        else 1.0,
        most_batches=max(1, len(served.source) // (ranks * config.batch_size)) if cold and served.scale > 1 else None,
        between_epochs=chill,
        synchronize=group.synchronize if group else partial(wait_for_device, job.device),
        beat=beat,
    )
    _kept.append(meter)
    with group.explained() if group else nullcontext():
        return meter.read()


def break_down(beat: Beat, plain: Config, seconds: float) -> list[StageTime]:
    return breakdown(_in_a_trial().job, plain.batch_size, seconds, beat).stages


def break_down_a_setting(beat: Beat, config: Config, seconds: float, table: TrialTable | None) -> list[StageTime]:
    job, alone = _in_a_trial().job.updated(trial_table=table), replace(config, num_workers=0)
    return loader_breakdown(build_loader(job, alone, seed=0, prepare=False, for_timing=True), seconds, beat)


def time_decoding(beat: Beat) -> float:
    return decoding_seconds(_setup.job.at("encoded"))


def read_stream(beat: Beat, workers: int, seed: int, known: int | None) -> Pass:
    return probe(_in_a_trial().job.source, workers, seed, known, beat)


def weigh(beat: Beat) -> int:
    """The bytes in one sample, for jobs where it takes the user's code to tell."""
    sizes: list[int] = []
    batch = per_sample(_in_a_trial().job)(Task(np.zeros(1, np.int64), 0))
    map_tensors(batch, lambda tensor: sizes.append(tensor.nbytes))
    return sum(sizes)
