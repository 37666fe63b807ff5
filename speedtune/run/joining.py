"""Wrap torch's own fetcher. The link travels with the `collate_fn`, which reaches it under every start method."""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from speedtune.adapters import patches
from speedtune.fetching.fetcher import FastFetcher, ScopedCollate
from speedtune.fetching.link import Link
from speedtune.run import hooks


class Linked(ScopedCollate):
    """A loader's `collate_fn`, with the link to its training process."""

    def __init__(self, collate: Callable[[Any], Any], link: Link) -> None:
        super().__init__(collate)
        self.link = link
        _hook_fetchers()

    def __reduce__(self) -> tuple[Any, ...]:
        return Linked, (self.collate, self.link)


@cache
def _hook_fetchers() -> None:
    hooks.hook_fetchers(_create)


def _create(
    create: Callable[..., Any], kind: Any, dataset: Any, auto_collation: Any, collate_fn: Any, drop_last: Any
) -> Any:
    fetcher = create(kind, dataset, auto_collation, collate_fn, drop_last)
    if type(collate_fn) is not Linked:
        return fetcher
    if collate_fn.link.cache and not patches.rewrites.has_looked:  # A forked worker has inherited the regions.
        patches.adopt(dataset, collate_fn.collate)
    return JoinedFetcher(fetcher, collate_fn.link)


class JoinedFetcher:
    """A fetcher on the fast path. It shares the wrapped one's attributes, which `StatefulDataLoader` reads and sets."""

    __slots__ = ("__dict__", "_fast", "_fetcher")

    def __init__(self, fetcher: Any, link: Link) -> None:
        in_worker = os.getpid() != link.pid and get_worker_info() is not None
        self._fast = FastFetcher(link, fetcher.dataset, in_worker=in_worker)
        self._fetcher, self.__dict__ = fetcher, vars(fetcher)

    def fetch(self, indices: Any) -> Any:
        is_stream = isinstance(self._fetcher.dataset, IterableDataset)  # Its iterator can be any chain of `map`s.
        return self._fast.fetch(self._fetcher.fetch, indices, may_defer=not is_stream)
