"""`speedtune profile train.py`: print where the script's loaders spend their time, and end it after some batches."""

import multiprocessing
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress

from speedtune.report.breakdown_rows import show_time
from speedtune.report.of_a_run import reason_sections
from speedtune.report.summary import Section, as_text
from speedtune.run.account import place
from speedtune.run.tuner import Tuner
from speedtune.store.runs import Cost
from speedtune.system.launch import rank_and_world

BATCHES, _LEAST_BATCHES, _SECONDS = 12, 3, 10.0
_MOST_ROWS, _MOST_REASONS, _FASTER = 12, 5, 0.6


def has_enough(tuner: Tuner) -> bool:
    return tuner.costs.batches >= (_LEAST_BATCHES if tuner.tally.stats().waiting_seconds > _SECONDS else BATCHES)


def end_the_script(release: Callable[[], None]) -> None:
    """Exit without the script's own handlers, which might save a checkpoint of these few steps over a real one."""
    for worker in multiprocessing.active_children():
        worker.terminate()
    release()
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()
    os._exit(0)


def print_profile(tuners: Sequence[Tuner]) -> None:
    sections = [section for tuner in tuners for section in _sections(tuner)]
    if sections and not rank_and_world()[0]:
        print(as_text(sections), file=sys.__stdout__, flush=True)


def _sections(tuner: Tuner) -> list[Section]:
    if not (costs := tuner.costs.table(latest=None)):
        return []
    before, after = (sum(each["before"] or 0.0 for each in costs), sum(each["after"] or 0.0 for each in costs))
    has_regions = tuner.counts["regions"] > 0
    rows = [
        (
            show_time(each["before"]),
            f"{each['before'] / before:.0%}",
            _verdict(each, has_regions),
            place(each["name"], each["where"]),
        )
        for each in costs[:_MOST_ROWS]
        if each["before"]
    ]
    title = f"{tuner.name}: a sample takes {show_time(before)} on one core"
    closing = f"With `speedtune run` and its cache filled, a sample takes about {show_time(after)}."
    reasons = [(each.name, each.call, each.where, n) for each, n in tuner.costs.reasons.most_common(_MOST_REASONS)]
    return [Section(title, rows, [closing], right=[0, 1]), *reason_sections(reasons)]


def _verdict(cost: Cost, has_regions: bool) -> str:
    """Say what the fast path did with a stage. A line that did not run at all was part of a cached region."""
    if cost["hits"] or (has_regions and cost["where"] and not cost["after"]):
        return "cacheable"
    return "faster" if (cost["after"] or 0.0) < _FASTER * (cost["before"] or 0.0) else ""
