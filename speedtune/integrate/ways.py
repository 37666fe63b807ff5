"""One way to make a loader's batches: a setting, apart from its workers and prefetch."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch.utils.data import _DatasetKind

from speedtune.config import REUSE, Config
from speedtune.errors import DamagedCopy
from speedtune.integrate.pools import Order
from speedtune.libraries.job import Job
from speedtune.libraries.protocol import Task
from speedtune.libraries.registry import engine_of
from speedtune.libraries.shared import slots
from speedtune.libraries.shared.batches import PendingBatch, per_batch, reads_in_batches
from speedtune.libraries.shared.reusing import Reuse, ReusingFetch
from speedtune.libraries.shared.workers import worker_setup
from speedtune.libraries.torch import is_per_sample
from speedtune.loading.copies import CheckedCopy
from speedtune.loading.device import finished, pending_batch
from speedtune.loading.sampler import as_indices
from speedtune.system.seeding import seeded
from speedtune.system.spot_checks import Alarm


def route_of(config: Config) -> Config:
    """What the settings of one way have in common."""
    options = {name: value for name, value in config.options.items() if name not in ("persistent", "pin_memory")}
    return replace(config, num_workers=1, prefetch=2, options=options)


def own_fetch(job: Job, collate: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """What the user's loader does with an index."""
    dataset, batched = job.source.own_dataset, job.loader_options.batched
    return _DatasetKind.create_fetcher(_DatasetKind.Map, dataset, batched, collate, False).fetch


def _from_a_copy(copy: CheckedCopy, job: Job, *, in_process: bool) -> Callable[[Task], Any]:
    """Any error leaves the batch to the loader's own iterator."""
    if copy.held and not copy.held.is_untouched():
        copy.check_again()
    if (held := copy.held) is None:
        raise DamagedCopy(f"the copy {copy.copy.name} is damaged")
    read = per_batch(job.updated(checksums=copy.job.checksums), copy.copy.layout, held.path, in_process=in_process)

    def fetch(task: Task) -> Any:
        try:
            batch = read(task)
        except DamagedCopy as error:
            copy.bypass(str(error))
        if held.has_changed():
            raise DamagedCopy(f"the copy {copy.copy.name} has changed")
        return batch

    return fetch


class Way:
    def __init__(
        self,
        job: Job,
        config: Config,
        collate: Callable[[Any], Any],
        *,
        copy: CheckedCopy | None = None,
        owner: str | None = None,
        may_keep_workers: bool = False,
    ) -> None:
        """Ways with one `owner` share what they keep of the same dataset."""
        self.job, self.config = job.updated(engine_name=engine_of(config)), config
        self._collate, self._copy, self.may_keep_workers = collate, copy, may_keep_workers
        self._reuse = Reuse(self.job, config, owner) if REUSE in config.options else None
        self.alarm = self._reuse.reuser.alarm if self._reuse else Alarm()
        self.is_withheld = False
        """While it is not known to fit the dataset."""
        self._is_closed = False

    @property
    def is_usable(self) -> bool:
        return not (self.is_withheld or self._is_closed or self.alarm)

    @property
    def kept_bytes(self) -> int:
        table = self._reuse and self._reuse.reuser.table
        return table.size if table else 0

    def fetcher(self, workers: int) -> Callable[[Order], Any]:
        """Call it just before its workers are forked. Its batches are whole, so the training loop has nothing to do."""
        job = self.job.at(self.config.layout)
        if self._reuse:
            self._reuse.reuser.begin_epoch()
            fetch: Callable[[Task], Any] = ReusingFetch(job, self._reuse.reuser, workers, None)
        elif is_per_sample(self.config) or not reads_in_batches(job):
            return self._plain_fetcher()
        elif self._copy:
            fetch = _from_a_copy(self._copy, job, in_process=not workers)
        else:
            fetch = per_batch(job, self.config.layout, None, in_process=not workers)

        def to_float(images: Any, conversion: Any) -> Any:
            return job.engine.to_float(images, conversion, slots.empty_floats(images.shape))

        def make(order: Order) -> Any:
            task = Task(as_indices(list(order.index) if job.loader_options.batched else [order.index]), order.seed)
            return finished(pending_batch(fetch(task), task, job), to_float)

        return make

    def _plain_fetcher(self) -> Callable[[Order], Any]:
        fetch = own_fetch(self.job, self._collate)

        def make(order: Order) -> Any:
            with seeded(order.seed):
                return fetch(order.index)

        return make

    @staticmethod
    def unwrapped(received: Any) -> Any:
        return received.batch if type(received) is PendingBatch else received

    def streamed(self, take: Callable[[], Any]) -> Any:
        """A stream draws its own random numbers, as it does in its own workers."""
        return self._reuse.reuser.streamed(take) if self._reuse else take()

    def worker_setup(self) -> Callable[[], None]:
        return worker_setup(self.job)

    def close(self) -> None:
        self._is_closed = True
        if self._reuse:
            self._reuse.close()
        if self._copy:
            self._copy.close()
        self._copy = None
