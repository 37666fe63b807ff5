"""The last stretch of a batch's way: to the device, and there to float."""

from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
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
from speedtune.samples.transfer import on_device, pinned, tensors_in
from speedtune.samples.tree import map_leaves, part_at, with_part
from speedtune.system.launch import rank_and_world, ranks_on_this_node

_WORTH_A_THREAD = 1 << 20
"""Bytes of uint8 in a batch, which take about a millisecond to convert."""


def device_name(device: object, ranks: int = 1) -> str:
    try:
        parsed = torch.device(device)  # type: ignore[call-overload]
    except (RuntimeError, TypeError):
        raise InputError(f"device must be 'cpu', 'mps' or a CUDA device such as 'cuda:0', not {device!r}.") from None
    if parsed.type not in ("cpu", "cuda", "mps"):
        raise InputError(f"device must be 'cpu', 'mps' or a CUDA device, not {device!r}.")
    if parsed.type == "mps" and (ranks > 1 or not torch.backends.mps.is_available()):
        raise InputError("device is 'mps', which needs a Mac's GPU, and serves one rank.")
    if parsed.type == "cuda" and (parsed.index or 0) >= torch.cuda.device_count():
        raise InputError(f"device is {device!r}, but torch finds {torch.cuda.device_count()} CUDA devices here.")
    # A launcher may show each rank only its own.
    if parsed.type == "cuda" and ranks > torch.cuda.device_count() and ranks > ranks_on_this_node():
        raise InputError(f"{ranks} ranks need a GPU each, and torch finds {torch.cuda.device_count()} here.")
    return str(parsed) if parsed.type == "cuda" else parsed.type


def stored_device(name: Any) -> Any:
    """A GPU's number holds for a job of one process. A rank takes its current GPU, as does a machine with fewer."""
    kind, _, number = str(name).partition(":")
    is_elsewhere = number.isdecimal() and (rank_and_world()[1] > 1 or int(number) >= torch.cuda.device_count())
    return kind if is_elsewhere else name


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
        yield from _one_ahead(
            pending, partial(_pinned, engine), partial(torch.cuda.set_device, torch.cuda.current_device())
        )
    elif device == "cpu":
        yield from _on_the_cpu(iter(pending), engine)
    elif device == "mps":
        yield from (_on(torch.device(device), each, non_blocking=False) for each in pending)
    else:
        yield from _through_cuda(pending, torch.device(device))


def _pinned(engine: Engine, pending: PendingBatch) -> Any:
    """Images become floats straight in pinned memory."""

    def to_float(images: torch.Tensor, conversion: ToFloat) -> torch.Tensor:
        return engine.to_float(images, conversion, torch.empty(images.shape, dtype=torch.float32, pin_memory=True))

    return pinned(finished(pending, to_float))


def _on(device: torch.device, pending: PendingBatch, *, non_blocking: bool) -> Any:
    batch = on_device(pending.batch, device, non_blocking=non_blocking)
    return finished(pending._replace(batch=batch), convert_on_device)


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
            yield from _one_ahead(chain([each], pending), partial(finished, convert=engine.to_float))
        else:
            yield finished(each, engine.to_float)


def _one_ahead(
    pending: Iterable[PendingBatch], finish: Callable[[PendingBatch], Any], begin: Callable[[], None] | None = None
) -> Iterator[Any]:
    ahead: Future[Any] | None = None
    with ThreadPoolExecutor(1, "speedtune-convert", begin) as thread:
        for each in pending:
            due, ahead = ahead, thread.submit(finish, each)
            if due:
                yield due.result()
    if ahead:
        yield ahead.result()


def _through_cuda(pending: Iterable[PendingBatch], device: torch.device) -> Iterator[Any]:
    """Copy and normalise one batch ahead on a side stream, while the caller's step runs on its own."""
    side = torch.cuda.Stream(device)

    def hand_over(batch: Any, ready: Any) -> Any:
        own = torch.cuda.current_stream(device)
        own.wait_event(ready)
        # Without this, the allocator may give the memory back to the side stream while the step still reads it.
        for tensor in tensors_in(batch):
            if not tensor.is_cpu and tensor.layout == torch.strided:
                tensor.record_stream(own)
        return batch

    ahead = None
    for each in pending:
        with torch.cuda.stream(side):
            sent = _on(device, each._replace(batch=pinned(each.batch)), non_blocking=True), side.record_event()
        if ahead:
            yield hand_over(*ahead)
        ahead = sent
    if ahead:
        yield hand_over(*ahead)


def map_tensors(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    return map_leaves(change, value, torch.Tensor)
