"""Find out what can be done once of an `IterableDataset`'s work, and what an engine can do. It runs the user's code."""

from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from speedtune.engines.deferred.renderer import Renderer
from speedtune.reuse.findings import READS, TRANSFORMS, Findings
from speedtune.reuse.proof import scratch_table
from speedtune.reuse.reuser import Reuser

_WHY = "an IterableDataset has no indices to keep its samples by"
_SAMPLES = 3


def first_samples(dataset: Any, reuser: Reuser, collate: Callable[[Any], Any], count: int) -> None:
    """Make them one at a time."""
    reuser.begin_epoch()
    stream = iter(dataset)
    for _ in range(count):
        reuser.streamed(lambda: [collate([sample]) for sample in islice(stream, 1)])


def probe_stream(dataset: Any, collate: Callable[[Any], Any], folder: Path) -> Findings:
    (table := scratch_table(folder)).lends = False
    with suppress(Exception):  # an error of the user's own comes again below
        reuser = Reuser(dataset, Findings(), READS, renderer := Renderer(None), lambda version: table)
        first_samples(dataset, reuser, collate, _SAMPLES)
        if not reuser.alarm:
            reads = tuple(sorted(name for each in reuser.reads for name in each.seen))
            return Findings(why_no_cut=_WHY, reads=reads, swaps=tuple(renderer.seen))
    first_samples(dataset, Reuser(dataset, Findings(), TRANSFORMS, renderer := Renderer(None), None), collate, _SAMPLES)
    return Findings(why_no_cut=_WHY, swaps=tuple(renderer.seen))
