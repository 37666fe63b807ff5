"""Time each epoch of the user's loaders."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from time import perf_counter
from typing import Any

import numpy as np
import torch

from speedtune.fetching.arena import Arena
from speedtune.run.hooks import Shape
from speedtune.run.idling import ConsumerWatch, DeviceWatch
from speedtune.run.tuner import Tuner
from speedtune.run.windows import Step, StepTotals

_MOST_LEAVES = 16


@dataclass
class LoaderState:
    """Per-loader state. It is stored outside the loader, so that the loader copies and pickles as before."""

    tally: StepTotals = field(default_factory=StepTotals)
    tuner: Tuner | None = None
    single_batches: int = 0
    """This many epochs in a row stopped after one batch, as with `next(iter(loader))` in each step."""
    device: DeviceWatch = field(default_factory=DeviceWatch)
    consumer: ConsumerWatch = field(default_factory=ConsumerWatch)
    after_each: Callable[[], None] = lambda: None
    given: float = 0.0
    """The loader delivered its last batch at this `perf_counter` time."""


class Epoch:
    """The timer of one epoch. The hooks report the iterator's events to it, and it passes each step to the tuner."""

    def __init__(self, tuner: Tuner, state: LoaderState, shape: Shape, arena: Arena | None, began: float) -> None:
        self._tuner, self._state, self._shape, self._arena = tuner, state, shape, arena
        self._batches, self._samples, self._has_ended = 0, 0, False
        self._sizes: deque[int] = deque()
        self._began, self._planning, self._given = began, 0.0, 0.0
        self._starting = perf_counter() - began
        self._gap = began - state.given if state.single_batches > 1 else 0.0

    def following(self, began: float) -> "Epoch":
        """Return the next epoch on the same persistent workers."""
        return Epoch(self._tuner, self._state, self._shape, self._arena, began)

    def started(self, pids: list[int]) -> None:
        self._starting, self._tuner.pids = perf_counter() - self._began, pids
        if self._arena:
            self._arena.pids = pids

    def asked(self) -> None:
        self._state.device.asked()

    def drawn(self, index: Any, seconds: float) -> None:
        self._planning += seconds
        if not self._shape.is_stream:
            is_counted = self._shape.is_batched and type(index) in (list, tuple, np.ndarray, torch.Tensor)
            self._sizes.append(len(index) if is_counted else 0)

    def delivered(self, batch: Any, asked: float) -> None:
        state, samples = self._state, (self._sizes and self._sizes.popleft()) or self._samples_in(batch)
        step = self._count(samples, asked)
        self._batches, self._samples = self._batches + 1, self._samples + samples
        if self._batches == 1:
            self._tuner.batch_bytes = sum(part.nbytes for part in islice(_arrays_in(batch), _MOST_LEAVES))
        self._tuner.delivered(self._shape, step)
        self._tuner.costs.delivered()
        state.after_each()
        tuning = perf_counter() - self._given
        state.tally.stages["tuning"] += tuning
        self._tuner.tally.stages["tuning"] += tuning
        self._given = state.given = self._given + tuning
        state.single_batches = state.single_batches + 1 if self._batches == 1 else 0

    def failed(self, asked: float, *, has_ended: bool) -> None:
        if self._has_ended:
            return
        step = self._count(0, asked)
        self._tuner.carry(step._replace(starting=step.waited) if has_ended else step)
        if has_ended:
            self._has_ended, self._state.single_batches = True, 0
            self._tuner.end_epoch(self._samples)
        elif self._sizes:
            self._sizes.popleft()

    def _count(self, samples: int, asked: float) -> Step:
        away = asked - self._given if self._given else self._gap
        stage, self._given = "load" if self._given else "start", perf_counter()
        whole = away + (blocked := self._given - asked + self._starting)
        waited = self._state.device.idle(self._state.consumer.idle(blocked), whole)
        away = whole - waited
        planning = min(self._planning, waited)
        self._starting = self._planning = 0.0
        for tally in (self._state.tally, self._tuner.tally):
            tally.samples += samples
            tally.away += away
            tally.stages["plan"] += planning
            tally.stages[stage] += waited - planning
        return Step(samples, waited, away, waited * (stage == "start" and self._shape.workers > 0))

    def _samples_in(self, batch: Any) -> int:
        """Count a batch's samples without indices. An item that is itself a batch has the length its tensors share."""
        lengths = [len(part) if part.ndim else 0 for part in islice(_arrays_in(batch), _MOST_LEAVES)]
        length, most = lengths[0] if len(set(lengths)) == 1 else 0, self._shape.batch_size or 1
        if self._shape.is_batched:
            return min(length or most, most)
        return length if length and len(lengths) > 1 else 1


def _arrays_in(batch: Any, depth: int = 0) -> Iterator[Any]:
    """Yield a batch's first arrays. Containers of the user's own types are skipped, so that their code never runs."""
    if type(batch) is np.ndarray or (
        type(batch) is torch.Tensor and batch.layout is torch.strided and not batch.is_nested
    ):
        yield batch
    elif type(batch) in (list, tuple, dict) and depth < 4:
        for part in islice(batch.values() if type(batch) is dict else batch, _MOST_LEAVES):
            yield from _arrays_in(part, depth + 1)
