"""Where a loader's time goes, with the library's own calls and on the fast path, and why calls were left alone."""

import os
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from time import monotonic

from speedtune.fastpath.reasons import Reason
from speedtune.fastpath.tracing import Stage, Trace
from speedtune.fetching.link import Switches
from speedtune.measure.stage_labels import source_line
from speedtune.store.runs import Cost

_KEPT, _GROWTH, _LONGEST_GAP = 3, 3, 30.0
_SHARE = 0.01
"""In the long run, traced batches take at most this share of a worker's time."""
_LEAST_SHARE = 0.005


class Costs:
    """The latest traces of one loader's batches. A batch is traced ever more rarely as the job goes on."""

    def __init__(self, switches: Switches, kept: int = _KEPT) -> None:
        self._switches, self.batches, self._next, self._earliest = switches, 0, 1, 0.0
        self._traces = {is_fast: deque[Trace](maxlen=kept) for is_fast in (False, True)}
        self.reasons = Counter[Reason]()

    def delivered(self) -> None:
        self.batches += 1
        if self.batches >= self._next or monotonic() > self._earliest + _LONGEST_GAP:
            self._switches.traces, self._next = True, _GROWTH * self.batches
            self._earliest = max(self._earliest, monotonic())

    def switched(self, is_fast: bool, *, is_final: bool) -> None:
        """Trace a new setting's first batch, which no window counts."""
        if is_final or (not is_fast and len(self._traces[False]) < _KEPT):
            self._switches.traces = True

    def add(self, traces: Sequence[Trace], reasons: Counter[Reason]) -> None:
        self.reasons.update(reasons)
        for trace in (each for each in traces if each.seconds):
            self._traces[trace.is_fast].append(trace)
            self._earliest = monotonic() + sum(trace.seconds.values()) / _SHARE

    def busy(self, *, is_fast: bool) -> float:
        """Return the share of its time for which a worker computes."""
        return self._traces[is_fast][-1].busy if self._traces[is_fast] else 1.0

    def table(self, *, latest: int | None = 1) -> list[Cost]:
        """Return the stages, costliest first. The fast path's come from its `latest` traces, as the cache fills."""
        fast = list(self._traces[True])[-(latest or 0) :]
        before, after, hits = _per_sample(self._traces[False]), _per_sample(fast), defaultdict[Stage, float](float)
        for trace in fast:
            for stage, count in trace.hits.items():
                hits[stage] += count / sum(each.samples for each in fast)
        stages = {
            stage for each in (before, after) for stage in each if each[stage] > _LEAST_SHARE * sum(each.values())
        }
        return [
            Cost(
                name=stage.call or source_line(stage.file, stage.line) or "your code",
                where=f"{os.path.basename(stage.file)}:{stage.line}" if stage.file else "",
                before=before.get(stage, 0.0) if before else None,
                after=after.get(stage, 0.0) if after else None,
                hits=hits[stage],
            )
            for stage in sorted(stages, key=lambda each: (-before.get(each, 0), -after.get(each, 0)))
        ]


def _per_sample(traces: Sequence[Trace]) -> dict[Stage, float]:
    seconds, samples = defaultdict[Stage, float](float), sum(trace.samples for trace in traces)
    for trace in traces:
        for stage, spent in trace.seconds.items():
            seconds[stage] += spent / samples
    return dict(seconds)
