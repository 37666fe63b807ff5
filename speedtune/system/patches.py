"""Replace functions of other libraries for the length of one call, and for the calling thread alone."""

import functools
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import FunctionType
from typing import Any

Hook = Callable[..., Any]
"""Is given the original function, and then its arguments."""
Hooks = Mapping[str, Hook]
"""By `module:name` or `module:Class.name`. One whose module has not been imported is left out."""

_lock = threading.RLock()
_undo: list[tuple[Any, str, Any]] = []


def _restore(count: int) -> None:
    while len(_undo) > count:
        holder, name, original = _undo.pop()
        _set(holder, name, original)


def _get(holder: Any, name: str) -> Any:
    return (holder if isinstance(holder, dict) else vars(holder)).get(name)


def _set(holder: Any, name: str, value: Any) -> None:
    if isinstance(holder, dict):
        holder[name] = value
    else:
        setattr(holder, name, value)


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    _restore(0)


os.register_at_fork(after_in_child=_after_fork)


def unpatched(function: Any) -> Any:
    return vars(function).get("unpatched", function) if type(function) is FunctionType else function


class Patches:
    def __init__(self, hooks: Iterable[Hooks], namespaces: Sequence[dict[str, Any]] = ()) -> None:
        """`namespaces` are the user's modules, which may have imported a function by its name."""
        self._hooks: dict[str, list[Hook]] = {}
        for target, hook in (pair for each in hooks for pair in each.items()):
            self._hooks.setdefault(target, []).append(hook)
        self._namespaces = namespaces
        self._found: list[tuple[Any, str, Any, Any]] = []
        self._wanted = list({target.partition(":")[0] for target in self._hooks})
        self._modules: list[bool] = []
        self._thread: int | None = None

    def _wrapped(self, original: Any, hook: Hook) -> Any:
        @functools.wraps(original)
        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            if self._thread != threading.get_ident():
                return original(*arguments, **keywords)
            return hook(original, *arguments, **keywords)

        wrapper.unpatched = unpatched(original)  # type: ignore[attr-defined]
        return wrapper

    def prepare(self) -> None:
        """Find what to replace, unless that is known. Someone may have imported or replaced a function since."""
        modules = [name in sys.modules for name in self._wanted]
        if modules == self._modules and all(
            _get(holder, name) is original for holder, name, original, _ in self._found
        ):
            return
        self._modules, self._found = modules, []
        aliases: dict[int, list[tuple[Any, str]]] = {}
        for namespace in self._namespaces:
            for name, value in list(namespace.items()):
                aliases.setdefault(id(value), []).append((namespace, name))
        for target, hooks in self._hooks.items():
            module, _, path = target.partition(":")
            *classes, name = path.split(".")
            holder = functools.reduce(lambda above, part: getattr(above, part, None), classes, sys.modules.get(module))
            if (original := getattr(holder, "__dict__", {}).get(name)) is not None:
                wrapper = functools.reduce(self._wrapped, hooks, original)
                places = [(holder, name), *aliases.pop(id(original), ())]
                self._found += [(*place, original, wrapper) for place in places]

    @contextmanager
    def applied(self) -> Iterator[None]:
        with _lock:
            count, thread = len(_undo), self._thread
            try:
                self.prepare()
                for holder, name, original, wrapper in self._found:
                    _undo.append((holder, name, original))
                    _set(holder, name, wrapper)
                self._thread = threading.get_ident()
                yield
            finally:
                self._thread = thread
                _restore(count)
