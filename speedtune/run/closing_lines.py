"""The summary at the end of a job: at most ten lines, and a record with the rest for `speedtune report`."""

from collections import Counter
from collections.abc import Sequence

from speedtune.fastpath.reasons import HINTS
from speedtune.report.text_table import table
from speedtune.run import account
from speedtune.run.messages import say
from speedtune.run.settings import Settings
from speedtune.run.tuner import Tuner
from speedtune.store.runs import LoaderRun, save_run
from speedtune.system.launch import rank_and_world
from speedtune.system.units import counted, show_seconds

_MOST_LOADERS, _MOST_OTHERS = 8, 3
_NOT_CALLS = ("hits", "misses", "stored", "known")


def say_summary(tuners: Sequence[Tuner], settings: Settings, since: tuple[float, float]) -> None:
    """Describe the loader that ran longest. The calls and the cache are counted over all loaders."""
    longest = sorted((each for each in tuners if each.tally.samples), key=lambda tuner: -tuner.tally.stats().seconds)
    if not longest or rank_and_world()[0]:
        return
    runs = [_described(tuner, settings, since) for tuner in longest[:_MOST_LOADERS]]
    rows = [*account.gain_rows(longest[0], settings), *_call_rows(sum((x.counts for x in tuners), Counter()), settings)]
    rows += account.next_rows(longest[0], settings, since)
    if found := account.main_reason(longest[0]):
        reason, hint = found[0], HINTS[found[0].name]
        calls = f"{counted(found[1], 'call')} of {account.place(reason.call, reason.where)}"
        rows.append(("Skipped", f"{calls}: {reason.name}" + f". {hint}" * (hint != rows[-1][1])))
    if others := longest[1 : 1 + _MOST_OTHERS]:
        rows.append(("Also", "; ".join(f"{_title(x)}, waiting {account.whole_of(x).waiting:.0%}" for x in others)))
    is_saved = save_run(settings.storage, account.script_name(), runs)
    say("\n".join([_title(longest[0]) + ". `speedtune report` shows more." * is_saved, *table(rows)]))


def _title(tuner: Tuner) -> str:
    stats = tuner.tally.stats()
    return f"{tuner.name}: {counted(stats.samples, 'sample')} in {show_seconds(stats.seconds)}"


def _call_rows(counts: Counter[str], settings: Settings) -> list[account.Row]:
    calls = ", ".join(f"{name} {count:,}" for name, count in sorted((+counts).items()) if name not in _NOT_CALLS)
    if {*+counts} <= {"handover", *_NOT_CALLS}:
        calls = f"no library call, since none had a fast path{'; ' * bool(calls)}{calls}"
    rows = [("Checked" if settings.check else "Faster", calls)]
    if lookups := counts["hits"] + counts["misses"]:
        rows.append(("Cache", f"{counts['hits']:,} hits in {lookups:,} lookups"))
    return [] if settings.watch else rows


def _described(tuner: Tuner, settings: Settings, since: tuple[float, float]) -> LoaderRun:
    rows = [*account.gain_rows(tuner, settings), *_call_rows(tuner.counts, settings)]
    return LoaderRun(
        title=_title(tuner),
        rows=[*rows, *account.next_rows(tuner, settings, since)],
        timeline=tuner.timeline.stretches,
        costs=tuner.costs.table(),
        reasons=[(each.name, each.call, each.where, count) for each, count in tuner.costs.reasons.most_common(100)],
        study=tuner.study,
    )
