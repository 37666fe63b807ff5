"""The normalised arguments of a `tune` call, and the checks that validate them."""

import warnings
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from speedtune.errors import InputError
from speedtune.identity.keys import key_of
from speedtune.identity.workload import Likeness, Workload
from speedtune.measure.limits import Limits
from speedtune.measure.training import Training
from speedtune.planning.describing import forbids_reuse
from speedtune.planning.job import Job
from speedtune.planning.space import Space
from speedtune.search.likeness import likeness_of
from speedtune.sources.base import SORTED
from speedtune.store.database import Store
from speedtune.store.record import Record
from speedtune.system.launch import ranks_on_this_node
from speedtune.system.log import logger
from speedtune.system.machine import usable_cores
from speedtune.system.units import whole

_DETECTION_BATCHES = (1, 2, 4)
_MOST_RANKS = 128


@dataclass(frozen=True)
class Request:
    """One validated call of `tune`, with the keys that identify its study and its result."""

    job: Job
    training: Training
    workload: Workload
    space: Space
    limits: Limits
    trials: int
    seed: int | None
    name: str | None
    fresh: bool
    arguments: dict[str, str]
    epochs: int | None
    timeout: float | None
    began: float
    """The call began at this `time.monotonic` time."""

    @property
    def cores(self) -> int:
        """Each rank may use this many cores."""
        return usable_cores(ranks=self.workload.ranks)

    @property
    def _choices(self) -> list[object]:
        options = self.job.options
        baseline = [options.num_workers, options.prefetch, options.persistent, options.pin_memory]
        choices = [self.space.key(), self.limits.key(), self.seed, self.name, self.epochs]
        return [*choices, *["no reuse"] * forbids_reuse(self.job), baseline]

    @property
    def study_key(self) -> str:
        """The study's key omits `trials` and `timeout`, so that asking for more resumes the same study."""
        return key_of([self.workload.key, *self._choices])

    @property
    def key(self) -> str:
        return key_of([self.study_key, self.trials, self.timeout])

    @property
    def search_key(self) -> str:
        """The search's key omits the workload, and the name, which may differ for each fold."""
        return key_of([*replace(self, name=None)._choices, self.trials, self.timeout])

    @cached_property
    def likeness(self) -> Likeness:
        return likeness_of(self.job, self.training)

    def alike_searches(self, store: Store) -> list[Record]:
        """Return the results of searches with the same arguments, for any workload."""
        key = self.search_key
        return [] if self.fresh else [record for record in store.each_result() if record.search_key == key]

    def stored_result(self, store: Store) -> Record | None:
        if exact := None if self.fresh else next(store.each_result(request_key=self.key), None):
            return exact
        wanted, same_name = (
            self.workload.to_json(),
            (each for each in self.alike_searches(store) if each.name == self.name),
        )
        return next((record for record in same_name if record.has_the_essentials(wanted, self.likeness)), None)


def ranks_of(given: object) -> int:
    ranks = ranks_on_this_node() if given is None else whole("ranks", given, 1)
    if ranks > _MOST_RANKS:
        raise InputError(f"ranks counts those on one node, and can be at most {_MOST_RANKS}, not {ranks:,}.")
    return ranks


def check_job(job: Job, training: Training, values: Space, ranks: int) -> None:
    check_step_time(training, values)
    if training.step is not None and (job.device.startswith("cuda") or torch.cuda.is_initialized()) and ranks > 1:
        raise InputError("A step holds one GPU's tensors, and cannot be copied to other ranks' GPUs. Pass model=.")
    training.check(job.source)
    if job.source.stand_in:
        logger.info(f"Using stand-in data: generated pixels, good for timing only. {job.source.stand_in}")
    if SORTED in job.source.notes:
        warnings.warn(SORTED, stacklevel=6)


def check_step_time(training: Training, values: Space) -> None:
    if training.step_time is not None and len(values.batch_size) > 1:
        raise InputError("step_time is seconds per batch, so it needs one batch size: add batch_size (--batch-size).")


def space_for(values: Space, job: Job, *, pinned: bool) -> Space:
    source = job.source
    own = source.loader_options.batch_size
    if own is not None and source.loader_options.sets_own_batches and pinned and values.batch_size != (own,):
        raise InputError("Your DataLoader makes its own batches, so batch_size cannot be searched.")
    if own is not None and ("batch_size" not in values.chosen or source.loader_options.sets_own_batches):
        return replace(values, batch_size=(own,))
    if "batch_size" not in values.chosen and not source.stacks:
        return replace(values, batch_size=_DETECTION_BATCHES)
    return values
