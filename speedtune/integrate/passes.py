"""One pass over one of the user's loaders: what it was given, and where its time goes."""

import multiprocessing
from collections import deque
from collections.abc import Sized
from dataclasses import dataclass, field
from itertools import islice
from time import perf_counter
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from speedtune.config import Config
from speedtune.integrate.changes import Changes
from speedtune.integrate.samplers import settled_length
from speedtune.integrate.windows import Step
from speedtune.loading.stats import Stats
from speedtune.samples.tree import leaves

if TYPE_CHECKING:
    from speedtune.integrate.pools import FastPool
    from speedtune.integrate.tuner import Tuner

PASS = "_speedtune_pass"
"""The attribute of an iterator."""
STAGES = ("plan", "start", "load", "tuning")
_RECENT, _MOST_LEAVES = 64, 16
_ARGUMENTS = (
    *("dataset", "batch_size", "sampler", "batch_sampler", "num_workers", "collate_fn", "pin_memory", "drop_last"),
    *("timeout", "worker_init_fn", "multiprocessing_context", "generator", "prefetch_factor", "persistent_workers"),
    *("pin_memory_device", "in_order", "_dataset_kind", "_IterableDataset_len_called", "_auto_collation"),
    "_index_sampler",
)


class Tally:
    def __init__(self) -> None:
        self.samples, self.away = 0, 0.0
        self.stages = dict.fromkeys(STAGES, 0.0)

    def stats(self) -> Stats:
        waiting = sum(self.stages.values())
        return Stats(self.samples, waiting + self.away, waiting, dict(self.stages))


@dataclass
class LoaderState:
    """It lives as long as its loader, which gets no new attribute, and so is copied and pickled as before."""

    tally: Tally = field(default_factory=Tally)
    tuner: "Tuner | None" = None
    is_left_alone: bool = False
    batches: int | None = None
    """Of its last whole pass."""
    idle_pool: "FastPool | None" = None
    single_batches: int = 0
    """How many passes in a row were left after one batch, as by `next(iter(loader))` in each step."""
    given: float = 0.0
    """When its last batch was."""


def arguments_of(loader: Any) -> Any:
    """An iterator outlives its loader, and must not keep it alive."""
    return SimpleNamespace(**{name: getattr(loader, name) for name in _ARGUMENTS})


def starts_by_fork(loader: Any) -> bool:
    context = loader.multiprocessing_context
    method = context.get_start_method() if context else multiprocessing.get_start_method(allow_none=True)
    return (method or multiprocessing.get_all_start_methods()[0]) == "fork"


class Pass:
    def __init__(
        self,
        tuner: "Tuner",
        state: LoaderState,
        arguments: Any,
        began: float,
        *,
        is_in_place: bool,
        earlier: "Pass | None" = None,
    ) -> None:
        """`earlier` is the pass before it on the same persistent workers."""
        self.tuner, self.state, self.arguments, self.is_in_place = tuner, state, arguments, is_in_place
        self.is_stream, self.is_continued = isinstance(arguments.dataset, IterableDataset), earlier is not None
        self.settled_length = None if self.is_stream else settled_length(arguments._index_sampler)
        self.changes: Changes = earlier.changes if earlier else Changes(arguments)
        self.setting: Config | None = earlier.setting if earlier and is_in_place else None
        """That made the latest batch. None is the loader's own."""
        self.workers = arguments.num_workers
        self.depth = self.own_depth = self.workers * (arguments.prefetch_factor or 0)
        self.recent: deque[Any] = deque(maxlen=_RECENT)
        """What the sampler has given."""
        self.batches, self.has_ended = 0, False
        self._sizes: deque[int] = deque()
        self._began, self._starting, self._planning, self._given = began, 0.0, 0.0, 0.0
        self._gap = began - state.given if state.single_batches > 1 else 0.0
        self._tallies = state.tally, tuner.tally
        tuner.begin_pass(self)
        self.started()

    def following(self, began: float) -> "Pass":
        return Pass(self.tuner, self.state, self.arguments, began, is_in_place=self.is_in_place, earlier=self)

    @property
    def length(self) -> int | None:
        return self.settled_length or self.state.batches

    @property
    def age(self) -> float:
        return perf_counter() - self._began

    def started(self) -> None:
        self._starting = self.age

    def drawn(self, index: Any, seconds: float) -> None:
        self._planning += seconds
        if not self.is_stream:
            self.recent.append(index)
            self._sizes.append(len(index) if self.arguments._auto_collation and isinstance(index, Sized) else 0)

    def delivered(self, batch: Any, asked: float) -> None:
        samples = (self._sizes and self._sizes.popleft()) or self._samples_in(batch)
        step = self._count(samples, asked)
        self.batches += 1
        self.tuner.delivered(self, step)
        tuning = perf_counter() - self._given
        for tally in self._tallies:
            tally.stages["tuning"] += tuning
        self._given = self.state.given = self._given + tuning
        self.state.single_batches = self.state.single_batches + 1 if self.batches == 1 else 0

    def failed(self, asked: float, *, has_ended: bool) -> None:
        if self.has_ended:
            return
        self.tuner.ended(self._count(0, asked))
        if has_ended:
            self.has_ended, self.state.batches, self.state.single_batches = True, self.batches, 0
        elif self._sizes:
            self._sizes.popleft()

    def _count(self, samples: int, asked: float) -> Step:
        away = asked - self._given if self._given else self._gap
        stage, self._given = "load" if self._given else "start", perf_counter()
        waited = self._given - asked + self._starting
        planning = min(self._planning, waited)
        self._starting = self._planning = 0.0
        for tally in self._tallies:
            tally.samples += samples
            tally.away += away
            tally.stages["plan"] += planning
            tally.stages[stage] += waited - planning
        return Step(samples, waited, away)

    def _samples_in(self, batch: Any) -> int:
        """Where no indices tell. An item that is itself a batch shows it by the length that all its tensors share."""
        parts = (leaf for _, leaf in islice(leaves(batch), _MOST_LEAVES) if type(leaf) in (torch.Tensor, np.ndarray))
        lengths = [len(part) if part.ndim else 0 for part in parts]
        length = lengths[0] if len(set(lengths)) == 1 else 0
        if self.arguments._auto_collation:
            return min(length or self.arguments.batch_size or 1, self.arguments.batch_size or 1)
        return length if length and len(lengths) > 1 else 1
