"""Break a sample's time on one core down by stage, for the user's own pipeline or for a setting."""

import io
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, count, islice
from typing import Any

import numpy as np

from speedtune.batches.collation import collation_of, transformed
from speedtune.batches.plan import Plan, Route
from speedtune.errors import InputError
from speedtune.loading.device import map_tensors
from speedtune.loading.loader import Loader
from speedtune.loading.sampler import as_indices, first_tasks
from speedtune.measure.drift import Round, timed_round
from speedtune.measure.profiler import Profiler
from speedtune.measure.ranks import wait_for_device
from speedtune.measure.stage_labels import COLLATE, DATASET, DECODE, READ, TRANSFER, TRANSFORM, Label, in_stage
from speedtune.measure.stage_time import StageTime
from speedtune.sources.decode import open_rgb
from speedtune.system.seeding import seeded
from speedtune.system.torch_internals import worker_info

_MOST_AT_ONCE = 32
_BATCH_SECONDS = 0.25
_ROUNDS = 12
_LEAST_SHARE = 0.01


@dataclass(frozen=True)
class Breakdown:
    stages: list[StageTime]  # The slowest stage comes first.
    rounds: list[Round]
    shape: tuple[int, int]
    """These are the samples per batch and batches per round. Runs of one shape time the same samples in each round."""


def breakdown(
    plan: Plan, size: int, seconds: float, beat: Callable[[], object], shape: tuple[int, int] | None = None
) -> Breakdown:
    """Time the user's pipeline a sample at a time, as a worker of their `DataLoader` runs it."""
    pipeline, profiler, rounds, made = _StagedLoader(plan), Profiler(), list[Round](), 0
    pipeline.batch(1)  # This pays for imports and first allocations.
    if shape is None:
        began, tried = time.perf_counter(), 0
        while time.perf_counter() - began < seconds / _ROUNDS:
            tried += pipeline.batch(1)
        each = (time.perf_counter() - began) / tried
        size = int(np.clip(_BATCH_SECONDS / each, 1, min(size, _MOST_AT_ONCE) if plan.options.batched else 1))
        shape = size, max(1, round(seconds / _ROUNDS / each / size))
    pipeline, until = _StagedLoader(plan), time.monotonic() + seconds

    def one_round() -> tuple[int, float]:
        before = profiler.overhead
        with seeded(len(rounds)), profiler.running():
            return sum(pipeline.batch(shape[0]) for _ in range(shape[1])), profiler.overhead - before

    while not rounds or time.monotonic() < until:
        rounds.append(timed_round(one_round))
        made += rounds[-1].samples
        beat()
    spent = {label: profiler.seconds[label] for label in (*pipeline.labels, *profiler.seconds)}
    return Breakdown(_stage_times(spent, made, ("read", "decode")), rounds, shape)


def loader_breakdown(loader: Loader, seconds: float, beat: Callable[[], object]) -> list[StageTime]:
    """Time a loader's stages. Work in a library's own threads or processes counts as a single stage."""
    batches, profiler = chain.from_iterable(loader for _ in count()), Profiler()
    rest = Label("loader", f"{loader.config.library}'s own reading and batching")
    next(batches)
    before, until = loader.stats().samples, time.monotonic() + seconds
    with profiler.running():
        while loader.stats().samples == before or time.monotonic() < until:
            in_stage(rest, next, batches)
            beat()
    return _stage_times(profiler.seconds, loader.stats().samples - before, ("decode",))


def decoding_seconds(source: Any) -> float:
    """Return the seconds to decode one image file with the decoder that the libraries use."""
    indices = source.some(min(len(source), _MOST_AT_ONCE))
    files, times = source.read(indices), []
    for _ in range(2):
        began = time.perf_counter()
        source.decode(indices, files)
        times.append(time.perf_counter() - began)
    return min(times) / len(indices)


def _stage_times(spent: dict[Label, float], samples: int, fixed_kinds: tuple[str, ...]) -> list[StageTime]:
    """Return each stage's seconds per sample, slowest first, with the user's cheapest lines merged into one stage."""
    stages, least = dict[str, StageTime](), _LEAST_SHARE * sum(spent.values())
    for label, seconds in spent.items():
        is_minor = label in (DATASET, TRANSFORM) or (label.kind == "dataset" and seconds < least)
        name, fixed = "other lines" if is_minor else label.name, label.kind in fixed_kinds
        if seconds or not is_minor:
            stage = stages.setdefault(name, StageTime(name=name, kind=label.kind, seconds=0.0, fixed=fixed))
            stage["seconds"] += seconds / samples
            stage["fixed"] &= fixed
    return sorted(stages.values(), key=lambda stage: -stage["seconds"])


class _StagedLoader:
    """A loader that makes batches as the user's does, and labels each stage for the profiler."""

    def __init__(self, plan: Plan) -> None:
        self._plan, has_images = plan, plan.route is Route.STEPS
        self.labels = [*[READ] * has_images, *[DECODE] * (has_images and not plan.reads_pixels), COLLATE, TRANSFER]
        self._items: Iterator[Any] = self._streamed() if plan.route is Route.STREAM else self._indices()

    def _streamed(self) -> Iterator[Any]:
        while True:
            stream = iter(self._plan.source.own_dataset)
            if not (first := list(islice(stream, 1))):
                raise InputError("The dataset gives no samples, or can be read only once.")
            yield from chain(first, stream)

    def _indices(self) -> Iterator[Any]:
        with seeded(0):
            tasks = first_tasks(self._plan.source, _MOST_AT_ONCE)
        if not tasks:
            raise InputError("The sampler gives no indices.")
        while True:
            yield from (index for task in tasks for index in task.indices.tolist())

    def batch(self, size: int) -> int:
        samples = self.samples(size)
        with worker_info(None):  # Otherwise collation would include the move to shared memory.
            batch = in_stage(COLLATE, collation_of(self._plan.source), samples)
        in_stage(TRANSFER, self._hand_over, batch)
        return size

    def _hand_over(self, batch: Any) -> None:
        plan = self._plan
        has_workers = plan.options.num_workers != 0
        map_tensors(batch, lambda tensor: (tensor.share_memory_() if has_workers else tensor).to(plan.device))
        wait_for_device(plan.device)

    def samples(self, size: int) -> Any:
        plan, source = self._plan, self._plan.source
        if plan.route is Route.STREAM:
            samples = in_stage(DATASET, list, islice(self._items, size))
        elif plan.route is Route.STEPS:
            samples = self._images(np.array(list(islice(self._items, size))))
        else:
            samples = in_stage(DATASET, source.samples, as_indices(list(islice(self._items, size))))
        return in_stage(TRANSFORM, transformed, source.image_schema, plan.transform, samples)

    def _images(self, indices: np.ndarray) -> list[Any]:
        source, images = self._plan.source, []
        for index in indices.tolist():
            if not self._plan.reads_pixels:
                (file,) = in_stage(READ, source.read, np.array([index]))
                images.append(in_stage(DECODE, open_rgb, io.BytesIO(file), source.scale_16_bit))
            else:
                images.append(in_stage(READ, source.load, index))
        return in_stage(READ, list, source.join(images, source.labels[indices]))
