"""The loader that speedtune returns to users."""

import warnings
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import Any

import torch

from speedtune.batches.plan import Route, Task
from speedtune.config import Config, as_dict
from speedtune.errors import InputError, SpeedtuneError, UnsupportedError
from speedtune.libraries.protocol import Reader
from speedtune.libraries.registry import get_library
from speedtune.loading.changes import Changes
from speedtune.loading.dataset import dataset_of
from speedtune.loading.device import deliver
from speedtune.loading.parts import part_of, unchangeable
from speedtune.loading.readers import Readers
from speedtune.loading.sampler import SamplerSchedule, order_digest, restore_sampler, sampler_state, set_sampler_epoch
from speedtune.loading.schedule import Schedule
from speedtune.loading.state import PARENTS_SHARDS, STATE_VERSION, Position, read_state
from speedtune.loading.stats import Stats, Tally
from speedtune.planning.job import Job
from speedtune.planning.plans import without_a_copy
from speedtune.sources.dataset.recognise import reopened
from speedtune.sources.options import LoaderOptions, arguments_of_a_loader
from speedtune.system.log import logger
from speedtune.system.units import whole

LONGEST_TRIAL_EPOCH = 500_000

_SEEDED_AGAIN = "Your DataLoader's generator is read only once. To choose an epoch's order, call loader.set_epoch."
_SPLITTING = "Splitting your DataLoader's dataset among the ranks. If it is one rank's share already, pass shard=False."


