"""The places at which speedtune joins torch's `DataLoader`, and all that it reads of a loader's private state."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, wraps
from time import perf_counter
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from speedtune.run.session import Session

TESTED_TORCH = tuple(f"2.{minor}" for minor in range(6, 17))
"""These have the iterator protocol that this module relies on."""
_EPOCH = "_speedtune_epoch"


@dataclass(frozen=True)
class Shape:
    """How one iterator loads."""

    workers: int
    prefetch: int
    batch_size: int | None
    is_batched: bool
    """Whether the sampler's indices, or a stream's items, are collated."""
    is_stream: bool
    pins: bool

    @property
    def depth(self) -> int:
        return self.workers * self.prefetch


def torch_version() -> str:
    import torch

    return ".".join(torch.__version__.split(".")[:2])


def install(session: Callable[[], "Session"]) -> Callable[[], None]:
    """Hook torch's iterators, and return the function that undoes it."""
    from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

    undo: list[Callable[[], None]] = [
        _wrap(DataLoader, "__iter__", partial(_iter, session)),
        _wrap(_BaseDataLoaderIter, "__init__", partial(_init, session)),
        _wrap(_BaseDataLoaderIter, "_reset", _reset),
        _wrap(_BaseDataLoaderIter, "_next_index", _next_index),
        _wrap(_BaseDataLoaderIter, "__next__", _next),
        partial(delattr, DataLoader, "stats"),
    ]

    DataLoader.stats = _Stats(session)  # type: ignore[attr-defined]

    def uninstall() -> None:
        while undo:
            undo.pop()()

    return uninstall


class _Stats:
    """The method `DataLoader.stats`. It gives way to whatever a subclass's `__getattr__` finds under that name."""

    def __init__(self, session: Callable[[], "Session"]) -> None:
        self._session = session

    def __get__(self, loader: Any, kind: Any = None) -> Any:
        with suppress(AttributeError):
            return kind.__getattr__(loader, "stats") if loader is not None else self
        return lambda: self._session().state_of(loader).tally.stats()


def hook_fetchers(join: Callable[..., Any]) -> None:
    """Pass each fetcher that this process makes from now on through `join`, with torch's function for making it."""
    from torch.utils.data.dataloader import _DatasetKind

    _wrap(_DatasetKind, "create_fetcher", join)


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
    from torch.utils.data import DataLoader, get_worker_info

    if not isinstance(loader, DataLoader) or get_worker_info() is not None:
        return False
    collate = loader.collate_fn
    modules = (
        (collate if isinstance(collate, type(_wrap)) else type(collate)).__module__,
        type(loader.dataset).__module__,
    )
    return not any(str(module).startswith("speedtune.") for module in modules)


def _iter(session: Callable[[], "Session"], original: Callable[..., Any], loader: Any) -> Any:
    """With `tune_workers`, start an epoch as if the loader had been made with other workers."""
    wanted = session().workers_for(loader) if _is_the_users(loader) else None
    if wanted is None:
        return original(loader)
    own, running = (loader.num_workers, loader.prefetch_factor), loader._iterator
    if running is not None and (running._num_workers, running._prefetch_factor) != wanted:
        loader._iterator = None
        running._shutdown_workers()
    loader.num_workers, loader.prefetch_factor = wanted[0], wanted[1] or None
    try:
        return original(loader)
    finally:
        loader.num_workers, loader.prefetch_factor = own


def _init(session: Callable[[], "Session"], original: Callable[..., None], iterator: Any, loader: Any) -> None:
    from torch.utils.data.dataloader import _DatasetKind

    began = perf_counter()
    original(iterator, loader)
    if not _is_the_users(loader):
        return
    workers = iterator._num_workers
    shape = Shape(
        workers,
        loader.prefetch_factor or 0 if workers else 0,
        loader.batch_size,
        iterator._auto_collation,
        iterator._dataset_kind == _DatasetKind.Iterable,
        iterator._pin_memory,
    )
    epoch, iterator._collate_fn = session().begin(loader, shape, iterator._collate_fn, began)
    setattr(iterator, _EPOCH, epoch)


def _reset(original: Callable[..., None], iterator: Any, loader: Any, first_iter: bool = False) -> None:
    """torch calls this once the workers have started, and again for each later epoch of persistent ones."""
    began = perf_counter()
    original(iterator, loader, first_iter)
    if epoch := vars(iterator).get(_EPOCH):
        if not first_iter:
            setattr(iterator, _EPOCH, epoch := epoch.following(began))
        epoch.started([worker.pid for worker in getattr(iterator, "_workers", ())])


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
    asked = perf_counter()
    try:
        batch = original(iterator)
    except Exception as error:
        epoch.failed(asked, has_ended=isinstance(error, StopIteration))
        raise
    epoch.delivered(batch, asked)
    return batch
