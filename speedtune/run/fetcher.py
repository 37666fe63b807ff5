"""Run torch's own fetcher inside the fast path's scope, in a worker or in the training process.

The link travels with the loader's `collate_fn`, which reaches the fetcher by every start method.
"""

import ctypes
import gc
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from speedtune.adapters import fast_path, patches
from speedtune.adapters.torch import is_stock_collation
from speedtune.fastpath import kit, stacking
from speedtune.fastpath.checks import Checks
from speedtune.fastpath.draws import torch_is_plain
from speedtune.fastpath.scope import Scope, current
from speedtune.run import hooks
from speedtune.run.handover import Sender
from speedtune.run.link import HANDOVERS, Envelope, Link, receive

_INEXACT = {"blur"}
"""With a tolerance, these stay on although they differ from the installed library."""
_FRUITLESS, _REST = 16, 15
"""With no workers, after this many batches that gained nothing, this many in a row are left alone."""
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

_differed: set[str] = set()
"""The features that have failed a check in this process. The others learn of them a few batches later."""


class Linked:
    """A loader's `collate_fn`, with the link to its training process."""

    def __init__(self, collate: Callable[[Any], Any], link: Link) -> None:
        self.collate, self.link = collate, link
        _hook_fetchers()

    def __reduce__(self) -> tuple[Any, ...]:
        return Linked, (self.collate, self.link)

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


@cache
def _hook_fetchers() -> None:
    hooks.hook_fetchers(_create)


def _create(
    create: Callable[..., Any], kind: Any, dataset: Any, auto_collation: Any, collate_fn: Any, drop_last: Any
) -> Any:
    if type(collate_fn) is not Linked:
        return create(kind, dataset, auto_collation, collate_fn, drop_last)
    return JoinedFetcher(lambda: create(kind, dataset, auto_collation, collate_fn, drop_last), collate_fn.link)


class JoinedFetcher:
    """It has the attributes of the fetcher inside it, which a `StatefulDataLoader` reads and sets."""

    __slots__ = ("__dict__", "_fetcher", "_fruitless", "_link", "_sender", "_worker")

    def __init__(self, create: Callable[[], Any], link: Link) -> None:
        self._link, self._fruitless = link, 0
        self._worker = get_worker_info() if os.getpid() != link.pid else None
        self._sender = (
            Sender(link.arena, self._worker.id, receive, link.number) if self._worker and link.arena else None
        )
        if self._worker and link.switches.is_fast:
            _prepare_worker()
        self._fetcher = create()
        self.__dict__ = vars(self._fetcher)

    def fetch(self, indices: Any) -> Any:
        link = self._link
        self._fruitless += self._worker is None and not link.settings.check
        if not link.switches.is_fast or (self._fruitless > _FRUITLESS and self._fruitless % (_REST + 1)):
            return self._fetcher.fetch(indices)
        scope = self._scope()
        with fast_path(scope):
            box = [self._fetcher.fetch(indices)]
        _differed.update(scope.differences)
        if self._worker is None:
            if scope.counts and link.report:
                link.report(scope.counts, scope.differences)
                self._fruitless = 0
            return box.pop()
        if self._sender and scope.allocate and torch_is_plain():
            box.append(self._sender.pack(box))
            scope.counts["handover"] += 1
        return Envelope(link.number, box.pop(), scope.counts, scope.differences)

    def _scope(self) -> Scope:
        link, switches = self._link, self._link.switches
        settings, loaded = link.settings, kit.available() if "PIL.Image" in sys.modules else None
        off = _differed.union(switches.off.decode().split())
        if loaded:
            off |= set(loaded.facts.unequal) - (_INEXACT if settings.tolerance else set())
        if settings.check:
            off.add("stack")
        checks = Checks(switches.checks_due, always=settings.check, tolerance=settings.tolerance)
        scope = Scope(link.cache, loaded, checks, off, switches.threads, pins=link.pins)
        if not isinstance(self._fetcher.dataset, IterableDataset):  # A stream's iterator can be any chain of `map`s.
            scope.fetcher = JoinedFetcher.fetch.__code__
        if self._sender and (handover := HANDOVERS[switches.handover]) != "torch":
            scope.allocate = self._sender.allocate
            # Only a pinned batch leaves shared memory under torch, and so may be written anew on arrival.
            scope.stacks_bytes = handover == "uint8" and link.pins and switches.can_expand
        elif self._worker:  # torch stacks into shared memory there.
            off.add("stack")
        return scope


@cache
def _prepare_worker() -> None:
    """Keep the patches in place for the worker's life, and let malloc reuse the memory of large temporary arrays."""
    patches.acquire()
    gc.freeze()  # A full collection would walk, and so copy, every object that the worker has inherited.
    with suppress(AttributeError):  # Only glibc has it.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 256 * 2**20)
