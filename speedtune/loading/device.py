"""Finish each batch: move it to the device, and convert its images to float there."""

from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache, partial
from itertools import chain
from typing import Any

import numpy as np
import torch

from speedtune.batches.plan import PendingBatch, Plan
from speedtune.engines import kit
from speedtune.pipeline.rendering import as_floats
from speedtune.samples.transfer import new_tensor, on_device, pinned, tensors_in
from speedtune.samples.tree import map_leaves, part_at, with_part

_WORTH_A_THREAD = 1 << 20  # A batch of this many uint8 bytes takes about a millisecond to convert.


def deliver(pending: Iterable[PendingBatch], plan: Plan) -> Generator[Any, None, None]:
    """Yield finished batches on the plan's device. On the CPU they are pinned if the user's loader pinned its own."""
    device = plan.device
    if plan.options.pin_memory and device == "cpu" and torch.cuda.is_available():
        yield from _one_ahead(pending, _pinned, partial(torch.cuda.set_device, torch.cuda.current_device()))
    elif device == "cpu":
        yield from _on_the_cpu(iter(pending))
    elif device == "mps":
        yield from (_on(torch.device(device), each, non_blocking=False) for each in pending)
    else:
        yield from _through_cuda(pending, torch.device(device))


def _pinned(pending: PendingBatch) -> Any:
    """Finish a batch in pinned memory, writing the floats directly into it."""
    return pinned(finished(pending, partial(_as_floats, pin=True)))


def _as_floats(levels: torch.Tensor, table: np.ndarray, *, pin: bool = False) -> torch.Tensor:
    shape, dtype = tuple(levels.shape), torch.float32
    floats = torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True) if pin else new_tensor(shape, dtype)
    return as_floats(kit.load(), levels, table, floats)


def _as_floats_on_device(levels: torch.Tensor, table: np.ndarray) -> torch.Tensor:
    """Convert uint8 to float by a table lookup on the device, which gives exactly the floats of the user's steps."""
    values, starts = _on_device(table.tobytes(), levels.device)
    return values.index_select(0, (levels + starts).reshape(-1)).view(levels.shape)


@lru_cache(8)
def _on_device(table: bytes, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a table on the device, and each channel's offset in it. It is cached, as each upload would synchronise."""
    values = torch.frombuffer(bytearray(table), dtype=torch.float32).to(device)
    return values, torch.arange(0, len(values), 256, dtype=torch.int32, device=device).view(-1, 1, 1)


def _on(device: torch.device, pending: PendingBatch, *, non_blocking: bool) -> Any:
    batch = on_device(pending.batch, device, non_blocking=non_blocking)
    return finished(pending._replace(batch=batch), _as_floats_on_device)


def finished(pending: PendingBatch, convert: Callable[[torch.Tensor, np.ndarray], torch.Tensor]) -> Any:
    batch = pending.batch
    for path, table in pending.conversions:
        if isinstance(images := part_at(batch, path), list):
            batch = with_part(batch, path, [convert(image[None], table)[0] for image in images])
        else:
            batch = with_part(batch, path, convert(images, table))
    return batch


def _on_the_cpu(pending: Iterator[PendingBatch]) -> Iterator[Any]:
    """Yield finished batches. A thread converts large ones a batch ahead, while the caller waits for its GPU."""
    for each in pending:
        if sum(getattr(part_at(each.batch, path), "nbytes", 0) for path, _ in each.conversions) >= _WORTH_A_THREAD:
            yield from _one_ahead(chain([each], pending), partial(finished, convert=_as_floats))
        else:
            yield finished(each, _as_floats)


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
    """Copy and normalise one batch ahead on a side stream, while the caller's step runs on the current stream."""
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
