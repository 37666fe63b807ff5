"""The last stretch of a batch's way: to the device, and there to float."""

from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain
from typing import Any

import torch
from torch.utils.data import default_collate

from speedtune.engines.boxes import moved_target
from speedtune.engines.floats import convert
from speedtune.errors import InputError
from speedtune.libraries.job import Job
from speedtune.libraries.protocol import Task
from speedtune.libraries.shared.batches import Images
from speedtune.pipeline.stages import ToFloat
from speedtune.samples.tree import map_leaves
from speedtune.sources.coco import CocoSource
from speedtune.system.seeding import seeded

PendingBatch = tuple[Any, ToFloat | None]
"""A batch, and the conversion that its first tensor still needs."""

_WORTH_A_THREAD = 1 << 20
"""Bytes of uint8 in a batch, which take about a millisecond to convert."""


def device_name(device: object, ranks: int = 1) -> str:
    try:
        parsed = torch.device(device)  # type: ignore[call-overload]
    except (RuntimeError, TypeError):
        raise InputError(f"device must be 'cpu' or a CUDA device such as 'cuda:0', not {device!r}.") from None
    if parsed.type not in ("cpu", "cuda"):
        raise InputError(f"device must be 'cpu' or a CUDA device, not {device!r}.")
    if parsed.type == "cuda" and (parsed.index or 0) >= torch.cuda.device_count():
        raise InputError(f"device is {device!r}, but torch finds {torch.cuda.device_count()} CUDA devices here.")
    if parsed.type == "cuda" and ranks > torch.cuda.device_count():
        raise InputError(f"{ranks} ranks need a GPU each, and torch finds {torch.cuda.device_count()} here.")
    return "cpu" if parsed.type == "cpu" else str(parsed)


def pending_batch(batch: Any, task: Task, job: Job) -> PendingBatch:
    if not isinstance(batch, Images):
        return batch, None
    if isinstance(job.source, CocoSource):
        sizes = job.survey.sizes[task.indices]
        program = job.pipeline.first.program(sizes, task.seed)
        rows = enumerate(zip(task.indices.tolist(), sizes.tolist(), strict=True))
        targets = [moved_target(*job.source.target(index), size, program, row) for row, (index, size) in rows]
        return [list(batch.images), targets], batch.to_float
    if (target_transform := job.source.target_transform) is None:
        return [batch.images, torch.from_numpy(batch.labels)], batch.to_float
    # Each epoch and not once, since it may be random.
    with seeded(task.seed ^ (1 << 62)):
        labels = default_collate([target_transform(label) for label in batch.labels.tolist()])
    return [batch.images, labels], batch.to_float


def deliver(pending: Iterable[PendingBatch], device: str, *, pin: bool = False) -> Generator[Any, None, None]:
    if pin:
        yield from (map_tensors(_finish(*each), torch.Tensor.pin_memory) for each in pending)
    elif device == "cpu":
        yield from _on_the_cpu(iter(pending))
    else:
        yield from _through_cuda(pending, torch.device(device))


def _finish(batch: Any, to_float: ToFloat | None) -> Any:
    if to_float and isinstance(batch[0], list):
        return [[convert(image[None], to_float)[0] for image in batch[0]], *batch[1:]]
    return [convert(batch[0], to_float), *batch[1:]] if to_float else batch


def _on_the_cpu(pending: Iterator[PendingBatch]) -> Iterator[Any]:
    """Large batches are converted one ahead, on a thread, while the caller waits for its accelerator."""
    for batch, to_float in pending:
        if to_float and isinstance(batch[0], torch.Tensor) and batch[0].nbytes >= _WORTH_A_THREAD:
            yield from _one_ahead(chain([(batch, to_float)], pending))
        else:
            yield _finish(batch, to_float)


def _one_ahead(pending: Iterable[PendingBatch]) -> Iterator[Any]:
    ahead: Future[Any] | None = None
    with ThreadPoolExecutor(1, "speedtune-convert") as thread:
        for each in pending:
            due, ahead = ahead, thread.submit(_finish, *each)
            if due:
                yield due.result()
    if ahead:
        yield ahead.result()


def _through_cuda(pending: Iterable[PendingBatch], device: torch.device) -> Iterator[Any]:
    """Copy and normalise one batch ahead on a side stream, while the caller's step runs on its own."""
    side = torch.cuda.Stream(device)

    def send(tensor: torch.Tensor) -> torch.Tensor:
        return (tensor.pin_memory() if tensor.is_cpu else tensor).to(device, non_blocking=True)

    def hand_over(batch: Any, ready: Any) -> Any:
        own = torch.cuda.current_stream(device)
        own.wait_event(ready)
        # Without this, the allocator may give the memory back to the side stream while the step still reads it.
        map_tensors(batch, lambda tensor: tensor.record_stream(own))
        return batch

    ahead = None
    for batch, to_float in pending:
        with torch.cuda.stream(side):
            sent = _finish(map_tensors(batch, send), to_float), side.record_event()
        if ahead:
            yield hand_over(*ahead)
        ahead = sent
    if ahead:
        yield hand_over(*ahead)


def map_tensors(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    return map_leaves(change, value, torch.Tensor)