class Loader:
    """A loader to iterate once per epoch. Each epoch has its own order and augmentation, even without `set_epoch`."""

    def __init__(
        self,
        readers: Readers,
        schedule: Schedule,
        *,
        shard: bool,
        seeded: bool,
        open_readers: Callable[..., Readers],
    ) -> None:
        self._base_schedule, self._shard, self._seeded, self._open_readers = schedule, shard, seeded, open_readers
        self._next = Position(0)
        self._latest: Position | None = None
        self._tally, self._knows_its_epoch = Tally(), False
        self._has_begun = False
        self._use(readers)

    def _use(self, readers: Readers) -> None:
        self.readers = readers  # This is for the rest of speedtune, and not for user code.
        self._job, self.config, self._dataset = readers.job, readers.config, dataset_of(readers.job)
        self._changes = Changes(self._job, self._dataset)
        self._base_schedule = replace(self._base_schedule, batch_size=self.config.batch_size)
        # This also runs at exit, where a thread that is still in native code would abort the process.
        weakref.finalize(self, readers.close)

    @property
    def dataset(self) -> Any:
        return self._dataset

    @property
    def batch_size(self) -> int | None:
        return None if self._job.options.sets_own_batches else self.config.batch_size

    @property
    def drop_last(self) -> bool:
        return self._base_schedule.drop_last

    @property
    def num_workers(self) -> int:
        return self.config.num_workers

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return part_of(self, self.readers.plan, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in arguments_of_a_loader():
            super().__setattr__(name, value)
        elif getattr(getattr(value, "func", None), "__name__", "") == "pl_worker_init_function":
            return  # Lightning sets this to seed workers, but our batches are seeded already.
        elif (now := getattr(self, name, self)) is not value and not (isinstance(value, int) and now == value):
            raise unchangeable(name)

    def _schedule(self) -> Schedule:
        """Return this rank's schedule. The rank is read each time, as a framework may start its group later."""
        job = self._job.at(self.config.layout)
        schedule = replace(self._base_schedule, count=self._changes.count if job is self._job else len(job.source))
        if job.full_count and job.scale > 1:
            schedule = replace(schedule, count=min(job.full_count, LONGEST_TRIAL_EPOCH), sample=schedule.count)
        if not (self._shard and torch.distributed.is_available() and torch.distributed.is_initialized()):
            return schedule
        if (
            torch.distributed.get_world_size() > 1
            and self._job.options.given
            and self._job.options.order is None
            and self.readers.plan.route is not Route.STREAM
        ):
            warnings.warn(_SPLITTING, stacklevel=1)
        # Ranks must shuffle alike for their shares to be disjoint, and unseeded ones have drawn different seeds.
        seed = schedule.seed if self._seeded else 0
        return replace(schedule, seed=seed, rank=torch.distributed.get_rank(), ranks=torch.distributed.get_world_size())

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        loader_options, schedule = self._job.options, self._schedule()
        if changed := self._changes.of_the_loader():
            loader_options, schedule = changed, self._with(changed, schedule)
        return (schedule if loader_options.order is None else SamplerSchedule(loader_options, schedule)).batches

    def _with(self, changed: LoaderOptions, schedule: Schedule) -> Schedule:
        """Return the schedule with the options that the user changed on their `DataLoader`. The rest stay as built."""
        names = ("batch_size", "shuffle", "drop_last")
        then = self._job.options
        return replace(
            schedule, **{name: now for name in names if (now := getattr(changed, name)) != getattr(then, name)}
        )

    def __iter__(self) -> Iterator[Any]:
        if self.readers.closed:
            raise SpeedtuneError("This loader is closed.")
        if self._changes.of_the_generator() and self._has_begun:
            warnings.warn(_SEEDED_AGAIN, stacklevel=2)
        loader_options = self._changes.of_the_loader()
        if self._changes.of_the_dataset(has_begun=self._has_begun) or loader_options:
            self._take_apart_again(loader_options or self._job.options)
        iterator, self._has_begun = self._pass(), True
        self.readers.passes.add(iterator)
        return iterator

    def _take_apart_again(self, loader_options: LoaderOptions) -> None:
        job, schedule, config = self._job, self._with(loader_options, self._base_schedule), self.config
        source, transform = reopened(job.source, loader_options), self._changes.transform
        if self._dataset is job.source.own_dataset or self._changes.has_a_new_transform:
            transform = source.transform
        elif job.source.transform is None:  # it was replaced by transform=
            source = source.updated(transform=None)
        if loader_options.num_workers != job.options.num_workers:
            config = replace(config, num_workers=loader_options.num_workers or 0, prefetch=config.prefetch or 2)
        if loader_options.prefetch != job.options.prefetch:
            config = replace(config, prefetch=loader_options.prefetch)
        job = Job(source, transform, job.device, job.cache, job.max_disk)
        self._follow(job, replace(config, batch_size=schedule.batch_size))
        self._base_schedule = schedule

    def _follow(self, job: Job, config: Config) -> None:
        """Switch to a changed job. Use a copy that still fits, as after a new crop size, but never wait for one."""
        try:
            readers = self._open_readers(job, config, prepare=False)
        except SpeedtuneError:
            readers = self._open_readers(job, without_a_copy(job, config.batch_size))
            logger.info(f"Your Dataset, its files or its DataLoader have changed. Going on with {readers.config}.")
        self.readers.give_way_to(readers)
        self._use(readers)

    def _begin_an_epoch(self) -> Position:
        """Advance to the next epoch. Call it only at the first batch, as frameworks make iterators they never use."""
        position, self._next = self._next, Position(self._next.epoch + 1)
        self._knows_its_epoch = True
        return position

    def _indices_of_a_pass(self) -> Iterator[list[Any]]:
        """Yield the next epoch's batches as indices, from its first batch even if a mid-epoch state was loaded."""
        position, self._latest = self._begin_an_epoch(), None
        reader = self.readers.take()
        self.readers.give_back(reader, finished=False)
        for tasks, _ in self._segments(reader, self._schedule(), position):
            yield from (task.indices.tolist() for task in tasks)

    def _pass(self) -> Generator[Any, None, None]:
        readers = self.readers
        position = self._latest = self._begin_an_epoch()
        with self._tally.opening():
            reader = readers.take()
        try:
            with closing(self._batches(reader, self._schedule(), position)) as batches:
                for batch in self._tally.counted(batches):
                    position.batch += 1
                    yield batch
            position.ended = True
        finally:
            readers.give_back(reader, finished=position.ended)

    def _batches(
        self, reader: Reader, schedule: Schedule, position: Position
    ) -> Generator[tuple[Any, int], None, None]:
        readers, skip = self.readers, position.batch
        for segment, last in self._tally.timed("plan", self._segments(reader, schedule, position)):
            tasks, skip, done = segment[skip:], max(0, skip - len(segment)), 0
            if readers.warm:
                tasks = readers.warm.onto(tasks, as_they_are=self._job.options.sets_own_batches)
            with closing(reader.epoch(tasks)) as batches:
                pending = islice(self._tally.timed("load", batches), len(tasks))
                for done, batch in enumerate(deliver(pending, readers.plan), 1):
                    # Mark the end before yielding, for callers that never ask past the last batch.
                    position.ended = last and done == len(tasks)
                    yield batch, len(tasks[done - 1].indices)
                if done < len(tasks) or next(batches, None) is not None:
                    position.ended = False
                    raise SpeedtuneError(f"{self.config.library} did not deliver the {len(tasks)} batches planned.")

    def _segments(self, reader: Reader, schedule: Schedule, position: Position) -> Iterator[tuple[list[Task], bool]]:
        loader_options = self._job.options
        if loader_options.order is None:
            yield schedule.tasks(position.epoch, reader.streams), True
            return
        if position.sampler is not None:
            restore_sampler(loader_options.order, position.sampler)
        position.sampler = sampler_state(loader_options.order)
        for number, (tasks, last) in enumerate(SamplerSchedule(loader_options, schedule).segments(position.epoch)):
            # All ranks load one rank's checkpoint, so with several ranks its digest cannot be compared.
            if not number and schedule.ranks == 1:
                if position.batch and position.order not in (None, order_digest(tasks)):
                    warnings.warn(
                        f"Your {type(loader_options.order).__name__} gave another order than before the checkpoint, "
                        "so the rest of this epoch differs. Restore its own random state before iterating.",
                        stacklevel=4,
                    )
                position.order = order_digest(tasks)
            yield tasks, last

    def set_epoch(self, epoch: int) -> None:
        """Set the next iteration's epoch, also on your own sampler. Without this, epochs count up by themselves.

        Args:
            epoch: The epoch, counted from 0. A position that was just loaded for this epoch is preserved.

        Raises:
            InputError: `epoch` is not a whole number of 0 or more.

        Example:
            >>> loader.set_epoch(3)
        """
        if whole("epoch", epoch, 0) != self._next.epoch:
            self._next = Position(int(epoch))
        self._latest, self._knows_its_epoch = None, True
        set_sampler_epoch(self._job.options.order, int(epoch))

    def state_dict(self) -> dict[str, Any]:
        """Return the loader's position for a checkpoint. This also works in mid-epoch.

        Returns:
            Plain values, which JSON or `torch.save` can store.

        Example:
            >>> torch.save({"model": model.state_dict(), "loader": loader.state_dict()}, "checkpoint.pt")
        """
        position = self._latest if self._latest and not self._latest.ended else self._next
        return {
            "version": STATE_VERSION,
            "epoch": position.epoch,
            "batch": position.batch,
            "seed": self._schedule().seed,
            "config": as_dict(self.config),
            "sampler": position.sampler or sampler_state(self._job.options.order),
            "order": position.order,
            **self._shape(),
            **({PARENTS_SHARDS: True} if self.readers.has_parents_shards else {}),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration resume from a state, with the setting and the batches of an uninterrupted run.

        Args:
            state: A value that `state_dict` returned.

        Raises:
            InputError: `state` is invalid, or is from mid-epoch with another sample count, rank count or `shuffle`.
            UnsupportedError: `state` is from mid-epoch, and its setting cannot be used here.

        Example:
            >>> loader.load_state_dict(torch.load("checkpoint.pt")["loader"])
        """
        position, config, seed = read_state(state, self.state_dict())
        for name, here in self._shape().items():
            if position.batch and state[name] != here:
                raise InputError(f"The state is from mid-epoch with {name}={state[name]}; this loader has {here}.")
        if config != self.config:
            self._switch_to(self._job, config, must=bool(position.batch))
        if position.batch and PARENTS_SHARDS not in state and self.readers.has_parents_shards:
            self._switch_to(self._job.updated(parent=False), config, must=True)  # The shards decide the order.
        if position.batch and PARENTS_SHARDS in state and not self.readers.has_parents_shards:
            raise InputError("The state is from mid-epoch on a Subset, and this loader reads other shards.")
        self._base_schedule, self._seeded = replace(self._base_schedule, seed=seed), True
        self._next, self._latest = position if position.batch else Position(position.epoch), None
        self._knows_its_epoch = True
        restore_sampler(self._job.options.order, position.sampler or [])

    def _switch_to(self, job: Job, config: Config, *, must: bool) -> None:
        try:
            readers = self._open_readers(job, config)
            if must and _is_sequential(config) != _is_sequential(readers.config):
                readers.close()
                raise UnsupportedError(f"Here that becomes {readers.config}, which shuffles in another way.")
        except (UnsupportedError, InputError) as error:
            if must:
                raise UnsupportedError(f"The state is from mid-epoch with {config}. {error}") from error
            warnings.warn(f"The state was saved with {config}. {error}. Going on with {self.config}.", stacklevel=3)
            return
        if readers.config != self.config:  # Otherwise the state only lacks a default.
            logger.info(f"Resuming with the checkpoint's setting, {readers.config}, in place of {self.config}.")
        self.readers.give_way_to(readers)
        self._use(readers)

    def _shape(self) -> dict[str, Any]:
        """Return the values that, with the config, decide which samples a position in an epoch refers to."""
        schedule = self._schedule()
        return {"count": schedule.count, "shuffle": schedule.shuffle, "ranks": schedule.ranks}

    def stats(self) -> Stats:
        """Return how many samples this loader has delivered so far, and how long its caller has waited for them.

        Returns:
            `samples`, `seconds`, `waiting_seconds`, and `stages`, which splits the waiting by its cause.

        Example:
            >>> stats = loader.stats()
            >>> print(f"{stats.waiting_seconds / stats.seconds:.0%} of the time went on waiting")
        """
        return self._tally.stats()

    def close(self) -> None:
        """End every iterator, stop the workers, and release the converted copy. Leaving a `with` block does the same.

        Example:
            >>> with best.loader() as loader:
            ...     images, labels = next(iter(loader))
        """
        self.readers.close()

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<speedtune loader: {self.config}>"


def _is_sequential(config: Config) -> bool:
    return get_library(config.library).format_for(config).sequential
