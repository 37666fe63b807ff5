"""The last stretch of a batch's way: to the device, and there to float."""

from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain
from typing import Any

import torch

from speedtune.engines.floats import convert_on_device
from speedtune.engines.protocol import Engine
from speedtune.errors import InputError
from speedtune.libraries.job import Job
from speedtune.libraries.protocol import Task
from speedtune.libraries.shared.batches import Images, PendingBatch, with_targets
from speedtune.pipeline.stages import ToFloat
from speedtune.samples.tree import map_leaves, part_at, with_part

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
    """A library's images, joined by the samples' other fields."""
    if not isinstance(batch, Images):
        return batch if isinstance(batch, PendingBatch) else PendingBatch(batch)
    whole, path = with_targets(job, task, batch.images, batch.labels), job.images.schema.image.path
    return PendingBatch(whole, ((path, batch.to_float),) if batch.to_float else ())


def deliver(
    pending: Iterable[PendingBatch], device: str, engine: Engine, *, pin: bool = False
) -> Generator[Any, None, None]:
    if pin:
        yield from (map_tensors(finished(each, engine.to_float), torch.Tensor.pin_memory) for each in pending)
    elif device == "cpu":
        yield from _on_the_cpu(iter(pending), engine)
    else:
        yield from _through_cuda(pending, torch.device(device))


def finished(pending: PendingBatch, convert: Callable[[torch.Tensor, ToFloat], torch.Tensor]) -> Any:
    batch = pending.batch
    for path, to_float in pending.conversions:
        if isinstance(images := part_at(batch, path), list):
            batch = with_part(batch, path, [convert(image[None], to_float)[0] for image in images])
        else:
            batch = with_part(batch, path, convert(images, to_float))
    return batch


def _on_the_cpu(pending: Iterator[PendingBatch], engine: Engine) -> Iterator[Any]:
    """Large batches are converted one ahead, on a thread, while the caller waits for its accelerator."""
    for each in pending:
        if sum(getattr(part_at(each.batch, path), "nbytes", 0) for path, _ in each.conversions) >= _WORTH_A_THREAD:
            yield from _one_ahead(chain([each], pending), engine)
        else:
            yield finished(each, engine.to_float)


def _one_ahead(pending: Iterable[PendingBatch], engine: Engine) -> Iterator[Any]:
    ahead: Future[Any] | None = None
    with ThreadPoolExecutor(1, "speedtune-convert") as thread:
        for each in pending:
            due, ahead = ahead, thread.submit(finished, each, engine.to_float)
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
    for each in pending:
        with torch.cuda.stream(side):
            sent = finished(each._replace(batch=map_tensors(each.batch, send)), convert_on_device), side.record_event()
        if ahead:
            yield hand_over(*ahead)
        ahead = sent
    if ahead:
        yield hand_over(*ahead)


def map_tensors(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    return map_leaves(change, value, torch.Tensor)
