"""Make a batch inside the fast path's scope, in a worker or in the training process."""

import ctypes
import gc
import sys
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import cache
from itertools import cycle
from typing import Any

import torch
from torch.utils.data import get_worker_info

from speedtune.adapters import fast_path, patches
from speedtune.adapters.torch import is_stock_collation
from speedtune.engines import kit
from speedtune.fastpath import stacking
from speedtune.fastpath.checks import Checks
from speedtune.fastpath.scope import Scope, current
from speedtune.fastpath.tracing import Trace, Tracer
from speedtune.fetching.handover import Sender
from speedtune.fetching.link import HANDOVERS, Link, envelope, receive
from speedtune.fetching.reading_ahead import Reader
from speedtune.samples.transfer import new_tensor
from speedtune.system.torch_internals import torch_is_plain

_INEXACT = {"blur"}
"""If the user allows a tolerance, these features stay on even when they differ from the installed library."""
_FRUITLESS, _REST = 16, 15
"""Without workers, once `_FRUITLESS` batches gain nothing, `_REST` batches skip the fast path between retries."""
_PROFILE = [(True, False), (True, False), (False, True), (True, True)]
"""For a profile, a batch is made this often. Each pair says whether on the fast path, and whether traced."""
_UNTRACED = nullcontext()
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

_differed: set[str] = set()
"""These features have failed a check in this process. Other processes learn of that a few batches later."""


class ScopedCollate:
    """A `collate_fn` wrapper. A custom one gets materialised tensors, and torch's renders straight into the batch."""

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self.collate = collate

    def __call__(self, samples: Any) -> Any:
        if (scope := current.scope) is None:
            return self.collate(samples)
        scope.is_collating = is_stock_collation(self.collate)
        if not scope.is_collating:
            scope.settle("tensors")
        batch = self.collate(samples)
        scope.is_collating = False
        stacking.finish(scope)
        return batch


class FastFetcher:
    """A fetcher of one link's batches in one process. In a worker, its results become the batch when unpickled."""

    def __init__(self, link: Link, dataset: Any, *, in_worker: bool) -> None:
        self._reader = Reader(dataset, in_worker=in_worker)
        self._link, self._in_worker, self._fruitless = link, in_worker, 0
        self._turns = cycle(_PROFILE[1:])
        self._info = get_worker_info() if in_worker else None
        self._sender = Sender(link.arena, self._info.id, receive, link.number) if self._info and link.arena else None
        if in_worker and link.switches.is_fast:
            _prepare_worker()

    def fetch(self, fetch: Callable[[Any], Any], indices: Any, *, may_defer: bool = True) -> Any:
        """Return `fetch(indices)`. With `may_defer`, `fetch` is torch's fetcher, and rendering may be deferred."""
        link, traces = self._link, list[Trace]()
        if link.cache:
            link.cache.allowance.look_if_due()
        self._fruitless += not (self._in_worker or link.check or link.profiles)
        is_traced, link.switches.traces = link.switches.traces or link.profiles, False
        is_fast = link.switches.is_fast and not (self._fruitless > _FRUITLESS and self._fruitless % (_REST + 1))
        if not (is_fast or is_traced):
            return fetch(indices)
        samples = len(indices) if type(indices) is list else 1
        # A stream's batch cannot be made again, so its batches take turns.
        rounds = [(is_fast, is_traced)] if not link.profiles else _PROFILE if may_defer else [next(self._turns)]
        for is_fast, is_traced in rounds:
            scope = self._scope(may_defer)
            traces += [Trace(is_fast, samples)] * is_traced
            tracer = Tracer(traces[-1], scope.counts) if is_traced else _UNTRACED
            if not is_fast:
                with tracer:
                    box = [fetch(indices)]
                continue
            if self._in_worker:
                _keep_patches()
            path = fast_path(scope)
            try:
                with tracer, path:
                    self._reader.begin(scope, indices)
                    box = [fetch(indices)]
            except BaseException:
                path.close()
                raise
            self._reader.learn(scope, indices)
            _differed.update(scope.differences)
        if not self._in_worker:
            link.tell(scope.counts, scope.differences, traces, scope.reasons)
            self._fruitless *= not scope.counts
            return box.pop()
        if is_fast and self._sender and scope.allocate and torch_is_plain():
            box.append(self._sender.pack(box))
            scope.counts["handover"] += 1
        return envelope(link.number, box.pop(), scope, traces)

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Return an empty tensor for a batch that is made without `fetch`, in the arena if there is one."""
        return self._sender.allocate(shape, dtype) if self._sender else new_tensor(shape, dtype)

    def pack(self, box: list[Any]) -> Any:
        """Pop a batch that was made without `fetch` from `box`, and return the object to send in its place."""
        return self._sender.pack(box) if self._sender and torch_is_plain() else box.pop()

    def _scope(self, may_defer: bool) -> Scope:
        link, switches = self._link, self._link.switches
        loaded = kit.available() if link.uses_kernels and "PIL.Image" in sys.modules else None
        off = _differed.union(switches.off.decode().split())
        if loaded:
            off |= set(loaded.facts.unequal) - (_INEXACT if link.tolerance else set())
        if link.check:
            off.add("stack")
        checks = Checks(switches.checks_due, always=link.check, tolerance=link.tolerance)
        scope = Scope(link.cache, loaded, checks, off, switches.threads, pins=link.pins)
        scope.fetcher = FastFetcher.fetch.__code__ if may_defer else None
        if self._sender and (handover := HANDOVERS[switches.handover]) != "torch":
            scope.allocate = self._sender.allocate
            # torch copies a batch out of shared memory only to pin it, so only then can uint8 be expanded on arrival.
            scope.stacks_bytes = handover == "uint8" and link.pins and switches.can_expand
        elif self._info:  # In a worker, torch must stack into its own shared memory.
            off.add("stack")
        return scope


_keep_patches = cache(patches.acquire)
"""A worker leaves the patches in place until it exits."""


@cache
def _prepare_worker() -> None:
    """Avoid copying the worker's inherited pages, and let malloc reuse the memory of large temporary arrays."""
    gc.freeze()  # A full collection would walk, and so copy, every object that the worker has inherited.
    with suppress(AttributeError):  # Only glibc has mallopt.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 256 * 2**20)
