"""All the loaders of one process, and what they share."""

import multiprocessing.util
import os
import subprocess
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import FunctionType
from typing import Any

from torch.utils.data import Subset

from speedtune.adapters import patches
from speedtune.cache.opening import notice
from speedtune.engines.kit import is_exact_here
from speedtune.errors import one_line
from speedtune.fetching.link import Link
from speedtune.run import storing
from speedtune.run.account import idle_core_seconds
from speedtune.run.closing_lines import say_summary
from speedtune.run.epochs import Epoch, LoaderState
from speedtune.run.exec_python import note_a_loader
from speedtune.run.hooks import Shape
from speedtune.run.joining import Linked
from speedtune.run.messages import say
from speedtune.run.resources import Resources
from speedtune.run.settings import Settings
from speedtune.run.stragglers import RankWaits
from speedtune.run.tuner import Tuner
from speedtune.system.children import start_helper
from speedtune.system.launch import rank_and_world, ranks_on_this_node
from speedtune.system.signals import is_from_a_handler
from speedtune.system.torch_internals import has_stock_iterator

_STORING_SECONDS = 15.0


@dataclass
class _Known:
    tuner: Tuner
    kind: tuple[Any, ...]
    dataset: int
    """The dataset's `id` is only valid while `loader` is alive."""
    loader: "weakref.ref[Any]"


