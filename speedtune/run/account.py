"""Work out what a job's loaders gained, what still holds them back, and what to try next."""

import functools
import operator
import os
import sys
import time
from contextlib import suppress

import psutil

from speedtune.fastpath.reasons import HINTS, Reason
from speedtune.fastpath.tracing import COLLATION, DECODING, KERNELS
from speedtune.run.settings import Settings
from speedtune.run.tuner import Tuner
from speedtune.run.windows import WAITS, Window, longest_usual
from speedtune.store.runs import Cost
from speedtune.system.launch import ranks_on_this_node
from speedtune.system.machine import allowed_cpus, usable_cores
from speedtune.system.units import counted, show_seconds

Row = tuple[str, str]

_CHANGED_STEP = 0.15
"""A smaller difference in the step's own time cannot be told from noise."""
_WORTH_TRYING, _WORKERS_A_CORE = 1.15, 4
_HARMLESS = ("unsupported", "too-cheap")
_RARE = 0.05
"""A reason is not worth acting on if it holds for under this share of the calls that were faster."""
_FOR_A_CALL = {
    COLLATION: "Return fewer bytes, such as uint8 images, and convert them on the GPU",
    KERNELS: "Give the job more cores, or use smaller crops or fewer augmentations",
}


def idle_core_seconds() -> tuple[float, float]:
    """Return the time now, and for how long this process's cores have been idle in all."""
    with suppress(OSError, IndexError):
        times = psutil.cpu_times(percpu=True)
        return time.monotonic(), sum(times[cpu].idle + getattr(times[cpu], "iowait", 0.0) for cpu in allowed_cpus())
    return time.monotonic(), 0.0


def whole_of(tuner: Tuner) -> Window:
    stats = tuner.tally.stats()
    return Window(stats.samples, stats.waiting_seconds, stats.seconds - stats.waiting_seconds, tuner.starting)


def gain_rows(tuner: Tuner, settings: Settings) -> list[Row]:
    search, whole = tuner.compared, whole_of(tuner)
    if not (search and search.own and search.best):
        why = "only watched" if settings.watch else "every call checked" if settings.check else "too short to compare"
        return [("Rate", f"{whole}, over all its epochs ({why})")]
    setting = search.best.setting
    is_changed = (setting.workers, setting.prefetch) != (tuner.shape.workers, tuner.shape.prefetch)
    if not (is_changed or +tuner.counts):  # Any difference between the windows is noise.
        return [("Rate", f"{whole}, over all its epochs (nothing was sped up)")]
    if setting == search.own.setting and not tuner.is_searching:
        return [("Rate", f"{whole}, over all its epochs (its own setting, since nothing beat it)")]
    (before, after), saved = before_and_after(tuner), seconds_saved(tuner)
    workers = f", {counted(setting.workers, 'worker')}, prefetch {setting.prefetch}" if is_changed else ""
    stretch = f"{'the last ' * bool(tuner.after)}{show_seconds(after.seconds)}"
    rough = "; rough, since the search did not finish" * tuner.is_searching
    spent = f"{abs(saved):.0f} s" if 100 <= abs(saved) < 600 else show_seconds(abs(saved))
    total = "Saved" if saved >= 0 else "Lost", f"about {spent}, counting the time of tuning{rough}"
    if sum(_stalls(tuner)) >= WAITS * whole.seconds:
        return [("Rate", f"{whole}, over all its epochs (it stalls, so short windows would mislead)"), total]
    return [
        ("Before", f"{before}, in {show_seconds(before.seconds)} with {search.own.setting}"),
        ("After", f"{after}, in {stretch} with {setting}{workers}"),
        total,
    ]


def before_and_after(tuner: Tuner) -> tuple[Window, Window]:
    before, best = _in_the_search(tuner)
    return before, tuner.after or best


def _in_the_search(tuner: Tuner) -> tuple[Window, Window]:
    """Return the sums of the search's windows with the loader's own setting, and with the best."""
    search = tuner.compared
    assert search and search.own and search.best
    own, best = (
        functools.reduce(operator.add, [trial.window for trial in search.trials if trial.setting == side.setting])
        for side in (search.own, search.best)
    )
    return own, best


def _stalls(tuner: Tuner) -> list[float]:
    """Return the waits that were far longer than the library's own calls take for a batch."""
    if not (tuner.long_waits and tuner.compared):
        return []
    before, batch = _in_the_search(tuner)[0], whole_of(tuner).samples / tuner.costs.batches
    usual = (before.seconds - before.stalled) / before.samples * batch * max(1, tuner.shape.workers)
    return [seconds for seconds in tuner.long_waits if seconds > longest_usual(usual)]


def seconds_saved(tuner: Tuner) -> float:
    """Return the waiting that the library's own calls would have had, less the waiting that there was.

    Starting and ending an epoch is taken to cost the same both ways, and so is a stall. A clear change in the step's
    own time counts too, once the search has finished.
    """
    (before, best), whole = _in_the_search(tuner), whole_of(tuner)
    loading = max(0.0, before.waited - before.starting - before.stalled) / before.samples
    saved = whole.samples * loading - (whole.waited - whole.starting - sum(_stalls(tuner)))
    quicker = before.worked_a_sample - best.worked_a_sample
    is_clear = not tuner.is_searching and abs(quicker) > _CHANGED_STEP * max(before.worked_a_sample, 1 / best.rate)
    return saved + whole.samples * quicker * is_clear


