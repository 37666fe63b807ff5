"""The state of one loader's tuning. Its iterators report each batch here, and that moves the tuning on."""

import threading
import uuid
from time import perf_counter
from typing import TYPE_CHECKING, Any

from torch.utils.data import IterableDataset

from speedtune.config import Config
from speedtune.errors import SpeedtuneError, one_line
from speedtune.integrate import background
from speedtune.integrate.background import Waiting
from speedtune.integrate.changes import PATIENT, QUICK
from speedtune.integrate.limits import most_workers, why_not_tuned
from speedtune.integrate.messages import say
from speedtune.integrate.monitor import monitor
from speedtune.integrate.passes import Pass, Tally
from speedtune.integrate.savings import Savings
from speedtune.integrate.search import Search
from speedtune.integrate.windows import Meter, Step, Window
from speedtune.system.signals import is_from_a_handler

if TYPE_CHECKING:
    from speedtune.integrate.preparation import Preparation
    from speedtune.integrate.session import Session
    from speedtune.integrate.ways import Way

_MOST_UNUSED = 3
"""Preparations in a row that were outdated before they were of use."""
_FIRST_LOOKS, _IDLE_LOOKS, _BUSY_LOOKS = 0.5, 0.002, 0.15
"""Noting the dataset as passes begin may take these seconds, and this share of the time: before tuning, and in it."""
_MOST_REFUSED = 3
"""Passes in a row in which the dataset changed before another setting could start."""