class Session:
    """The state of a process's loaders. It begins with the first loader, and ends with `disable` or the process."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.pid = settings, os.getpid()
        self.differences: set[str] = set()
        self._resources, self._has_ended, self._has_failed = Resources(settings), False, False
        self._has_stored, self._idle = settings.profile, idle_core_seconds()
        note_a_loader()
        self._known: list[_Known] = []
        self._states: dict[int, LoaderState] = {}
        self._storing: list[subprocess.Popen[bytes]] = []
        # Unlike `atexit`, it also runs in a rank that was forked.
        self.end = multiprocessing.util.Finalize(None, self._end, exitpriority=20)

    def state_of(self, loader: Any) -> LoaderState:
        if id(loader) not in self._states:
            self._states[id(loader)] = LoaderState()
            weakref.finalize(loader, self._states.pop, id(loader), None).atexit = False
        return self._states[id(loader)]

    def workers_for(self, loader: Any) -> tuple[int, int] | None:
        """Return the workers and prefetch for the loader's next epoch, or None to leave them unchanged."""
        tuner = self.state_of(loader).tuner if self.settings.tune_workers else None
        return (tuner.setting.workers, tuner.setting.prefetch) if tuner and tuner.may_change_workers else None

    def begin(self, loader: Any, shape: Shape, collate: Any, began: float) -> tuple[Epoch | None, Callable[..., Any]]:
        """Return the record of a new iterator's first epoch, and the `collate_fn` that it is to use."""
        try:
            return (None, collate) if self._has_ended else self._begin(loader, shape, collate, began)
        except Exception as error:
            if is_from_a_handler(error):
                raise
            if not self._has_failed:
                say(f"a {type(loader).__name__} is left as it is ({one_line(error)}).", on_any_rank=True)
            self._has_failed = True
            return None, collate

    def _begin(self, loader: Any, shape: Shape, collate: Any, began: float) -> tuple[Epoch, Callable[..., Any]]:
        state = self.state_of(loader)
        is_edited = state.tuner and not state.tuner.may_change_workers and state.tuner.shape != shape
        if state.tuner is None or is_edited:
            state.tuner = self._recognise(loader, shape)
        tuner, resources = state.tuner, self._resources
        if self.settings.watch:
            return Epoch(tuner, state, shape, None, began), collate
        patches.find()  # Forked workers then need not import anything.
        if resources.cache:
            patches.adopt(loader.dataset, collate)
        tuner.switches.can_expand = resources.load_kit()
        tuner.switches.off = " ".join(self.differences).encode()
        arena = resources.arena(shape.workers) if shape.workers else None
        report, rules = partial(self._report, tuner), (is_exact_here(), self.settings.check, self.settings.tolerance)
        link = Link(tuner.switches, resources.cache, arena, shape.pins, report, *rules)
        link.observe, link.profiles = tuner.costs.add, self.settings.profile
        if self.settings.profile:
            state.after_each = partial(self._end_if_profiled, tuner)
        return Epoch(tuner, state, shape, arena, began), Linked(collate, link)

    def _recognise(self, loader: Any, shape: Shape) -> Tuner:
        """Find or make a tuner. A loader that is rebuilt for each epoch or fold resumes the last tuner of its kind."""
        kind, dataset = (_kind_of(loader), shape), id(loader.dataset)
        alike = [known for known in reversed(self._known) if known.kind == kind]
        same_data = [known for known in alike if known.dataset == dataset]
        if known := next(iter(same_data + [each for each in alike if each.loader() is None]), None):
            known.dataset, known.loader = dataset, weakref.ref(loader)
            return known.tuner
        rank_waits = RankWaits(self.settings.cache_dir, name := self._name_for(loader.dataset), self._resources.closing)
        tuner = Tuner(name, shape, self.settings, self._store, rank_waits)
        # A stream splits itself among its workers, and a `StatefulDataLoader` saves a state for each.
        is_plain = has_stock_iterator(loader) and not hasattr(type(loader), "state_dict")
        tuner.may_change_workers = self.settings.tune_workers and is_plain and not shape.is_stream
        self._known.append(_Known(tuner, kind, dataset, weakref.ref(loader)))
        return tuner

    def _name_for(self, dataset: Any) -> str:
        while type(dataset) is Subset:
            dataset = dataset.dataset
        name = type(dataset).__name__
        namesakes = sum(known.tuner.name.partition(" (")[0] == name for known in self._known)
        return f"{name} (loader {namesakes + 1})" if namesakes else name

    def _report(self, tuner: Tuner, counts: Counter[str], differences: list[str]) -> None:
        if counts["stored"] and not self._has_stored and (calls := self._resources.cache):
            self._has_stored = True
            say(notice(calls, "--no-reuse"))
        tuner.counts.update(counts)
        for feature in set(differences) - self.differences:
            self.differences.add(feature)
            say(
                f"{feature} differed from its library, which does it from now on. Please report this.", on_any_rank=True
            )
            for known in self._known:
                known.tuner.switches.off = " ".join(self.differences).encode()

    def _store(self, tuner: Tuner) -> None:
        self._idle = self._idle if self._has_ended or len(self._known) > 1 else idle_core_seconds()
        if rank_and_world()[0] or not (tuner.search and tuner.search.own):
            return
        try:
            helper = start_helper("speedtune.run.storing", stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            assert helper.stdin is not None
            with helper.stdin as pipe:
                pipe.write(storing.describe(tuner, self.settings, ranks_on_this_node()))
            helper.stdin = None
            self._storing.append(helper)
        except OSError as error:
            say(f"the result was not stored: {error}")

    def _end_if_profiled(self, tuner: Tuner) -> None:
        from speedtune.run import script_profile

        if script_profile.has_enough(tuner):
            script_profile.end_the_script(self.end)

    def _end(self) -> None:
        self._has_ended = True
        for state in list(self._states.values()) or [LoaderState()]:
            state.consumer.stop()
        tuners = [known.tuner for known in self._known]
        for tuner in tuners:
            if tuner.is_searching:
                self._store(tuner)
            tuner.stop()
        if self.settings.profile:
            from speedtune.run import script_profile

            script_profile.print_profile(tuners)
        else:
            say_summary(tuners, self.settings, self._idle)
        self._resources.release()
        for helper in self._storing:
            try:
                if message := helper.communicate(timeout=_STORING_SECONDS)[0].decode(errors="replace").strip():
                    say(f"the result was not stored: {message}")
            except subprocess.TimeoutExpired:
                helper.kill()
                helper.communicate()
                say("the result was not stored, since the store did not answer in time.")


def _kind_of(loader: Any) -> tuple[Any, ...]:
    """Describe a loader by types alone, so that none of the user's code runs."""
    dataset, datasets = loader.dataset, list[Any]()
    while dataset is not None and len(datasets) < 8:
        steps = _attributes(_attributes(dataset).get("transform")).get("transforms")
        datasets.append((type(dataset).__qualname__, type(steps) is list and list(map(type, steps))))
        dataset = _attributes(dataset).get("dataset")
    collate = loader.collate_fn if type(loader.collate_fn) is FunctionType else type(loader.collate_fn)
    return type(loader), datasets, collate.__qualname__, type(loader.sampler), type(loader.batch_sampler)


def _attributes(value: Any) -> dict[str, Any]:
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
