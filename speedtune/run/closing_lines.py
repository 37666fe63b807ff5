"""Print the short summary at the end of a job."""

from collections.abc import Sequence

from speedtune.report.text_table import table
from speedtune.run.messages import say
from speedtune.run.settings import Settings
from speedtune.run.tuner import Tuner
from speedtune.run.windows import Window
from speedtune.system.units import counted, show_seconds

_MOST_LOADERS = 4
_LEAST_SHARE = 0.01
"""A loader is left out if it ran for less than this share of the time of the one that ran longest."""
_STAGES = {
    "plan": "the sampler",
    "start": "starting each epoch",
    "load": "loading, which `speedtune profile` breaks down",
}
_NOT_CALLS = ("hits", "misses", "stored")


def say_summary(tuners: Sequence[Tuner], settings: Settings) -> None:
    longest = sorted((each for each in tuners if each.tally.samples), key=lambda tuner: -tuner.tally.stats().seconds)
    for tuner in longest[:_MOST_LOADERS]:
        stats = tuner.tally.stats()
        if stats.seconds >= _LEAST_SHARE * longest[0].tally.stats().seconds:
            title = f"{tuner.name}: {counted(stats.samples, 'sample')} in {show_seconds(stats.seconds)}"
            say("\n".join([title, *table(_rows(tuner, settings))]))


def _rows(tuner: Tuner, settings: Settings) -> list[tuple[str, str]]:
    stats, search = tuner.tally.stats(), tuner.search
    after = Window(stats.samples, stats.waiting_seconds, stats.seconds - stats.waiting_seconds)
    if not (search and search.own and search.best):
        why = "only watched" if settings.watch else "every call checked" if settings.check else "too short to compare"
        rows = [("Rate", f"{after} ({why})")]
    elif search.best.setting == search.own.setting:
        rows = [("Rate", f"{after} (its own setting, since nothing beat it)")]
    else:
        before, after, setting = search.own.window, tuner.after or search.best.window, search.best.setting
        slower_steps = max(0.0, after.worked_a_sample - before.worked_a_sample)
        saved = stats.samples * (before.waited_a_sample - slower_steps) - stats.waiting_seconds
        is_changed = (setting.workers, setting.prefetch) != (tuner.shape.workers, tuner.shape.prefetch)
        workers = f", {counted(setting.workers, 'worker')}, prefetch {setting.prefetch}" if is_changed else ""
        rows = [
            ("Before", str(before)),
            ("After", f"{after}, with {setting}{workers}"),
            (
                "Saved" if saved >= 0 else "Lost",
                f"about {show_seconds(abs(saved))}, counting the time that tuning took",
            ),
        ]
    if calls := [f"{name} {count:,}" for name, count in sorted((+tuner.counts).items()) if name not in _NOT_CALLS]:
        rows.append(("Checked" if settings.check else "Faster", ", ".join(calls)))
    if lookups := tuner.counts["hits"] + tuner.counts["misses"]:
        rows.append(("Cache", f"{tuner.counts['hits']:,} hits in {lookups:,} lookups"))
    stage = _STAGES[max(_STAGES, key=stats.stages.__getitem__)]
    rest = f", and then {stage}" if after.waits else ""
    return [*rows, ("Slowest", stage if after.waiting > 0.5 else f"the training step{rest}")]
