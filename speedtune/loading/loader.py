"""The loader that users hold."""

import os
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from speedtune.config import Config, as_dict
from speedtune.errors import InputError, SpeedtuneError
from speedtune.libraries.job import Job
from speedtune.libraries.protocol import Reader
from speedtune.loading.dataset import check_unchanged, dataset_of
from speedtune.loading.device import deliver, parcel
from speedtune.loading.plan import Plan
from speedtune.units import whole

_STATE_VERSION = 1


@dataclass
class _Position:
    epoch: int
    batch: int = 0


class _Readers:
    """Keeps one reader between epochs. It does not refer to its loader, and so can clean up after it."""

    def __init__(self, open_reader: Callable[[], Reader], release: Callable[[], None]) -> None:
        self._open, self._release = open_reader, release
        self._idle: list[Reader] = []
        self._owner = os.getpid()
        self.closed = False
        self.passes: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()

    def take(self) -> Reader:
        return self._idle.pop() if self._idle else self._open()

    def give_back(self, reader: Reader) -> None:
        if self._idle or self.closed or not reader.reusable:
            reader.close()
        else:
            self._idle.append(reader)

    def close(self) -> None:
        if not self.closed and os.getpid() == self._owner:
            self.closed = True
            for running in list(self.passes):
                with suppress(ValueError):  # another thread is inside it
                    running.close()
            while self._idle:
                self._idle.pop().close()
            self._release()


class Loader:
    """Iterate it once an epoch. Each pass has its own order and augmentation, with no call to `set_epoch`."""

    def __init__(
        self,
        job: Job,
        config: Config,
        plan: Plan,
        *,
        shard: bool,
        seeded: bool,
        open_reader: Callable[[], Reader],
        release: Callable[[], None],
    ) -> None:
        self.config = config
        self.batch_size = config.batch_size
        self.dataset: Any = dataset_of(job)
        self._job, self._base_plan, self._shard, self._seeded = job, plan, shard, seeded
        self._next = _Position(0)
        self._latest: _Position | None = None
        self._readers = _Readers(open_reader, release)
        # This also runs at exit, where a thread that is still in native code would abort the process.
        weakref.finalize(self, self._readers.close)

    def _plan(self) -> Plan:
        """The rank is looked up late, since a framework may start its process group after the loader is made."""
        plan = replace(self._base_plan, count=len(self._job.source))  # an opaque dataset may grow
        if not (self._shard and torch.distributed.is_available() and torch.distributed.is_initialized()):
            return plan
        # Ranks must shuffle alike for their shares to be disjoint, and unseeded ones have drawn different seeds.
        seed = plan.seed if self._seeded else 0
        return replace(plan, seed=seed, rank=torch.distributed.get_rank(), ranks=torch.distributed.get_world_size())

    def __len__(self) -> int:
        return self._plan().batches

    def __iter__(self) -> Iterator[Any]:
        if self._readers.closed:
            raise SpeedtuneError("This loader is closed.")
        check_unchanged(self.dataset, self._job)
        self._latest, self._next = self._next, _Position(self._next.epoch + 1)
        iterator = self._epoch(self._plan(), self._latest)
        self._readers.passes.add(iterator)
        return iterator

    def _epoch(self, plan: Plan, position: _Position) -> Generator[Any, None, None]:
        reader = self._readers.take()
        reusable, owner = False, os.getpid()
        try:
            tasks = plan.tasks(position.epoch, reader.streams)[position.batch :]
            with closing(reader.epoch(tasks)) as batches:
                targets = self._job.source.target_transform
                parcels = (parcel(batch, task, targets) for task, batch in zip(tasks, batches, strict=False))
                for batch in deliver(parcels, self._job.device):
                    position.batch += 1
                    # Counted as done before it is handed over, for callers that never ask past the last batch.
                    reusable = position.batch == plan.batches
                    yield batch
                if not (reusable or not tasks) or next(batches, None) is not None:
                    reusable = False
                    raise SpeedtuneError(f"{self.config.library} did not deliver the {plan.batches} batches planned.")
        finally:
            if os.getpid() == owner:  # a forked worker may collect its copy of an abandoned iterator
                self._readers.give_back(reader) if reusable else reader.close()

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. A position just loaded for the same epoch is kept."""
        if whole("epoch", epoch, 0) != self._next.epoch:
            self._next = _Position(int(epoch))
        self._latest = None

    def state_dict(self) -> dict[str, Any]:
        """Where the loader is, as plain values."""
        position = self._latest if self._latest and self._latest.batch < len(self) else self._next
        return {"version": _STATE_VERSION, **vars(position), "seed": self._plan().seed, **self._order()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from `state`, with the batches that an unbroken run would have had."""
        if not isinstance(state, Mapping) or state.get("version") != _STATE_VERSION or self.state_dict().keys() - state:
            raise InputError("This is not the state of a speedtune loader, or it is from a newer speedtune.")
        if state["batch"]:
            for name, here in self._order().items():
                if state[name] != here:
                    fix = " Build it with make_loader(data, Config(**state['config']))." if name == "config" else ""
                    raise InputError(
                        f"The state is from mid-epoch with {name}={state[name]}; this loader has {here}.{fix}"
                    )
        self._base_plan, self._seeded = replace(self._base_plan, seed=state["seed"]), True
        self._next, self._latest = _Position(state["epoch"], state["batch"]), None

    def _order(self) -> dict[str, Any]:
        """All that decides which samples a position in an epoch stands for."""
        plan = self._plan()
        return {"config": as_dict(self.config), "count": plan.count, "shuffle": plan.shuffle, "ranks": plan.ranks}

    def close(self) -> None:
        """End every pass, and free the workers and the converted copy."""
        self._readers.close()

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<speedtune loader: {self.config}>"
