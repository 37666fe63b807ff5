"""Where a sample's time goes on one core: in the user's own pipeline, or in a setting's."""

import io
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, count, islice
from typing import Any

import numpy as np
from torch.utils.data._utils import worker as torch_worker

from speedtune.errors import InputError
from speedtune.libraries.job import Job
from speedtune.libraries.shared.batches import collated, transformed
from speedtune.loading.device import map_tensors
from speedtune.loading.loader import Loader
from speedtune.loading.probing import first_tasks
from speedtune.loading.sampler import as_indices
from speedtune.measure.drift import Round, timed_round
from speedtune.measure.profiler import DrawTracer, Profiler
from speedtune.measure.ranks import wait_for_device
from speedtune.measure.stage_time import StageTime
from speedtune.measure.stages import COLLATE, DATASET, DECODE, HOOKS, READ, TRANSFER, TRANSFORM, Label, in_stage
from speedtune.reuse.inputs import user_namespaces
from speedtune.sources.decode import open_rgb
from speedtune.system.patches import Patches
from speedtune.system.seeding import seeded

_MOST_AT_ONCE = 32
_BATCH_SECONDS = 0.25
_ROUNDS = 12
_TRACED = 4
_LEAST_SHARE = 0.01


@dataclass(frozen=True)
class Breakdown:
    stages: list[StageTime]
    """The slowest first."""
    rounds: list[Round]
    shape: tuple[int, int]
    """The samples in a batch, and the batches in a round. With the same shape, each round has the same samples."""


def breakdown(
    job: Job, size: int, seconds: float, beat: Callable[[], object], shape: tuple[int, int] | None = None
) -> Breakdown:
    """Of the user's pipeline, a sample at a time, as a worker of their `DataLoader` runs it."""
    pipeline, profiler, rounds, made = _Pipeline(job), Profiler(), list[Round](), 0
    with Patches([HOOKS], user_namespaces([])).applied():
        pipeline.batch(1)  # which pays for imports and first allocations
        if shape is None:
            began, tried = time.perf_counter(), 0
            while time.perf_counter() - began < seconds / _ROUNDS:
                tried += pipeline.batch(1)
            each = (time.perf_counter() - began) / tried
            size = int(np.clip(_BATCH_SECONDS / each, 1, min(size, _MOST_AT_ONCE) if job.loader_options.batched else 1))
            shape = size, max(1, round(seconds / _ROUNDS / each / size))
        pipeline, until = _Pipeline(job), time.monotonic() + seconds

        def one_round() -> tuple[int, float]:
            before = profiler.overhead
            with seeded(len(rounds)), profiler.running():
                return sum(pipeline.batch(shape[0]) for _ in range(shape[1])), profiler.overhead - before

        while not rounds or time.monotonic() < until:
            rounds.append(timed_round(one_round))
            made += rounds[-1].samples
            beat()
        tracer, until = DrawTracer(), time.monotonic() + max(1.0, seconds / 2)
        for _ in range(_TRACED):
            if (left := until - time.monotonic()) > 0:
                tracer.trace(lambda: pipeline.samples(1), left)
    spent = {label: profiler.seconds[label] for label in (*pipeline.labels, *profiler.seconds)}
    return Breakdown(_stage_times(spent, made, tracer.is_fixed), rounds, shape)


def loader_breakdown(loader: Loader, seconds: float, beat: Callable[[], object]) -> list[StageTime]:
    """What a library does in threads or processes of its own is one stage."""
    batches, profiler = chain.from_iterable(loader for _ in count()), Profiler()
    rest = Label("loader", f"the rest of the loader ({loader.config.library})")
    next(batches)
    before, until = loader.stats().samples, time.monotonic() + seconds
    with profiler.running():
        while loader.stats().samples == before or time.monotonic() < until:
            in_stage(rest, next, batches)
            beat()
    return _stage_times(profiler.seconds, loader.stats().samples - before, lambda label: label.kind == "decode")


