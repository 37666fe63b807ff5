"""Where a sample's time goes in the user's own pipeline, run a sample at a time on one core."""

import io
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np

from speedtune.config import Config
from speedtune.libraries.job import Job
from speedtune.libraries.shared.batches import collated, transformed
from speedtune.loading.device import map_tensors
from speedtune.measure.ranks import wait_for_device
from speedtune.sources.decode import open_rgb

_MOST_AT_ONCE = 32


class _Stopwatch:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def __call__(self, part: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.seconds[part] += time.perf_counter() - began


def breakdown(job: Job, plain: Config, seconds: float, beat: Callable[[], object]) -> dict[str, float]:
    """Seconds a sample, by part. An opaque dataset's own work cannot be told apart, and is the part 'dataset'."""
    size = min(plain.batch_size, _MOST_AT_ONCE) if job.loader_options.batched else 1
    batches = _samples(job, size, timed := _Stopwatch())
    count, began = 0, time.perf_counter()
    for number, samples in enumerate(batches):
        with timed("collate"):
            batch = collated(job, samples)
        with timed("transfer"):
            map_tensors(batch, lambda tensor: (tensor.share_memory_() if plain.num_workers else tensor).to(job.device))
            wait_for_device(job.device)
        beat()
        if number == 0:  # which has paid for imports and first allocations
            first = {part: spent / len(samples) for part, spent in timed.seconds.items()}
            timed.seconds.clear()
            continue
        count += len(samples)
        if time.perf_counter() - began >= seconds:
            break
    return {part: spent / count for part, spent in timed.seconds.items()} if count else first


def _samples(job: Job, size: int, timed: _Stopwatch) -> Iterator[list[Any]]:
    source = job.source
    if source.is_stream:
        stream = iter(source.own_dataset)
        while True:
            with timed("dataset"):
                samples = list(islice(stream, size))
            if not samples:
                return
            yield _transformed(job, samples, timed)
    order = np.random.default_rng(0).permutation(len(source))
    for start in range(0, len(order), size):
        indices = order[start : start + size]
        if source.images is None:
            with timed("dataset"):
                samples = source.samples(indices)
            yield _transformed(job, samples, timed)
        else:
            yield _images(job, indices, timed)


def _transformed(job: Job, samples: list[Any], timed: _Stopwatch) -> list[Any]:
    if job.transform is None and not job.has_boxes:
        return samples
    with timed("transform"):
        return transformed(job, samples)


def _images(job: Job, indices: np.ndarray, timed: _Stopwatch) -> list[Any]:
    source, rows = job.images, indices.tolist()
    if source.files:
        with timed("read"):
            files = [source.files.read(np.array([index]))[0] for index in rows]
        with timed("decode"):
            images = [open_rgb(io.BytesIO(file), source.files.scale_16_bit) for file in files]
    else:
        with timed("read"):
            images = list(map(source.load, rows))
    return _transformed(job, list(source.join(images, source.labels[indices])), timed)