def next_rows(tuner: Tuner, settings: Settings, since: tuple[float, float]) -> list[Row]:
    """Return the largest cost that is left, and one thing to try. `since` is an earlier `idle_core_seconds`."""
    window, whole = tuner.after or whole_of(tuner), whole_of(tuner)
    seconds, rank = tuner.rank_waits.for_others() or (0.0, 0)
    if (share := seconds / whole.seconds) >= max(WAITS, window.waiting):
        slowest = f"other ranks' data, most often rank {rank}'s, which held up {share:.0%} of the time"
        return [("Slowest", slowest), ("Try", "A deeper prefetch_factor or more workers, to even out the slow batches")]
    if (stalled := sum(stalls := _stalls(tuner))) > max(whole.waited / 2, WAITS * whole.seconds):
        slowest = f"{counted(len(stalls), 'stall')} of up to {show_seconds(max(stalls))}"
        return [
            ("Slowest", f"{slowest}, {stalled / whole.seconds:.0%} of the time"),
            ("Try", "Look for a sleep, a retry or a slow file in the dataset, as at the end of a stream or a shard"),
        ]
    if not window.waits:
        return [("Slowest", "the training step, so a faster loader would gain little")]
    if window.starting > window.waited / 2 and tuner.shape.workers and not tuner.shape.is_persistent:
        cure = "persistent_workers=True, which changes the random draws"
        return [
            ("Slowest", f"starting and ending epochs, {window.starting / window.seconds:.0%} of the time"),
            ("Try", cure),
        ]
    if (planning := tuner.tally.stages["plan"]) > whole.waited / 2:
        return [("Slowest", f"the sampler, {planning / whole.seconds:.0%} of the time"), ("Try", "A cheaper sampler")]
    cost, share = _largest(tuner)
    slowest = f"{place(cost['name'], cost['where'])}, {share:.0%} of a sample's time" if cost else "loading"
    slowest = slowest if window.waiting > 0.5 else f"the training step, and then {slowest}"
    return [("Slowest", slowest), ("Try", _more_workers(tuner, settings, window, since) or _cure(tuner, cost))]


def place(name: str, where: str) -> str:
    return f"{name} ({where})" if where else name


def _largest(tuner: Tuner) -> tuple[Cost | None, float]:
    is_fast, costs = (tuner.search.best or tuner).setting.is_fast if tuner.search else True, tuner.costs.table()
    times = [(each["after"] if is_fast else each["before"]) or 0.0 for each in costs]
    return (costs[times.index(max(times))], max(times) / sum(times)) if any(times) else (None, 0.0)


def _more_workers(tuner: Tuner, settings: Settings, window: Window, since: tuple[float, float]) -> str | None:
    """Suggest the workers that the idle cores could run, unless the step would then gain little."""
    now, ranks, workers = idle_core_seconds(), ranks_on_this_node(), tuner.setting.workers
    cores, busy = usable_cores(ranks=ranks), max(0.1, tuner.costs.busy(is_fast=tuner.setting.is_fast))
    idle = (now[1] - since[1]) / (now[0] - since[0]) * min(1.0, cores / len(allowed_cpus()))
    loading = window.seconds * workers if workers else window.waited
    needed = -int(-loading // max(window.worked, 1e-9))
    count = min(needed, _WORKERS_A_CORE * cores, max(1, workers) + int(idle / busy + 0.25))
    gain = window.seconds / max(window.worked + window.starting, loading / max(1, count))
    if settings.tune_workers or count <= workers or gain < _WORTH_TRYING or idle < 0.5:
        return None
    search = "" if tuner.shape.is_stream else ", or --tune-workers"
    why = f"{'the workers are saturated and ' * bool(workers)}cores are idle"
    return f"num_workers={count}{search}, for about {gain:.1f}x: {why}. That changes the random draws"


def _cure(tuner: Tuner, cost: Cost | None) -> str:
    if cost is None:
        return "`speedtune profile` with your script, which breaks the loading down"
    if cost["name"] in _FOR_A_CALL:
        return _FOR_A_CALL[cost["name"]]
    if (reason := main_reason(tuner)) and reason[0].where == cost["where"] and reason[0].name != "first-pass":
        return HINTS[reason[0].name]
    if cost["hits"]:
        return "That is mostly read from the cache already, so use smaller samples or give the job more cores"
    if cost["name"] == DECODING:
        return "Store smaller files, keep them on a faster disk, or give the job more cores"
    return "Make that cheaper, do it once beforehand or on the GPU, or give the job more cores"


def main_reason(tuner: Tuner) -> tuple[Reason, int] | None:
    """Return our own error if there was one, or else the commonest reason that the user could act on."""
    found = [pair for pair in tuner.costs.reasons.most_common() if pair[0].name not in _HARMLESS]
    common = [(each, count) for each, count in found if count > _RARE * tuner.counts[each.call.partition(" ")[0]]]
    return next((pair for pair in found if pair[0].name == "our-error"), common[0] if common else None)


def script_name() -> str:
    return os.path.basename(sys.argv[0]) if sys.argv and sys.argv[0].endswith(".py") else "a job"
