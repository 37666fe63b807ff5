"""The state and messages that the training process shares with a loader's workers."""

import ctypes
import os
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from multiprocessing.sharedctypes import RawValue
from typing import Any

import torch

from speedtune.cache.calls import CallCache
from speedtune.fastpath.checks import KINDS
from speedtune.fastpath.reasons import Reason
from speedtune.fastpath.scope import Scope
from speedtune.fastpath.tracing import Trace
from speedtune.fetching.arena import Arena
from speedtune.fetching.handover import Call, storage_of
from speedtune.system.launch import ranks_on_this_node
from speedtune.system.machine import usable_cores

HANDOVERS = ("torch", "floats", "uint8")
_MOST_THREADS = 8


class Switches(ctypes.Structure):
    """The current fast-path settings, in shared memory. Workers read them before each batch."""

    _fields_ = (
        ("is_fast", ctypes.c_bool),
        ("threads", ctypes.c_int),
        ("handover", ctypes.c_int),
        ("can_expand", ctypes.c_bool),
        ("traces", ctypes.c_bool),
        ("checks_due", ctypes.c_double * len(KINDS)),
        ("off", ctypes.c_char * 1024),
    )


def new_switches() -> Switches:
    return RawValue(Switches)


def spare_threads(workers: int) -> int:
    """Return how many threads each of this many workers can render on."""
    return min(_MOST_THREADS, max(1, usable_cores(ranks=ranks_on_this_node()) // max(1, workers)))


Report = Callable[[Counter[str], list[str]], None]
"""This callback gets a batch's feature counts, and the features whose results differed from their library's."""

Observe = Callable[[list[Trace], Counter[Reason]], None]
"""This callback gets a batch's traces, if any, and the reasons for which its calls were left alone."""

_numbers = count()
_links: "weakref.WeakValueDictionary[int, Link]" = weakref.WeakValueDictionary()


@dataclass(eq=False)
class Link:
    """The state that one iterator's fetchers share. Workers inherit it by fork, or receive it pickled."""

    switches: Switches
    cache: CallCache | None
    arena: Arena | None
    pins: bool
    report: Report | None
    uses_kernels: bool = True
    check: bool = False
    """When true, every fast call is also run through the original library, and the results are compared."""
    tolerance: float = 0.0
    observe: Observe | None = None
    profiles: bool = False
    """When true, each batch is made several times, to trace it with the library's own calls and from a full cache."""
    number: int = field(default_factory=lambda: next(_numbers))
    pid: int = field(default_factory=os.getpid)

    def __post_init__(self) -> None:
        _links[self.number] = self

    def tell(self, counts: Counter[str], differences: list[str], traces: list[Trace], reasons: Counter[Reason]) -> None:
        if self.report and (counts or differences):
            self.report(counts, differences)
        if self.observe and (traces or reasons):
            self.observe(traces, reasons)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "report": None, "observe": None}


def envelope(number: int, batch: Any, scope: Scope, traces: list[Trace]) -> Call:
    """Return what a worker sends. Unpickling it reports the batch's counts and differences, and gives the batch."""
    return Call(_open, (number, batch, dict(scope.counts), scope.differences, traces, dict(scope.reasons)))


def _open(number: int, batch: Any, counts: Any, differences: list[str], traces: list[Trace], reasons: Any) -> Any:
    if link := _links.get(number):
        link.tell(Counter(counts), differences, traces, Counter(reasons))
    return batch


def receive(number: int, worker: int, slot: int, size: int) -> Any:
    """Return the storage that a worker has filled."""
    link = _links.get(number)
    # While an iterator is being garbage-collected, its pin-memory thread may still unpickle a batch that nobody gets.
    return storage_of(link.arena.receive(worker, slot, size)) if link and link.arena else torch.UntypedStorage(size)
