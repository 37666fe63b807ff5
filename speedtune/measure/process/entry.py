"""The functions that run in host processes. The job is installed once, in the first, and reaches the rest by fork."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image, ImageFile

from speedtune.cache.convert import Copy
from speedtune.cache.materialize import materialize
from speedtune.config import Config
from speedtune.engines import registry as engines
from speedtune.libraries.job import Job
from speedtune.libraries.protocol import Folder, Task
from speedtune.libraries.registry import engine_of, get_library, load_library
from speedtune.libraries.shared.batches import per_sample
from speedtune.loading.build import build_loader
from speedtune.loading.device import map_tensors
from speedtune.loading.loader import LONGEST_TRIAL_EPOCH
from speedtune.loading.sampler import can_seek, take_rank
from speedtune.measure import filling
from speedtune.measure.breakdown import breakdown
from speedtune.measure.ceiling import Replay
from speedtune.measure.equivalence import pixel_difference, swap_difference
from speedtune.measure.meter import Bound, Meter, Reading
from speedtune.measure.process.host import Beat
from speedtune.measure.process.setup import Place, unpack
from speedtune.measure.ranks import RankGroup, wait_for_device
from speedtune.measure.splitting import Pass, probe
from speedtune.measure.training import Step, Training
from speedtune.reuse.findings import REUSE, TrialTable
from speedtune.system.launch import in_a_group
from speedtune.system.page_cache import Cold, evict
from speedtune.system.progress import Advance

Part = Literal["both", "loader", "step"]
"""What a trial times: the loader feeding the step, or either alone."""


@dataclass(frozen=True)
class Setup:
    job: Job
    training: Training
    # As in the user's process, where the loader will run:
    torch_threads: int = field(default_factory=torch.get_num_threads)
    in_a_group: bool = field(default_factory=in_a_group)
    default_dtype: torch.dtype = field(default_factory=torch.get_default_dtype)
    load_truncated: bool = field(default_factory=lambda: ImageFile.LOAD_TRUNCATED_IMAGES)
    most_pixels: int | None = field(default_factory=lambda: Image.MAX_IMAGE_PIXELS)


_setup: Setup
_kept: list[Meter] = []
"""A trial's loader stays open, to be weighed with its workers and then killed, which is quicker than closing it."""


def ready(beat: Beat) -> None:
    """Importing this module was the work. One thread, because a child that uses a forked OpenMP pool hangs."""
    torch.set_num_threads(1)
    gc.freeze()
    gc.enable()


def install(beat: Beat, pickled: bytes, buffers: Path | None, places: list[Place]) -> None:
    global _setup
    _setup = unpack(pickled, buffers, places)
    torch.set_default_dtype(_setup.default_dtype)
    ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS = _setup.load_truncated, _setup.most_pixels
    gc.freeze()  # else each trial's first full collection copies every page that holds an object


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


def warm(beat: Beat, library: str, layout: str, copy: Folder | None) -> None:
    get_library(library).warm(_setup.job.at(layout), layout, copy)
    gc.freeze()


def check(beat: Beat, config: Config, copy: Folder | None, tolerance: float) -> float:
    if REUSE in config.options:
        return swap_difference(_setup.job, config, tolerance)
    return pixel_difference(get_library(config.library), _setup.job.at(config.layout), config, copy, tolerance)


def fill(beat: Beat, config: Config, empty: TrialTable, budget: int, seconds: float) -> filling.Filled:
    return filling.fill(_setup.job.updated(engine_name=engine_of(config)), config, empty, budget, seconds, beat)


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
    job = _setup.job.updated(trial_table=table)

    def build(rank: int) -> tuple[Any, Step | None]:
        torch.set_num_threads(_setup.torch_threads)
        own = job.updated(device=f"cuda:{rank}") if in_ranks and job.on_cuda else job
        if in_ranks:
            take_rank(job.loader_options.order, rank)
        training = Training() if part == "loader" else _setup.training
        step = training.build(own.source, own.device, beat if rank == 0 else lambda: None)
        loader = build_loader(own, config, seed=seed, prepare=False, for_timing=True)
        return Replay(loader) if part == "step" else loader, step

    in_ranks = ranks > 1 or _setup.in_a_group
    group = RankGroup(ranks, job.device, build) if in_ranks else None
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


def break_down(beat: Beat, plain: Config, seconds: float) -> dict[str, float]:
    return breakdown(_setup.job, plain, seconds, beat)


def read_stream(beat: Beat, workers: int, seed: int, known: int | None) -> Pass:
    return probe(_setup.job.source, workers, seed, known, beat)


def weigh(beat: Beat) -> int:
    """The bytes in one sample, for jobs where it takes the user's code to tell."""
    sizes: list[int] = []
    batch = per_sample(_setup.job)(Task(np.zeros(1, np.int64), 0))
    map_tensors(batch, lambda tensor: sizes.append(tensor.nbytes))
    return sum(sizes)
