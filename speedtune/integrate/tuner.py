"""Tune one of the job's loaders: watch it, search when the job waits for it, and go on watching."""

import threading
import uuid
from time import perf_counter
from typing import TYPE_CHECKING, Any

from torch.utils.data import IterableDataset, IterDataPipe, MapDataPipe

from speedtune.config import Config
from speedtune.errors import SpeedtuneError, one_line
from speedtune.integrate.background import Forked, Waiting
from speedtune.integrate.changes import PATIENT, QUICK
from speedtune.integrate.messages import say
from speedtune.integrate.passes import Pass, Tally, starts_by_fork
from speedtune.integrate.search import Search, Trial
from speedtune.integrate.windows import LEAST_SECONDS, Meter, Step, Window
from speedtune.system.launch import rank_and_world
from speedtune.system.signals import is_from_a_handler
from speedtune.system.spot_checks import SpotCheck
from speedtune.system.units import show_rate

if TYPE_CHECKING:
    from speedtune.integrate.preparation import Preparation
    from speedtune.integrate.session import Session
    from speedtune.integrate.ways import Way

_WORTH_IT = 0.03
"""The share of the whole job's time that it must have spent waiting for a loader, such as a small validation set's."""
_STAYS_HIGH = 5.0
"""Seconds of more waiting after which it searches again. It doubles each time."""
_MORE_WAITING, _SLOWER = 1.5, 0.85
_MOST_UNUSED = 3
_IDLE_LOOKS = 0.002
"""The share of its time that a job which does not wait may spend on noting its dataset."""
_REPLAYED = ("webdataset.shardlists", "datasets.iterable_dataset")


