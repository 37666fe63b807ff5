"""Find out whether an engine can do the work on pixels of an `IterableDataset`. It runs the user's code."""

from collections.abc import Callable
from itertools import islice
from typing import Any

from speedtune.engines.deferred.renderer import Renderer
from speedtune.reuse.findings import TRANSFORMS, Findings
from speedtune.reuse.reuser import Reuser

_WHY = "an IterableDataset has no indices to keep its samples by"
_SAMPLES = 3


def first_samples(dataset: Any, renderer: Renderer, collate: Callable[[Any], Any], count: int) -> None:
    """Make them one at a time, with their steps recorded."""
    reuser, stream = Reuser(dataset, Findings(), TRANSFORMS, renderer, None), iter(dataset)
    for _ in range(count):
        reuser.streamed(lambda: [collate([sample]) for sample in islice(stream, 1)])


def probe_stream(dataset: Any, collate: Callable[[Any], Any]) -> Findings:
    first_samples(dataset, renderer := Renderer(None), collate, _SAMPLES)
    return Findings(why_no_cut=_WHY, swaps=tuple(renderer.seen))
