"""The few lines that end a job."""

from collections.abc import Sequence

from speedtune.integrate.messages import say
from speedtune.integrate.tuner import Tuner
from speedtune.integrate.windows import WAITS, Window
from speedtune.report.columns import table
from speedtune.system.units import counted, show_seconds

_MOST_LOADERS = 4
_LEAST_SHARE = 0.01
"""Of the time of the loader that ran longest."""
_STAGES = {
    "plan": "the sampler",
    "start": "starting each epoch; persistent_workers=True may help",
    "load": "loading, which `speedtune profile` breaks down",
}


def say_summary(tuners: Sequence[Tuner], *, is_watching: bool) -> None:
    """`tuners` come with the longest running first."""
    least = _LEAST_SHARE * tuners[0].tally.stats().seconds if tuners else 0.0
    for tuner in [each for each in tuners if each.tally.samples and each.tally.stats().seconds >= least][
        :_MOST_LOADERS
    ]:
        stats = tuner.tally.stats()
        title = f"{tuner.name}: {counted(stats.samples, 'sample')} in {show_seconds(stats.seconds)}"
        say("\n".join([title, *table(_rows(tuner, is_watching))]))


def _rows(tuner: Tuner, is_watching: bool) -> list[tuple[str, str]]:
    stats, before = tuner.tally.stats(), tuner.before
    overall = Window(stats.samples, stats.waiting_seconds, stats.seconds - stats.waiting_seconds)
    best = tuner.search.best if tuner.search else None
    setting, after = (best.setting, best.window) if best else (tuner.setting, tuner.after)
    if not (before and after and setting):
        why = (
            "only watched"
            if is_watching
            else "its own setting"
            if before or not tuner.may_change
            else "too short to tune"
        )
        why = "it was still searching" if tuner.search else why
        rows = [("Rate", f"{overall} ({why})")]
        after = overall
    else:
        rows = [("Before", str(before)), ("After", f"{after}, with {setting}")]
    if before and tuner.savings.tuned_samples:
        saved = tuner.savings.seconds(before, after if setting else None) - stats.stages["tuning"]
        rows.append(
            ("Saved" if saved >= 0 else "Lost", f"about {show_seconds(abs(saved))}, counting the time that tuning took")
        )
    stage = _STAGES[max(_STAGES, key=stats.stages.__getitem__)]
    if setting or not tuner.workers or tuner.has_persistent_workers:
        stage = stage.partition(";")[0]
    rest = f", and then {stage}" if after.waiting >= WAITS else ""
    return [*rows, ("Slowest", stage if after.waiting > 0.5 else f"the training step{rest}")]
