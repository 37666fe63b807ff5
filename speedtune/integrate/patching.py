"""`enable` and `disable`: the few places at which speedtune joins torch's `DataLoader`."""

import os
from collections.abc import Callable
from functools import partial, wraps
from time import perf_counter
from types import TracebackType
from typing import Any

import torch
from torch.utils.data import DataLoader, _DatasetKind
from torch.utils.data.dataloader import _BaseDataLoaderIter

from speedtune.integrate import in_place
from speedtune.integrate.iterator import TunedIterator
from speedtune.integrate.messages import say
from speedtune.integrate.passes import PASS
from speedtune.integrate.session import Session
from speedtune.integrate.settings import Settings
from speedtune.integrate.tuner import Tuner
from speedtune.loading.stats import Stats
from speedtune.system.paths import PathLike

TESTED_TORCH = tuple(f"2.{minor}" for minor in range(6, 17))
"""Those whose iterator protocol has passed the differential test."""

_session: Session | None = None
_undo: list[Callable[[], None]] = []


class Enabled:
    """What `enable` returns. Leaving a `with` block calls `disable`."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        disable()

    def _ipython_display_(self) -> None:
        """A notebook cell that ends with `enable()` shows nothing."""


def enable(
    *,
    watch: bool = False,
    reuse: bool = True,
    data_version: str | int | None = None,
    tolerance: float = 2.0,
    max_disk: int | str | None = None,
    storage: PathLike | None = None,
    cache_dir: PathLike | None = None,
) -> Enabled:
    """Tune every `DataLoader` of this process while it trains. Each stays the same object, and gains `stats()`.

    Under `speedtune run`, the command's flags hold in place of these arguments.

    Args:
        watch: Only report how long the job waits for data, and change nothing.
        reuse: As for `tune`, and so are the other keywords. `max_disk` is for all loaders together.

    Returns:
        A context manager, which need not be used.

    Raises:
        InputError: An argument cannot be used.

    Example:
        >>> speedtune.enable()
        >>> for images, labels in DataLoader(dataset, 64, shuffle=True, num_workers=4):
        ...     ...
    """
    settings = Settings.of(watch, reuse, data_version, tolerance, max_disk, storage, cache_dir)
    start(Settings.of_the_launcher() or settings)
    return Enabled()


def disable() -> None:
    """Give every `DataLoader` its own iterator back, store what has been measured, and print the summary.

    Example:
        >>> speedtune.disable()
    """
    global _session
    while _undo:
        _undo.pop()()
    session, _session = _session, None
    if session:
        session.end()


def start(settings: Settings) -> None:
    global _session
    if _session and _session.settings == settings:
        return
    disable()
    if ".".join(torch.__version__.split(".")[:2]) not in TESTED_TORCH:
        tested = ", ".join(TESTED_TORCH)
        say(f"torch {torch.__version__} is not among the tested versions ({tested}), so its DataLoader is left alone.")
        return
    _session = Session(settings)
    _wrap(DataLoader, "_get_iterator", _get_iterator)
    for name, hook in (("__init__", _init), ("_reset", _reset), ("_next_index", _next_index), ("__next__", _next)):
        _wrap(_BaseDataLoaderIter, name, hook)
    _wrap(_DatasetKind, "create_fetcher", in_place.create_fetcher)
    DataLoader.stats = stats  # type: ignore[attr-defined]
    _undo.append(partial(delattr, DataLoader, "stats"))


def stats(loader: Any) -> Stats:
    """What this loader has delivered so far, and how long its caller has waited for it."""
    return _of_this_process().state_of(loader).tally.stats()


def _of_this_process() -> Session:
    """A forked rank has a session of its own."""
    global _session
    assert _session is not None
    if _session.pid != os.getpid():
        _session = Session(_session.settings)
    return _session


def _wrap(holder: type, name: str, hook: Callable[..., Any]) -> None:
    original = getattr(holder, name)
    _undo.append(partial(setattr, holder, name, vars(holder)[name]))

    @wraps(original)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        return hook(original, *arguments, **keywords)

    setattr(holder, name, wrapper)


def _tuner_of(loader: Any) -> Tuner | None:
    """None for a loader through which speedtune itself reads, or one inside another's worker."""
    if not isinstance(loader, DataLoader) or torch.utils.data.get_worker_info() is not None:
        return None
    modules = getattr(loader.collate_fn, "__module__", None), type(loader.dataset).__module__
    is_ours = any(str(module).startswith("speedtune.") for module in modules)
    return None if is_ours else _of_this_process().tuner_of(loader)


def _get_iterator(original: Callable[..., Any], loader: Any) -> Any:
    if (tuner := _tuner_of(loader)) and tuner.takes_over(loader):
        return TunedIterator(loader)
    return original(loader)


def _init(original: Callable[..., None], iterator: Any, loader: Any) -> None:
    began = perf_counter()
    in_place.withdraw()
    original(iterator, loader)
    if tuner := _tuner_of(loader):
        is_tuned = isinstance(iterator, TunedIterator)
        setattr(
            iterator, PASS, current := _of_this_process().begin_pass(tuner, loader, began, is_in_place=not is_tuned)
        )
        if not is_tuned:
            in_place.offer(current, iterator._base_seed)


def _reset(original: Callable[..., None], iterator: Any, loader: Any, first_iter: bool = False) -> None:
    began = perf_counter()
    original(iterator, loader, first_iter)
    if current := getattr(iterator, PASS, None):
        if not first_iter:
            setattr(iterator, PASS, current := current.following(began))
        in_place.withdraw()
        current.started()


def _next_index(original: Callable[..., Any], iterator: Any) -> Any:
    if (current := getattr(iterator, PASS, None)) is None:
        return original(iterator)
    began = perf_counter()
    index = original(iterator)
    current.drawn(index, perf_counter() - began)
    return index


def _next(original: Callable[..., Any], iterator: Any) -> Any:
    if (current := getattr(iterator, PASS, None)) is None:
        return original(iterator)
    asked = perf_counter()
    try:
        batch = original(iterator)
    except Exception as error:
        current.failed(asked, has_ended=isinstance(error, StopIteration))
        raise
    current.delivered(batch, asked)
    return batch
