"""When to search: once the job waits for a loader, and again whenever its waiting rises and stays high."""

from typing import TYPE_CHECKING

from speedtune.integrate.background import Waiting
from speedtune.integrate.limits import why_not_in_place, why_not_tuned
from speedtune.integrate.search import Search, Trial
from speedtune.integrate.windows import LEAST_SECONDS, Window

if TYPE_CHECKING:
    from speedtune.integrate.tuner import Tuner

_WORTH_IT = 0.03
"""The share of the whole job's time that must have gone on waiting for a loader, such as a small validation set's."""
_STAYS_HIGH = 5.0
"""Seconds of more waiting after which it searches again. It doubles each time."""
_MORE_WAITING, _SLOWER = 1.5, 0.85


def monitor(tuner: "Tuner") -> Waiting[None]:
    """It never ends."""
    is_first, patience = tuner.before is None, _STAYS_HIGH
    window = (tuner.may_change and tuner.before) or (yield from tuner.measure(tuner.setting, in_whole_passes=False))
    while True:
        while window.waits and tuner.may_change and not _matters(tuner):
            window = yield from tuner.measure(tuner.setting)
        if window.waits and may_search(tuner):
            window = yield from _search(tuner, window)
        elif is_first and not window.waits and tuner.may_change:
            tuner.say(f"the job does not wait for it ({window.waiting:.0%} of the time), so there is nothing to tune.")
        settled, is_first = window, False
        window = yield from _until_waiting_rises(tuner, settled, patience)
        patience *= 2
        tuner.say(f"it has slowed to {window}, from {settled}.{' Searching again.' * tuner.may_change}")


def _matters(tuner: "Tuner") -> bool:
    return tuner.tally.stats().waiting_seconds >= max(LEAST_SECONDS / 2, _WORTH_IT * tuner.session.age)


def may_search(tuner: "Tuner") -> bool:
    arguments, is_in_place = tuner.current.arguments, tuner.current.is_in_place
    if tuner.may_change and (reason := why_not_tuned(arguments) or (is_in_place and why_not_in_place(arguments))):
        tuner.may_change = False
        tuner.say(f"the job waits for it, but it is left as it is: {reason}.")
    return tuner.may_change


def _search(tuner: "Tuner", window: Window) -> Waiting[Window]:
    stored = (yield from tuner.prepared()).stored
    tuner.search = search = Search(tuner, Trial(tuner.setting, window, "as it was"))
    start, is_final = (tuner.start, True) if tuner.start else (stored.winner, stored.is_final)
    yield from search.run(start, is_final=is_final)
    tuner.start, tuner.setting, tuner.after = None, search.best.setting, search.best.window
    if tuner.setting:
        tuner.say(f"from {tuner.before}, to {tuner.after}, with {tuner.setting}.")
    else:
        tuner.say(f"nothing was faster than its own setting ({tuner.after}).")
    tuner.store()
    assert tuner.preparation is not None
    tuner.preparation.keep_only(tuner.setting)
    if tuner.setting is None:
        tuner.release()
    return tuner.after


def _until_waiting_rises(tuner: "Tuner", settled: Window, patience: float) -> Waiting[Window]:
    since: Window | None = None
    high: Window | None = None
    while high is None or high.seconds < patience:
        window = yield from tuner.measure(tuner.setting)
        tuner.after = since = window + since
        is_slower = not settled.waits or window.rate < _SLOWER * settled.rate
        has_risen = window.waits and is_slower and window.waited_a_sample > _MORE_WAITING * settled.waited_a_sample
        high = window + high if has_risen else None
    return high
