"""torch's own iterators, made to take indices one at a time from outside."""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import cycle, islice
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.utils.data._utils import signal_handling
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter, _SingleProcessDataLoaderIter

from speedtune.config import Config
from speedtune.errors import SpeedtuneError, one_line
from speedtune.integrate.changes import Changes
from speedtune.system.signals import is_from_a_handler

if TYPE_CHECKING:
    from speedtune.integrate.ways import Way

_POLL_SECONDS = 0.2


class Order(NamedTuple):
    """For one batch."""

    number: int
    index: Any
    """As the sampler gave it."""
    seed: int


class Fault(Exception):
    """Of a `FastPool`. Its batch is still to be made."""


class _Inbox(deque[Any]):
    """As a sampler, it ends whenever it is empty, and goes on later."""

    def __iter__(self) -> Any:
        return self

    def __next__(self) -> Any:
        if not self:
            raise StopIteration
        return self.popleft()


class _Workers(_MultiProcessingDataLoaderIter):
    """The seed has been drawn already."""

    def __init__(self, arguments: Any, seed: int) -> None:
        self._seed = seed
        super().__init__(arguments)

    _base_seed = property(lambda self: self._seed, lambda self, drawn: None)


class _WatchedWorkers(_Workers):
    """Their death or silence is a `Fault`, and never an error in the middle of the user's step."""

    patience = 0.0

    def __init__(self, arguments: Any, seed: int) -> None:
        super().__init__(arguments, seed)
        signal_handling._remove_worker_pids(id(self))
        self._worker_pids_set = False

    def _get_data(self) -> Any:
        began = time.monotonic()
        while time.monotonic() - began < self.patience:
            has_come, data = self._try_get_data(_POLL_SECONDS)
            if has_come:
                return data
        self._workers[self._task_info[self._rcvd_idx][0]].kill()
        raise Fault(f"a worker gave no batch for {self.patience:.0f} s")


class Pool:
    """The loader's own setting. With no workers, a batch is made when it is taken."""

    setting: Config | None = None
    _WORKERS = _Workers

    def __init__(self, arguments: Any, seed: int, **changes: Any) -> None:
        self._inbox = _Inbox()
        own = {"_index_sampler": self._inbox, "generator": torch.Generator(torch.get_default_device())}
        self._arguments: Any = SimpleNamespace(**vars(arguments) | own | changes)
        self.workers: int = self._arguments.num_workers
        self.depth: int = self.workers * self._arguments.prefetch_factor if self.workers else 0
        self._iterator: Any = (
            self._WORKERS(self._arguments, seed) if self.workers else _SingleProcessDataLoaderIter(self._arguments)
        )

    @property
    def held(self) -> int:
        """The orders that have been given, and not taken."""
        return self._iterator._send_idx - self._iterator._rcvd_idx if self.workers else len(self._inbox)

    def submit(self, order: Order) -> None:
        self._inbox.append(self._index_for(order))
        if self.workers:  # the same worker as in the loader's own turn
            self._iterator._worker_queue_idx_cycle = islice(
                cycle(range(self.workers)), order.number % self.workers, None
            )
            self._iterator._try_put_index()

    def _index_for(self, order: Order) -> Any:
        return order.index

    def take(self, patience: float) -> Any:
        return self._iterator._next_data()

    def begin_another_pass(self, patience: float) -> None:
        self._iterator._reset(self._arguments)

    def close(self) -> None:
        if self.workers:
            self._iterator._shutdown_workers()


class _Failure(NamedTuple):
    reason: str


class _Batches:
    def __init__(self, make: Callable[[Any], Any]) -> None:
        self._make = make

    def __getitem__(self, index: Any) -> Any:
        try:
            return self._make(index)
        except Exception as error:
            if is_from_a_handler(error):
                raise
            return _Failure(one_line(error))


def _leaving_no_trace(fetch: Callable[[Order], Any], changes: Changes, order: Order) -> Any:
    """What a sample changes in a worker would be lost to a script that has none. So its own iterator makes it again."""
    batch = fetch(order)
    if changes.has_just_changed():
        raise SpeedtuneError("making it changed the Dataset")
    return batch


class FastPool(Pool):
    """Any other setting."""

    _WORKERS = _WatchedWorkers

    def __init__(self, arguments: Any, seed: int, way: "Way", setting: Config, changes: Changes) -> None:
        from speedtune.libraries.shared import slots, workers

        self.setting, self.way, self.digest, self._started = setting, way, changes.digest, time.monotonic()
        count, fetch = setting.num_workers, way.fetcher(setting.num_workers)
        if count and not arguments.num_workers:
            fetch = partial(_leaving_no_trace, fetch, changes)
        has_slots = count and not arguments.pin_memory  # a thread pins what arrives, and must see the tensors
        self._slots = lent = slots.Slots(count * setting.prefetch + slots.WITH_THE_CALLER if has_slots else 0)
        self._received = partial(slots.received, slots=lent)
        super().__init__(
            arguments,
            seed,
            dataset=_Batches(lambda index: slots.made_in_a_slot(partial(fetch, index[0]), lent, index[1])),
            collate_fn=lambda batch: batch,
            _auto_collation=False,
            num_workers=count,
            prefetch_factor=setting.prefetch,
            persistent_workers=False,
            timeout=0,
            multiprocessing_context=torch.multiprocessing.get_context(workers.START_METHOD),
            worker_init_fn=workers.worker_start(way.job) if count else None,
        )

    @property
    def age(self) -> float:
        return time.monotonic() - self._started

    def _index_for(self, order: Order) -> Any:
        return order, self._slots.lend()

    def take(self, patience: float) -> Any:
        self._iterator.patience = patience
        try:
            made = self._iterator._next_data()
            if type(made) is _Failure:
                raise Fault(f"a batch failed ({made.reason})")
            made = self._received(made)
        except Exception as error:
            if isinstance(error, Fault) or is_from_a_handler(error):
                raise
            raise Fault(one_line(error)) from None
        return self.way.unwrapped(made)

    def begin_another_pass(self, patience: float) -> None:
        while self.held:
            self.take(patience)

    def abandon(self) -> None:
        """Without waiting for its workers, which may finish the sample that they are on."""
        if self.workers:
            threading.Thread(target=self._end, name="speedtune-stop", daemon=True).start()

    def _end(self) -> None:
        with suppress(Exception):
            self.close()
        for worker in self._iterator._workers:
            worker.kill()