def decoding_seconds(job: Job) -> float:
    """For one image, with the decoder that the libraries use."""
    indices = job.files.some(min(len(job.source), _MOST_AT_ONCE))
    files, times = job.files.read(indices), []
    for _ in range(2):
        began = time.perf_counter()
        job.files.decode(indices, files)
        times.append(time.perf_counter() - began)
    return min(times) / len(indices)


def _stage_times(spent: dict[Label, float], samples: int, is_fixed: Callable[[Label], bool]) -> list[StageTime]:
    """The user's quickest lines count as one."""
    stages, least = dict[str, StageTime](), _LEAST_SHARE * sum(spent.values())
    for label, seconds in spent.items():
        is_minor = label in (DATASET, TRANSFORM) or (label.kind == "dataset" and seconds < least)
        name, fixed = "other lines" if is_minor else label.name, is_fixed(label)
        if seconds or not is_minor:
            stage = stages.setdefault(name, StageTime(name=name, kind=label.kind, seconds=0.0, fixed=fixed))
            stage["seconds"] += seconds / samples
            stage["fixed"] &= fixed
    return sorted(stages.values(), key=lambda stage: -stage["seconds"])


def by_kind(job: Job, stages: list[StageTime]) -> dict[str, float]:
    """Seconds a sample. All of an opaque dataset's own work is the part 'dataset'."""
    parts = ["read", *["decode"] * bool(job.source.files), "transform"] if job.source.images else ["dataset"]
    seconds = dict.fromkeys([*parts, "collate", "transfer"], 0.0)
    for stage in stages:
        seconds[stage["kind"] if stage["kind"] in seconds else parts[-1]] += stage["seconds"]
    return seconds


class _Pipeline:
    def __init__(self, job: Job) -> None:
        self._job, source = job, job.source
        self.labels = [*[READ] * bool(source.images), *[DECODE] * bool(source.files), COLLATE, TRANSFER]
        self._items: Iterator[Any] = self._streamed() if source.is_stream else self._indices()

    def _streamed(self) -> Iterator[Any]:
        while True:
            stream = iter(self._job.source.own_dataset)
            if not (first := list(islice(stream, 1))):
                raise InputError("The dataset gives no samples, or can be read only once.")
            yield from chain(first, stream)

    def _indices(self) -> Iterator[Any]:
        with seeded(0):
            tasks = first_tasks(self._job, _MOST_AT_ONCE)
        if not tasks:
            raise InputError("The sampler gives no indices.")
        while True:
            yield from (index for task in tasks for index in task.indices.tolist())

    def batch(self, size: int) -> int:
        job, samples = self._job, self.samples(size)
        worker, torch_worker._worker_info = torch_worker._worker_info, None  # or collation includes the hand-over
        batch = in_stage(COLLATE, collated, job, samples)
        torch_worker._worker_info = worker
        in_stage(TRANSFER, self._hand_over, batch)
        return size

    def _hand_over(self, batch: Any) -> None:
        job = self._job
        has_workers = job.loader_options.num_workers != 0
        map_tensors(batch, lambda tensor: (tensor.share_memory_() if has_workers else tensor).to(job.device))
        wait_for_device(job.device)

    def samples(self, size: int) -> Any:
        job, source = self._job, self._job.source
        if source.is_stream:
            samples = in_stage(DATASET, list, islice(self._items, size))
        elif source.images:
            samples = self._images(np.array(list(islice(self._items, size))))
        else:
            samples = in_stage(DATASET, source.samples, as_indices(list(islice(self._items, size))))
        return in_stage(TRANSFORM, transformed, job, samples)

    def _images(self, indices: np.ndarray) -> list[Any]:
        source, images = self._job.images, []
        for index in indices.tolist():
            if files := source.files:
                (file,) = in_stage(READ, files.read, np.array([index]))
                images.append(in_stage(DECODE, open_rgb, io.BytesIO(file), files.scale_16_bit))
            else:
                images.append(in_stage(READ, source.load, index))
        return in_stage(READ, list, source.join(images, source.labels[indices]))
