"""The hooks that speedtune installs in torch's `DataLoader`."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, wraps
from time import perf_counter
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from speedtune.system import torch_internals

_EPOCH = "_speedtune_epoch"


@dataclass(frozen=True)
class Shape:
    """The workers, prefetch and batching of one iterator."""

    workers: int
    prefetch: int
    batch_size: int | None
    is_batched: bool
    """An iterator is batched if it collates the sampler's indices, or a stream's items."""
    is_stream: bool
    pins: bool
    is_persistent: bool

    @property
    def depth(self) -> int:
        return self.workers * self.prefetch


def install(session: Callable[[], Any]) -> Callable[[], None]:
    """Hook torch's iterators, and return the function that undoes it. `session` returns this process's `Session`."""
    undo: list[Callable[[], None]] = [
        _wrap(DataLoader, "__iter__", partial(_iter, session)),
        _wrap(*torch_internals.ITERATOR_INIT, partial(_init, session)),
        _wrap(*torch_internals.ITERATOR_RESET, _reset),
        _wrap(*torch_internals.ITERATOR_NEXT_INDEX, _next_index),
        _wrap(*torch_internals.ITERATOR_NEXT, _next),
        partial(delattr, DataLoader, "stats"),
    ]

    DataLoader.stats = _StatsMethod(session)  # type: ignore[attr-defined]

    def uninstall() -> None:
        while undo:
            undo.pop()()

    return uninstall


class _StatsMethod:
    """The method `DataLoader.stats`. Whatever a subclass's `__getattr__` finds under that name takes precedence."""

    def __init__(self, session: Callable[[], Any]) -> None:
        self._session = session

    def __get__(self, loader: Any, kind: Any = None) -> Any:
        with suppress(AttributeError):
            return kind.__getattr__(loader, "stats") if loader is not None else self
        return lambda: self._session().state_of(loader).tally.stats()


def hook_fetchers(join: Callable[..., Any]) -> None:
    """Pass each fetcher that this process makes from now on through `join`, with torch's function for making it."""
    _wrap(*torch_internals.CREATE_FETCHER, join)


def _wrap(holder: type, name: str, hook: Callable[..., Any]) -> Callable[[], None]:
    original, stored = getattr(holder, name), vars(holder)[name]

    @wraps(original)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        return hook(original, *arguments, **keywords)

    def undo() -> None:
        nonlocal hook
        hook = lambda function, *arguments, **keywords: function(*arguments, **keywords)  # noqa: E731
        if getattr(holder, name) is wrapper:  # Otherwise the user has wrapped it in turn.
            setattr(holder, name, stored)

    setattr(holder, name, staticmethod(wrapper) if isinstance(stored, staticmethod) else wrapper)
    return undo


def _is_the_users(loader: Any) -> bool:
    """Return False for a loader through which speedtune itself reads, and for one inside another's worker."""
    if not isinstance(loader, DataLoader) or get_worker_info() is not None:
        return False
    collate = loader.collate_fn
    modules = (
        (collate if isinstance(collate, type(_wrap)) else type(collate)).__module__,
        type(loader.dataset).__module__,
    )
    return not any(str(module).startswith("speedtune.") for module in modules)


def _iter(session: Callable[[], Any], original: Callable[..., Any], loader: Any) -> Any:
    """With `tune_workers`, start an epoch as if the loader had been made with other workers."""
    wanted = session().workers_for(loader) if _is_the_users(loader) else None
    if wanted is None:
        return original(loader)
    own = loader.num_workers, loader.prefetch_factor
    torch_internals.stop_persistent_workers(loader, unless=wanted)
    loader.num_workers, loader.prefetch_factor = wanted[0], wanted[1] or None
    try:
        return original(loader)
    finally:
        loader.num_workers, loader.prefetch_factor = own


def _init(session: Callable[[], Any], original: Callable[..., None], iterator: Any, loader: Any) -> None:
    began = perf_counter()
    original(iterator, loader)
    if not _is_the_users(loader):
        return
    workers, is_batched, pins = torch_internals.describe(iterator)
    prefetch, is_stream = loader.prefetch_factor or 0 if workers else 0, isinstance(loader.dataset, IterableDataset)
    shape = Shape(workers, prefetch, loader.batch_size, is_batched, is_stream, pins, bool(loader.persistent_workers))

    def join(collate: Any) -> Any:
        epoch, linked = session().begin(loader, shape, collate, began)
        setattr(iterator, _EPOCH, epoch)
        return linked

    torch_internals.replace_collate(iterator, join)


def _reset(original: Callable[..., None], iterator: Any, loader: Any, first_iter: bool = False) -> None:
    """Mark an epoch as started. torch calls this once workers are up, and for each later epoch of persistent ones."""
    began = perf_counter()
    original(iterator, loader, first_iter)
    if epoch := vars(iterator).get(_EPOCH):
        if not first_iter:
            setattr(iterator, _EPOCH, epoch := epoch.following(began))
        epoch.started([worker.pid for worker in torch_internals.workers_of(iterator)])


def _next_index(original: Callable[..., Any], iterator: Any) -> Any:
    if (epoch := vars(iterator).get(_EPOCH)) is None:
        return original(iterator)
    began = perf_counter()
    index = original(iterator)
    epoch.drawn(index, perf_counter() - began)
    return index


def _next(original: Callable[..., Any], iterator: Any) -> Any:
    if (epoch := vars(iterator).get(_EPOCH)) is None:
        return original(iterator)
    epoch.asked()
    asked = perf_counter()
    try:
        batch = original(iterator)
    except Exception as error:
        epoch.failed(asked, has_ended=isinstance(error, StopIteration))
        raise
    epoch.delivered(batch, asked)
    return batch
