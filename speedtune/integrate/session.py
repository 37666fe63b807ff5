"""All the loaders of one process."""

import atexit
import math
import multiprocessing.util
import os
import time
import weakref
from collections.abc import Sized
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from torch.utils.data import IterableDataset, Subset

from speedtune.errors import SpeedtuneError, one_line
from speedtune.integrate.background import Forked
from speedtune.integrate.budget import Budget
from speedtune.integrate.messages import say
from speedtune.integrate.passes import LoaderState, Pass, arguments_of
from speedtune.integrate.samplers import settled_length
from speedtune.integrate.search import Search
from speedtune.integrate.settings import Settings
from speedtune.integrate.summary import say_summary
from speedtune.integrate.tuner import Tuner
from speedtune.system.launch import rank_and_world
from speedtune.system.signals import is_from_a_handler
from speedtune.system.units import counted

if TYPE_CHECKING:
    from speedtune.integrate.preparation import Preparation

_ALIKE = 1.25
"""The folds of one dataset differ in size by less than this."""
_MOST_ORPHANS = 3
"""Datasets that are kept ready although their loaders are gone, since those may be made anew."""
_STORING_SECONDS = 10.0


@dataclass
class _Known:
    tuner: Tuner
    kind: tuple[Any, ...]
    sizes: tuple[int, int]
    dataset: int
    """Its `id`, which only counts while `loader` is alive."""
    loader: "weakref.ref[Any]"


class Session:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.budget, self.pid = settings, Budget(settings), os.getpid()
        self.has_ended = False
        self._known: list[_Known] = []
        self._states: dict[int, LoaderState] = {}
        self._began: float | None = None
        self._storing: list[Forked[None]] = []
        # Unlike `atexit`, it also runs in a rank that was forked.
        self.end = multiprocessing.util.Finalize(None, self._end, exitpriority=20)

    @property
    def age(self) -> float:
        """Since its first pass began."""
        return time.perf_counter() - self._began if self._began else 0.0

    def state_of(self, loader: Any) -> LoaderState:
        if id(loader) not in self._states:
            self._states[id(loader)] = LoaderState()
            weakref.finalize(loader, self._states.pop, id(loader), None).atexit = False
        return self._states[id(loader)]

    def tuner_of(self, loader: Any) -> Tuner | None:
        """None for one that is too unlike torch's to be watched."""
        state = self.state_of(loader)
        if not (state.tuner or state.is_left_alone):
            try:
                arguments_of(loader)
                state.tuner = self._recognise(loader)
            except Exception as error:
                if is_from_a_handler(error):
                    raise
                state.is_left_alone = True
                say(f"a {type(loader).__name__} is left as it is ({one_line(error)}).", on_any_rank=True)
        return state.tuner

    def _recognise(self, loader: Any) -> Tuner:
        """A loader that is made anew each epoch or fold goes on where the last one of its kind left off."""
        kind, sizes = _kind_of(loader), _sizes_of(loader)
        alike = [
            known
            for known in reversed(self._known)
            if known.kind == kind
            and all(
                abs(math.log(one / other)) < math.log(_ALIKE) for one, other in zip(known.sizes, sizes, strict=True)
            )
        ]
        same_data = [known for known in alike if known.dataset == id(loader.dataset)]
        if known := next(iter(same_data + [each for each in alike if each.loader() is None]), None):
            self._known.remove(known)
            tuner = known.tuner
        else:
            tuner = Tuner(self, self._name_for(loader), alike[0].tuner.setting if alike else None)
        self._known.append(_Known(tuner, kind, sizes, id(loader.dataset), weakref.ref(loader)))
        orphans = [each.tuner for each in self._known if each.tuner.preparation and each.loader() is None]
        for orphan in orphans[:-_MOST_ORPHANS]:
            orphan.let_go()
        return tuner

    def _name_for(self, loader: Any) -> str:
        dataset = loader.dataset
        while type(dataset) is Subset:
            dataset = dataset.dataset
        name = type(dataset).__name__
        name += f" of {counted(len(loader.dataset), 'sample')}" if _has_length(loader.dataset) else ""
        namesakes = sum(known.tuner.name.partition(" (")[0] == name for known in self._known)
        return f"{name} (loader {namesakes + 1})" if namesakes else name

    def begin_pass(self, tuner: Tuner, loader: Any, began: float, *, is_in_place: bool) -> Pass:
        if self._began is None:
            self._began = began
            atexit.register(self.end)  # sooner than the finalisers that close its tables
        self._collect(0)
        return Pass(tuner, self.state_of(loader), arguments_of(loader), began, is_in_place=is_in_place)

    def workers_beside(self, tuner: Tuner, since: float) -> int:
        others = (known.tuner for known in self._known if known.tuner is not tuner)
        return sum(other.workers for other in others if other.last_delivery > since)

    def stop_idle_workers(self, tuner: Tuner) -> None:
        for state in list(self._states.values()):
            state.idle_pool = None if state.tuner is tuner else state.idle_pool

    def store(self, search: Search, preparation: "Preparation") -> None:
        from speedtune.integrate.records import store_search

        if rank_and_world()[0] == 0:
            self._storing.append(Forked(partial(store_search, search, preparation, self.settings)))

    def _collect(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        for storing in [each for each in self._storing if each.wait(end - time.monotonic())]:
            self._storing.remove(storing)
            try:
                storing.result()
            except SpeedtuneError as error:
                say(f"the result was not stored: {error}")

    def _end(self) -> None:
        self.has_ended = True
        tuners = sorted((known.tuner for known in self._known), key=lambda tuner: -tuner.tally.stats().seconds)
        for tuner in tuners:
            self.stop_idle_workers(tuner)
        say_summary(tuners, is_watching=self.settings.watch)
        for tuner in tuners:
            tuner.store()
        self._collect(_STORING_SECONDS)
        for storing in self._storing:
            storing.cancel()
            say("the result was not stored, since the store did not answer in time.")
        for tuner in tuners:
            tuner.let_go()


def _has_length(dataset: Any) -> bool:
    """A stream may have to be read to be counted."""
    try:
        return isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset) and len(dataset) >= 0
    except (TypeError, NotImplementedError):
        return False


def _sizes_of(loader: Any) -> tuple[int, int]:
    if not _has_length(loader.dataset):
        return 1, 1
    return len(loader.dataset) + 1, (settled_length(loader._index_sampler) or 0) + 4


def _kind_of(loader: Any) -> tuple[Any, ...]:
    dataset, datasets = loader.dataset, list[Any]()
    while dataset is not None and len(datasets) < 8:
        attributes = getattr(dataset, "__dict__", {})
        steps = getattr(attributes.get("transform"), "__dict__", {}).get("transforms")
        datasets.append((type(dataset).__qualname__, isinstance(steps, list) and list(map(type, steps))))
        dataset = attributes.get("dataset")
    collate = getattr(loader.collate_fn, "__qualname__", type(loader.collate_fn).__qualname__)
    samplers = [type(each).__qualname__ for each in (loader.sampler, loader.batch_sampler)]
    return type(loader), datasets, collate, samplers, loader.batch_size, loader.num_workers, loader.persistent_workers
