"""The parts of a report that show how one loader of a run went."""

from collections.abc import Sequence
from itertools import accumulate

from speedtune.fastpath.reasons import HINTS
from speedtune.report.breakdown_rows import show_time
from speedtune.report.charts import Figure, over_time
from speedtune.report.summary import Section
from speedtune.store.runs import Cost, LoaderRun


def timeline_charts(run: LoaderRun) -> list[Figure]:
    stretches = [each for each in run["timeline"] if each[1]]
    ends, is_fast = list(accumulate(each[1] for each in stretches)), [2 * each[3] > each[0] for each in stretches]
    return [
        over_time("The rate", "samples/s", ends, [each[0] / each[1] for each in stretches], is_fast),
        over_time("Waiting for data", "% of the time", ends, [100 * each[2] / each[1] for each in stretches], is_fast),
    ]


def call_sections(run: LoaderRun) -> list[Section]:
    def timed(seconds: float | None) -> str:
        return "" if seconds is None else show_time(seconds) if seconds else "0"

    calls = [
        (
            each["name"],
            each["where"],
            timed(each["before"]),
            timed(each["after"]),
            f"{each['hits']:.2g}" * bool(each["hits"]),
            ", ".join(dict.fromkeys(reason[0] for reason in run["reasons"] if _concerns(reason, each))),
        )
        for each in run["costs"]
    ]
    header = ("Call", "Line", "Before", "After", "Hits", "Reasons")
    title = "A sample's time and cache hits, from a few traced batches"
    return [Section(title, [header, *calls], right=[2, 3, 4])] * bool(calls) + reason_sections(run["reasons"])


def _concerns(reason: tuple[str, str, str, int], cost: Cost) -> bool:
    name, call, where, _ = reason
    return call == cost["name"] or (bool(where) and where == cost["where"] and name != "unsupported")


def reason_sections(reasons: Sequence[Sequence[object]]) -> list[Section]:
    rows = [(f"{n:,}", str(call), str(where), str(name), HINTS.get(str(name), "")) for name, call, where, n in reasons]
    return [Section("Calls that were left to their library", rows, right=[0])] * bool(rows)