class Tuner:
    def __init__(self, session: "Session", name: str, start: Config | None) -> None:
        self.session, self.name, self.may_change = session, name, not session.settings.watch
        self.start = start
        """A setting that has won for a loader like this one."""
        self.setting: Config | None = None
        """The one that its passes are to use. None is the loader's own."""
        self.preparation: Preparation | None = None
        self.search: Search | None = None
        """One that has yet to be stored."""
        self.before: Window | None = None
        self.after: Window | None = None
        self.tally, self.savings = Tally(), Savings()
        self.longest_wait, self.last_delivery, self.workers, self.has_persistent_workers = 0.0, 0.0, 0, False
        self._meter, self._steps = Meter(), monitor(self)
        self._looked, self._needs_a_look = 0.0, False
        self._refused: list[int] = []
        self._passes = 0
        self._current: Pass | None = None
        self._lock, self._owner = threading.RLock(), uuid.uuid4().hex
        self._changes_in_passes = False
        self._carried, self._unused, self._window_began = 0.0, 0, 0.0

    def takes_over(self, loader: Any) -> bool:
        """Whether the loader gets a `TunedIterator`."""
        return self.may_change and not (isinstance(loader.dataset, IterableDataset) or why_not_tuned(loader))

    def setting_for(self, current: Pass) -> Config | None:
        if self.setting is None or self.preparation is None or not self.preparation.fits(current):
            return None
        way = self.way_for(self.setting)
        return self.setting if way and way.is_usable else None

    def way_for(self, setting: Config | None) -> "Way | None":
        return self.preparation.way_for(setting) if setting and self.preparation else None

    def begin_pass(self, current: Pass) -> None:
        self._passes, self.has_persistent_workers = self._passes + 1, current.arguments.persistent_workers
        if self.may_change and not current.is_continued:
            self._note_the_dataset(current)
        if self.preparation and self.preparation.fits(current):
            self.preparation.begin_pass(current)
        self._meter.begin_pass()
        self._advance(current)
        self._meter.begin_pass()  # of a window that has just begun

    def _note_the_dataset(self, current: Pass) -> None:
        began, age = perf_counter(), self.session.age
        if self.preparation or self._needs_a_look:
            if self._looked > PATIENT + _BUSY_LOOKS * age:
                self.give_up("its epochs are too short to look for changes in the Dataset before each")
                return
            current.changes.note(PATIENT)
        elif current.workers and (
            current.arguments.persistent_workers or self._looked < _FIRST_LOOKS + _IDLE_LOOKS * age
        ):
            current.changes.note(QUICK)
        self._looked += perf_counter() - began

    def delivered(self, current: Pass, step: Step) -> None:
        step, self._carried = step._replace(waited=step.waited + self._carried), 0.0
        self.last_delivery, self.workers, preparation = perf_counter(), current.workers, self.preparation
        if current.setting is None:
            self.longest_wait = max(self.longest_wait, step.waited)
        elif self.before and preparation:
            preparation.used()
        is_disturbed = (preparation and preparation.is_busy) or background.is_running()
        if self.before:
            is_searching = bool(is_disturbed or self.search)
            self.savings.add(step, self.before, is_tuned=current.setting is not None, is_searching=is_searching)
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
            self.say("its Dataset changes in the middle of an epoch, so it gets no workers.", on_any_rank=True)
            self._restart()

    def refused(self, current: Pass, running: Config | None) -> None:
        """The dataset is no longer as the pass is to show it, so no workers can be started for it."""
        if self._refused[-1:] == [self._passes] or not self.may_change:
            return
        self._refused.append(self._passes)
        if current.workers and current.arguments.persistent_workers:
            reason = "its Dataset has changed since its persistent workers started, which do not see that"
            if running is None:
                self.give_up(reason)
            else:
                self.say(f"{reason}. It stays with {running}.", on_any_rank=True)
                self.store()
                self.may_change, self.setting, self._steps = False, running, monitor(self)
        elif self._refused[-_MOST_REFUSED:] == list(range(self._passes - _MOST_REFUSED + 1, self._passes + 1)):
            self.give_up("its Dataset changes in the middle of every epoch")
        elif len(self._refused) == 1:
            self.say("its Dataset has changed during this epoch, so another setting has to wait for the next.")

    def give_up(self, reason: str) -> None:
        if self.may_change or self.preparation:
            self.may_change = False
            self.say(f"{reason.rstrip('.')}. Its own iterator goes on from the same batch.", on_any_rank=True)
            self.let_go()

    def let_go(self) -> None:
        self._restart()
        self.release()

    def release(self) -> None:
        """The dataset, and all that is kept of it."""
        self.session.stop_idle_workers(self)
        preparation, self.preparation = self.preparation, None
        if preparation:
            preparation.close()
        self.session.budget.release(self._owner)

    def say(self, text: str, *, on_any_rank: bool = False) -> None:
        say(f"{self.name}: {text}", on_any_rank=on_any_rank)

    def store(self) -> None:
        search, self.search = self.search, None
        if search and self.preparation and search.own and len(search.trials) > 1:
            self.session.store(search, self.preparation)

    @property
    def current(self) -> Pass:
        """For the monitor and the search, which run within one of its calls."""
        assert self._current is not None
        return self._current

    def measure(self, setting: Config | None, *, in_whole_passes: bool = True) -> Waiting[Window]:
        self._meter.restart(is_warm=setting == self.setting, in_whole_passes=in_whole_passes)
        self.setting, self._window_began = setting, perf_counter()
        while (window := self._meter.window) is None:
            yield
        if setting is None:
            self.before = window
        return window

    def prepared(self) -> Waiting["Preparation"]:
        while not self.preparation:
            current = self.current
            is_noted = not current.arguments.num_workers or current.changes.digest or current.changes.was_too_slow
            if current.batches and is_noted:
                self._prepare()
            self._needs_a_look = not self.preparation
            yield
        while self.preparation.is_busy:
            yield
        return self.preparation

    def worker_counts(self, running: int) -> list[int]:
        """Those that may be tried."""
        assert self.preparation is not None
        arguments, report, budget = self.current.arguments, self.preparation.report, self.session.budget
        if (most := most_workers(self.current, report)) is None or self._changes_in_passes:
            return [arguments.num_workers]
        in_flight = report.sample_bytes * (arguments.batch_size or 1) * (arguments.prefetch_factor or 2)
        most = min(most, budget.most_workers(running, self.session.workers_beside(self, self._window_began), in_flight))
        counts = {running, budget.cores, *(1 << power for power in range(most.bit_length()))}
        return sorted({arguments.num_workers, *(count for count in counts if count <= most)})

    def _advance(self, current: Pass) -> None:
        with self._lock:
            if self._current or self.session.has_ended:
                return
            self._current = current
            try:
                self._keep_prepared()
                next(self._steps)
                self.way_for(self.setting)  # opened here, where a fault is caught
            except BaseException as error:
                if not isinstance(error, Exception) or is_from_a_handler(error):
                    self.let_go()
                    raise
                self.give_up(f"it cannot be read in another way: {one_line(error)}")
            finally:
                self._current = None

    def _restart(self) -> None:
        self.start = (self.search.best.setting if self.search else self.setting) or self.start
        self.setting = self.after = self.search = None
        self._steps = monitor(self)

    def _keep_prepared(self) -> None:
        """The dataset may have been changed or replaced, and a spot check may have failed."""
        if (preparation := self.preparation) is None:
            return
        if self.current.batches == 1 and not preparation.fits(self.current):
            self._unused = 0 if preparation.was_used else self._unused + 1
            if self._unused >= _MOST_UNUSED:
                raise SpeedtuneError("its Dataset changes in every epoch, sooner than it can be examined")
            self._prepare() if self.setting or self.search or preparation.is_busy else self.let_go()
            return
        preparation.advance()
        if self.setting and not preparation.is_busy:
            if (way := self.way_for(self.setting)) is None:
                self._restart()
            elif way.alarm:
                raise SpeedtuneError(str(way.alarm))

    def _prepare(self) -> None:
        from speedtune.integrate.preparation import Preparation

        current, changes = self.current, self.current.changes
        if not (current.arguments.num_workers and changes.digest) and not current.is_continued:
            changes.note(PATIENT)
        if not changes.digest:
            raise SpeedtuneError("its Dataset holds too much in memory to be checked for changes")
        self.preparation = Preparation(
            current, self.session.settings, self.session.budget, self._owner, self.preparation
        )
