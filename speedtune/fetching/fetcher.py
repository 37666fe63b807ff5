"""Make a batch inside the fast path's scope, in a worker or in the training process."""

import ctypes
import gc
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch.utils.data import get_worker_info

from speedtune.adapters import fast_path, patches
from speedtune.adapters.torch import is_stock_collation
from speedtune.engines import kit
from speedtune.fastpath import stacking
from speedtune.fastpath.checks import Checks
from speedtune.fastpath.scope import Scope, current
from speedtune.fetching.handover import Sender
from speedtune.fetching.link import HANDOVERS, Envelope, Link, receive
from speedtune.samples.transfer import new_tensor
from speedtune.system.torch_internals import torch_is_plain

_INEXACT = {"blur"}
"""With a tolerance, these stay on although they differ from the installed library."""
_FRUITLESS, _REST = 16, 15
"""With no workers, after this many batches that gained nothing, this many in a row are left alone."""
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

_differed: set[str] = set()
"""The features that have failed a check in this process. The others learn of them a few batches later."""


class ScopedCollate:
    """It wraps a `collate_fn`, so that the user's own is given real tensors, and torch's renders into the batch."""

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
    """It makes the batches of one link in one process. What it returns in a worker is unpickled as the batch."""

    def __init__(self, link: Link, *, in_worker: bool) -> None:
        self._link, self._in_worker, self._fruitless = link, in_worker, 0
        self._info = get_worker_info() if in_worker else None
        self._sender = Sender(link.arena, self._info.id, receive, link.number) if self._info and link.arena else None
        if in_worker and link.switches.is_fast:
            _prepare_worker()

    def fetch(self, fetch: Callable[[Any], Any], indices: Any, *, may_defer: bool = True) -> Any:
        """Return `fetch(indices)`. With `may_defer`, that is torch's fetcher, and samples may be rendered late."""
        link = self._link
        self._fruitless += not (self._in_worker or link.check)
        if not link.switches.is_fast or (self._fruitless > _FRUITLESS and self._fruitless % (_REST + 1)):
            return fetch(indices)
        scope = self._scope(may_defer)
        if self._in_worker:
            _keep_patches()
        with fast_path(scope):
            box = [fetch(indices)]
        _differed.update(scope.differences)
        if not self._in_worker:
            if scope.counts and link.report:
                link.report(scope.counts, scope.differences)
                self._fruitless = 0
            return box.pop()
        if self._sender and scope.allocate and torch_is_plain():
            box.append(self._sender.pack(box))
            scope.counts["handover"] += 1
        return Envelope(link.number, box.pop(), scope.counts, scope.differences)

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Return memory for a batch that is made without `fetch`."""
        return self._sender.allocate(shape, dtype) if self._sender else new_tensor(shape, dtype)

    def pack(self, box: list[Any]) -> Any:
        """Take such a batch out of `box`, and return what is handed over in its place."""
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
            # Only a pinned batch leaves shared memory under torch, and so may be written anew on arrival.
            scope.stacks_bytes = handover == "uint8" and link.pins and switches.can_expand
        elif self._info:  # torch stacks into shared memory there.
            off.add("stack")
        return scope


_keep_patches = cache(patches.acquire)
"""A worker keeps the patches in place for its whole life."""


@cache
def _prepare_worker() -> None:
    """Spare the worker's inherited pages, and let malloc reuse the memory of large temporary arrays."""
    gc.freeze()  # A full collection would walk, and so copy, every object that the worker has inherited.
    with suppress(AttributeError):  # Only glibc has it.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 256 * 2**20)
