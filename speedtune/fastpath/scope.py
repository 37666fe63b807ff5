"""The state of the fast path while one batch is being made."""

import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from speedtune.cache.calls import CallCache
from speedtune.engines.kit import Kit
from speedtune.fastpath.checks import Checks

_MOST_HELD_BYTES = 256 * 2**20
_MOST_LAZY = 8192


@dataclass(eq=False)
class Scope:
    """What the fast path may use for one batch, and the lazy values that it has handed out meanwhile."""

    cache: CallCache | None = None
    kit: Kit | None = None
    checks: Checks = field(default_factory=Checks)
    off: set[str] = field(default_factory=set)
    """The features that are left to their library."""
    threads: int = 1
    fetcher: CodeType | None = None
    """The function that asks for the batch. A tensor that is only returned to it may be rendered at collation."""
    is_collating: bool = False
    """Whether torch's own collation is running, so that nobody sees a stacked batch before it is finished."""
    allocate: Callable[..., Any] | None = None
    """Given a shape and a dtype, it returns the tensor that a worker stacks into."""
    stacks_bytes: bool = False
    """Whether a worker leaves it to the training process to turn levels into floats."""
    pins: bool = False

    counts: Counter[str] = field(default_factory=Counter)
    differences: list[str] = field(default_factory=list)
    images: "list[weakref.ref[Any]]" = field(default_factory=list)
    tensors: "list[weakref.ref[Any]]" = field(default_factory=list)
    renders: list[Any] = field(default_factory=list)
    """The parts of stacked batches that are yet to be written."""
    settlers: dict[str, Callable[["Scope"], None]] = field(default_factory=dict)
    """For each kind of lazy value that has been made, the function that makes them all real."""
    lock: threading.RLock = field(default_factory=threading.RLock)
    _held: int = 0

    def differs(self, feature: str) -> None:
        """Turn a feature off, since it did not give its library's result. The rest of the batch is all checked."""
        self.checks.always = True
        self.off.add(feature)
        self.differences.append(feature)

    def hold(self, size: int) -> None:
        """Count bytes that lazy values are about to keep alive. A small crop may keep a large photo."""
        if self._held > _MOST_HELD_BYTES or len(self.images) > _MOST_LAZY:
            self.settle()
        self._held += size

    def settle(self, *kinds: str) -> None:
        """Make all lazy values real, or those of these kinds."""
        for kind, settle in list(self.settlers.items()):
            if kind in kinds or not kinds:
                settle(self)
        if not kinds:
            self._held = 0


class _Current(threading.local):
    scope: Scope | None = None


current = _Current()
os.register_at_fork(after_in_child=lambda: setattr(current, "scope", None))


class using:
    """Make a scope this thread's. With None, every call goes to its library.

    It is no generator, since `contextlib` assigns to an exception on its way out, which the user's may forbid.
    """

    def __init__(self, scope: Scope | None) -> None:
        self.scope = scope

    def __enter__(self) -> None:
        self._outer, current.scope = current.scope, self.scope

    def __exit__(self, *error: object) -> None:
        current.scope = self._outer
