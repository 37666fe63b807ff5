"""The state of the fast path while one batch is being made."""

import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import perf_counter
from types import CodeType
from typing import Any

from speedtune.cache.calls import CallCache
from speedtune.engines.kit import Kit
from speedtune.fastpath.admission import Admission
from speedtune.fastpath.ahead import Fetched, ReadAhead
from speedtune.fastpath.checks import Checks
from speedtune.fastpath.reasons import Reason, reason_here

_MOST_HELD_BYTES = 256 * 2**20
_MOST_LAZY = 8192


@dataclass(eq=False)
class Scope:
    """The resources and settings of the fast path for one batch, and the lazy values created during that batch."""

    cache: CallCache | None = None
    kit: Kit | None = None
    checks: Checks = field(default_factory=Checks)
    off: set[str] = field(default_factory=set)
    """These features are turned off, and fall back to their library."""
    threads: int = 1
    fetcher: CodeType | None = None
    """This code requests the batch. A tensor that is only returned to it may be rendered as late as collation."""
    is_collating: bool = False
    """This is true while torch's own collation runs, when no user code can see a stacked batch before it is written."""
    allocate: Callable[..., Any] | None = None
    """Given a shape and a dtype, this returns the tensor that a worker stacks into."""
    stacks_bytes: bool = False
    """When true, a worker sends uint8, and the training process converts it to floats."""
    pins: bool = False
    admission: Admission = field(default_factory=Admission)
    ahead: ReadAhead | None = None

    counts: Counter[str] = field(default_factory=Counter)
    differences: list[str] = field(default_factory=list)
    reasons: Counter[Reason] = field(default_factory=Counter)
    images: "list[weakref.ref[Any]]" = field(default_factory=list)
    tensors: "list[weakref.ref[Any]]" = field(default_factory=list)
    renders: list[Any] = field(default_factory=list)
    """These samples of stacked batches have not been written yet."""
    settlers: dict[str, Callable[["Scope"], None]] = field(default_factory=dict)
    """This maps each kind of lazy value created so far to the function that materialises them all."""
    opened: dict[str, float] = field(default_factory=dict)
    """This has each file that a known reader has opened, with the seconds that it took."""
    call: Any = None
    """This `CachedCall` has missed, and is being made now."""
    has_lasting_bytes: bool = False
    """This is true while a library decodes bytes from stored data, which will likely be read again."""
    lock: threading.RLock = field(default_factory=threading.RLock)
    _held: int = 0

    def differs(self, feature: str) -> None:
        """Turn off a feature whose result differed from its library's, and check every later call in this batch."""
        self.checks.always = True
        self.off.add(feature)
        self.differences.append(feature)

    def leaves(self, call: str, reason: str) -> None:
        """Count a call that is left to its library, or whose result is not stored."""
        self.reasons[reason_here(reason, call)] += 1

    def has_stored(self, call: str, is_stored: bool) -> None:
        if is_stored:
            self.counts["stored"] += 1
        else:
            self.leaves(call, "no-room")

    def may_store(self, call: str, size: int, seconds: float, *, has_returned: bool) -> bool:
        """Return whether a result earns its room. An enclosing cached call makes it needless, unless its key varies."""
        if self.cache is None or not (self.call is None or (has_returned and not self.call.has_returned)):
            return False
        if reason := self.admission.refusal(self.cache, size, seconds, has_returned=has_returned):
            self.leaves(call, reason)
        return not reason

    def fetched(self, path: str) -> Fetched | None:
        """Return a file if it has been read ahead. The caller must close it."""
        if fetched := self.ahead.take(path) if self.ahead else None:
            self.counts["ahead"] += 1
            self.opened[path] = 0
        return fetched

    def opening(self, path: str) -> "_Opening":
        """Return a context manager that times the opening and reading of a file."""
        return _Opening(self.opened, path)

    @contextmanager
    def decoding(self, is_lasting: bool) -> Iterator[None]:
        """Set `has_lasting_bytes` inside the block."""
        self.has_lasting_bytes = is_lasting
        try:
            yield
        finally:
            self.has_lasting_bytes = False

    def hold(self, size: int) -> None:
        """Count bytes that lazy values keep alive (a small crop may keep a large photo). Materialise at the limit."""
        if self._held > _MOST_HELD_BYTES or len(self.images) > _MOST_LAZY:
            self.settle()
        self._held += size

    def settle(self, *kinds: str) -> None:
        """Materialise the lazy values of these kinds, or all of them if no kind is given."""
        for kind, settle in list(self.settlers.items()):
            if kind in kinds or not kinds:
                settle(self)
        if not kinds:
            self._held = 0


class _Opening:
    def __init__(self, opened: dict[str, float], path: str) -> None:
        self._opened, self._path = opened, path

    def __enter__(self) -> None:
        self._began = perf_counter()

    def __exit__(self, *error: object) -> None:
        self._opened[self._path] = perf_counter() - self._began


class _Current(threading.local):
    scope: Scope | None = None
    is_keying = False
    """This is true while a call's inputs are read for its key. The user's code has not asked for that work."""


current = _Current()
os.register_at_fork(after_in_child=lambda: setattr(current, "scope", None))
making: list[Scope] = []
"""This process is making these batches now, on any of its threads."""
os.register_at_fork(after_in_child=making.clear)


def nearest_scope() -> Scope | None:
    """Return this thread's scope or another's, for a call that needs only the cache and may be on a user's thread."""
    return current.scope or next(iter(making[-1:]), None)


class using:
    """A context manager that sets this thread's scope. With None, every call goes to its original library.

    It is a class because `contextlib.contextmanager` sets attributes on a passing exception, which some forbid.
    """

    def __init__(self, scope: Scope | None) -> None:
        self.scope = scope

    def __enter__(self) -> None:
        self._outer, current.scope = current.scope, self.scope

    def __exit__(self, *error: object) -> None:
        current.scope = self._outer