class Tuner:
    def __init__(self, session: "Session", name: str, start: Config | None) -> None:
        """`start` is the setting of a loader like this one."""
        self._session, self.name, self.budget, self._start = session, name, session.budget, start
        self.setting: Config | None = None
        """The one that its passes are to use. None is the loader's own."""
        self.preparation: Preparation | None = None
        self.tally, self._meter = Tally(), Meter()
        self.search: Search | None = None
        """One that has yet to be stored."""
        self.before: Window | None = None
        self.after: Window | None = None
        self.saved, self.tuned_samples = 0.0, 0
        self.longest_wait = self.last_delivery = 0.0
        self.own_workers, self.own_prefetch, self.workers = 0, 2, 0
        self.has_given_up = False
        self._steps: Waiting[None] = self._run()
        self._current: Pass | None = None
        self._lock, self._owner = threading.RLock(), uuid.uuid4().hex
        self._is_advancing = self._changes_in_passes = False
        self._looks = SpotCheck()
        self._looks.share = _IDLE_LOOKS
        self._storing: Forked[None] | None = None
        self._carried, self._unused, self._window_began = 0.0, 0, 0.0

    # What its iterators ask and tell.

    def takes_over(self, loader: Any) -> bool:
        """Whether the loader gets a `TunedIterator`."""
        is_stream = isinstance(loader.dataset, IterableDataset)
        return not (self._session.settings.watch or self.has_given_up or is_stream or _why_not(loader))

    def setting_for(self, current: Pass) -> Config | None:
        if self.setting is None or self.preparation is None or not self.preparation.fits(current):
            return None
        way = self.way_for(self.setting)
        return self.setting if way and way.is_usable else None

    def way_for(self, setting: Config | None) -> "Way | None":
        return self.preparation.way_for(setting) if setting and self.preparation else None

    def begin_pass(self, current: Pass, *, is_continued: bool) -> None:
        self.own_workers, self.own_prefetch = current.workers, current.arguments.prefetch_factor or 2
        if not (is_continued or self._session.settings.watch or self.has_given_up):
            if self.preparation:
                current.changes.note(PATIENT)
            elif current.workers and (current.arguments.persistent_workers or self._looks.is_due):
                with self._looks.running():
                    current.changes.note(QUICK)
        if self.preparation and self.preparation.fits(current):
            self.preparation.check_files()
        self._meter.begin_pass()
        self._advance(current)
        self._meter.begin_pass()  # a window may have just begun

    def delivered(self, current: Pass, step: Step) -> None:
        step, self._carried = step._replace(waited=step.waited + self._carried), 0.0
        self.last_delivery, self.workers, preparation = perf_counter(), current.workers, self.preparation
        if current.setting is None:
            self.longest_wait = max(self.longest_wait, step.waited)
        elif self.before and preparation:
            self.saved += step.samples * self.before.waited_a_sample - step.waited
            self.tuned_samples += step.samples
            preparation.used()
        is_disturbed = (preparation and preparation.is_busy) or self._is_storing()
        if current.setting == self.setting and not is_disturbed:
            self._meter.add(step, current.workers, current.depth, current.length)
        else:
            self._meter.restart()
        self._advance(current)

    def ended(self, step: Step) -> None:
        """Stopping a pass's workers is a cost of the setting too."""
        self._carried += step.waited

    def changed_in_a_pass(self) -> None:
        """Of a loader with no workers. Ours would go on with what the dataset was."""
        if self.setting and self.setting.num_workers and not self._changes_in_passes:
            self._changes_in_passes = True
            self._say("its Dataset changes in the middle of an epoch, so it gets no workers.", on_any_rank=True)
            self._restart()

    def give_up(self, reason: str) -> None:
        if not self.has_given_up:
            self.has_given_up, self.search = True, None
            self._say(f"{reason}. Its own iterator goes on from the same batch.", on_any_rank=True)
            self._restart()
            self.release()

    # What a search asks.

    def measure(self, setting: Config | None, *, in_whole_passes: bool = True) -> Waiting[Window]:
        self._meter.restart(is_warm=setting == self.setting, in_whole_passes=in_whole_passes)
        self.setting, self._window_began = setting, perf_counter()
        while (window := self._meter.window) is None:
            yield
        if setting is None:
            self.before = window
        return window

    def kept_bytes(self, setting: Config) -> int:
        way = self.way_for(setting)
        return way.kept_bytes if way else 0

    def worker_counts(self, running: int) -> list[int]:
        """Those that may be tried."""
        current, own = self._pass, self.own_workers
        assert self.preparation is not None
        report = self.preparation.report
        may_move = report.is_stateless and current.settled_length and not self._changes_in_passes
        if current.is_in_place or report.needs_its_workers or not (own or may_move):
            return [own]
        in_flight = report.sample_bytes * (current.arguments.batch_size or 1) * self.own_prefetch
        most = self.budget.most_workers(running, self._session.workers_beside(self, self._window_began), in_flight)
        most = min(most, current.settled_length or current.own_depth)
        counts = {own, running, self.budget.cores, *(1 << power for power in range(most.bit_length()))}
        return sorted(count for count in counts if count <= max(own, most))

    @property
    def may_prefetch_more(self) -> bool:
        return self._pass.settled_length is not None and not self._pass.is_in_place

    # Its own course.

    @property
    def _pass(self) -> Pass:
        assert self._current is not None
        return self._current

    def _advance(self, current: Pass) -> None:
        with self._lock:
            if self._is_advancing or self._session.has_ended:
                return
            self._is_advancing, self._current = True, current
            try:
                self._keep_prepared()
                next(self._steps)
            except BaseException as error:
                if not isinstance(error, Exception) or is_from_a_handler(error):
                    self._restart()
                    self.release()
                    raise
                self.give_up(f"it cannot be read in another way: {one_line(error)}")
            finally:
                self._is_advancing, self._current = False, None

    def _restart(self) -> None:
        self.setting = self.after = None
        self._steps = self._run()

    def _keep_prepared(self) -> None:
        """The dataset may have been changed or replaced, and a spot check may have failed."""
        if (preparation := self.preparation) is None:
            return
        current = self._pass
        if current.batches == 1 and not preparation.fits(current) and current.changes.digest is not None:
            self._unused = 0 if preparation.was_used or self.setting is None else self._unused + 1
            if self._unused >= _MOST_UNUSED:
                raise SpeedtuneError("its Dataset changes in every epoch, sooner than it can be examined")
            if self.setting or self.search:
                self._start = self.setting if self.search is None else self.search.best.setting
                self._prepare()
                self._restart()
            else:
                self.release()
            return
        preparation.advance()
        if self.setting and not preparation.is_busy:
            way = self.way_for(self.setting)
            if way and way.alarm:
                raise SpeedtuneError(str(way.alarm))
            if way is None:
                self._say("its files have changed, so their copy is no longer used.")
                self._restart()

    def _prepare(self) -> None:
        from speedtune.integrate.preparation import Preparation

        current = self._pass
        if not current.workers or current.changes.was_too_slow:
            current.changes.note(PATIENT)
        if current.changes.was_too_slow:
            raise SpeedtuneError("its Dataset holds too much in memory to be checked for changes")
        if self.preparation:
            self.preparation.stop()
        self.preparation = Preparation(current, self._session.settings, self.budget, self._owner, self.preparation)

    def _run(self) -> Waiting[None]:
        patience = _STAYS_HIGH
        if self.preparation and self.before:
            window = self.before
        else:
            window = yield from self.measure(None, in_whole_passes=False)
        is_first = not self.preparation
        while True:
            if window.waits and not self.has_given_up:
                window = yield from self._once_it_matters(window)
            if window.waits and self._may_search():
                window = yield from self._search(window)
            elif is_first and not window.waits:
                self._say(
                    f"the job does not wait for it ({window.waiting:.0%} of the time), so there is nothing to tune."
                )
            before, is_first = window, False
            window = yield from self._until_waiting_rises(before, patience)
            patience *= 2
            again = "" if self._session.settings.watch or self.has_given_up else " Searching again."
            self._say(f"{_figures(window)}, from {_figures(before)}.{again}")

    def _once_it_matters(self, window: Window) -> Waiting[Window]:
        while window.waits and self.tally.stats().waiting_seconds < max(
            LEAST_SECONDS / 2, _WORTH_IT * self._session.age
        ):
            window = yield from self.measure(self.setting)
        return window

    def _may_search(self) -> bool:
        if self._session.settings.watch or self.has_given_up:
            return False
        current = self._pass
        if reason := _why_not(current.arguments) or (current.is_in_place and _why_not_in_place(current.arguments)):
            self.has_given_up = True
            self._say(f"the job waits for it, but it is left as it is: {reason}.")
        return not self.has_given_up

    def _search(self, window: Window) -> Waiting[Window]:
        while not self.preparation:
            changes = self._pass.changes
            if not self._pass.workers or changes.digest is not None or changes.was_too_slow:
                self._prepare()
            elif self._pass.batches or self._pass.arguments.persistent_workers:
                self._looks.reset()  # so that the next pass notes its dataset
            yield
        while self.preparation.is_busy:
            yield
        stored, is_again = self.preparation.stored, self.setting is not None
        start, is_final = (self._start, True) if self._start else (stored.winner, stored.is_final)
        self.search = search = Search(self, Trial(self.setting, window, "as it was"))
        yield from search.run(None if is_again else start, is_final=is_final)
        self._start, self.setting, self.after = None, search.best.setting, search.best.window
        if self.setting and self.before:
            self._say(f"{_figures(self.before)}; now {_figures(self.after)}, with {self.setting}.")
        else:
            self._say(f"nothing was faster than its own setting ({_figures(self.after)}).")
        self.store()
        self._drop_losers()
        return self.after

    def _drop_losers(self) -> None:
        assert self.preparation is not None
        winner = self.way_for(self.setting)
        for route in list(self.preparation.routes):
            if ("reuse" in route.options or route.layout != "source") and not (winner and winner.config == route):
                self.preparation.drop(route)

    def _until_waiting_rises(self, settled: Window, patience: float) -> Waiting[Window]:
        high: Window | None = None
        self.after = None
        while high is None or high.seconds < patience:
            window = yield from self.measure(self.setting)
            self.after = window + self.after if self.after else window
            is_slower = not settled.waits or window.rate < _SLOWER * settled.rate
            has_risen = window.waits and is_slower and window.waited_a_sample > _MORE_WAITING * settled.waited_a_sample
            high = (window + high if high else window) if has_risen else None
        return high

    def _say(self, text: str, *, on_any_rank: bool = False) -> None:
        say(f"{self.name}: {text}", on_any_rank=on_any_rank)

    # The store.

    def store(self) -> None:
        from speedtune.integrate.records import store_search

        search, self.search, preparation = self.search, None, self.preparation
        if search and preparation and search.own and len(search.trials) > 1 and rank_and_world()[0] == 0:
            self.wait_for_the_store(0)
            self._storing = Forked(lambda: store_search(search, preparation, self._session.settings))

    def _is_storing(self) -> bool:
        if self._storing and self._storing.is_done():
            self.wait_for_the_store(0)
        return self._storing is not None

    def wait_for_the_store(self, seconds: float) -> None:
        storing, self._storing = self._storing, None
        if storing:
            if not storing.wait(seconds):
                storing.cancel()
                self._say("its result was not stored, since the store did not answer in time.")
                return
            try:
                storing.result()
            except SpeedtuneError as error:
                self._say(f"its result was not stored: {error}")

    def let_go(self) -> None:
        """Its loader is gone. One like it starts from its setting."""
        self._start, self.search = self.setting, None
        self._restart()
        self.release()

    def release(self) -> None:
        """Let go of the dataset, and of what is kept of it."""
        preparation, self.preparation = self.preparation, None
        if preparation:
            preparation.close()
            for claim in (self._owner, f"{self._owner} copy"):
                self.budget.claim_disk(claim, 0)


def _figures(window: Window) -> str:
    return f"{show_rate(window.rate)} samples/s, waiting {window.waiting:.0%} of the time"


def _why_not(loader: Any) -> str | None:
    if isinstance(loader.dataset, IterDataPipe | MapDataPipe):
        return "it reads a DataPipe"
    if loader.num_workers and not loader.in_order:
        return "with in_order=False, its order depends on its own workers"
    if loader.multiprocessing_context is not None and not starts_by_fork(loader):
        return "it asks for workers that are not forked"
    return None


def _why_not_in_place(loader: Any) -> str | None:
    if loader.num_workers and loader.persistent_workers:
        return "its persistent workers have to stay as they are"
    if loader.num_workers and not starts_by_fork(loader):
        return "its workers are not forked"
    origin = (getattr(loader.dataset, "pipeline", None) or [loader.dataset])[0]
    if isinstance(loader.dataset, IterableDataset) and type(origin).__module__ not in _REPLAYED:
        return "examining an IterableDataset could use its samples up"
    return None
