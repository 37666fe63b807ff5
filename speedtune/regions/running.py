"""A region as the rewritten function calls it."""

import ast
import sys
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import zip_longest
from typing import Any

import numpy as np
import torch

from speedtune.cache.calls import key_of
from speedtune.fastpath.cached_calls import CachedCall, Site, version_of
from speedtune.fastpath.fallback import or_else
from speedtune.fastpath.reasons import is_the_users
from speedtune.fastpath.scope import current
from speedtune.fastpath.stamps import Unknown
from speedtune.fastpath.tracing import is_ours
from speedtune.fastpath.values import Description, numerics, package_of
from speedtune.regions.inputs import evaluator
from speedtune.regions.known import is_the_librarys
from speedtune.regions.purity import Effects, names_in
from speedtune.system.torch_internals import print_options


def _is_debugged() -> bool:
    return (function := sys.gettrace()) is not None and not is_ours(function)


def _is_known(evaluate: Any, roots: tuple[Any, ...], function: str | None) -> bool:
    """Return whether an input is the library's function of that name, or else has a description. It may also raise."""
    (value,) = evaluate(*roots)
    return is_the_librarys(value, function) if function else bool(Description().of((value,)))


class _Uncached:
    """The stand-in for a `CachedCall`, with which the statements just run."""

    is_hit = False

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        pass

    def reads(self, path: Any) -> Any:
        return path

    def store(self, result: Any, sliced: Any) -> None:
        pass


class Region:
    """A run of pure statements. Its key is their text, and the value of all that they read from outside."""

    uncached = _Uncached()

    def __init__(self, effects: Effects, outputs: Sequence[str]) -> None:
        """A local that only some branches assign may keep its earlier value, so such an output is an input too."""
        kept = [ast.Name(name) for name in outputs if name not in effects.bound]
        self._chains = [*(node for node, _ in effects.functions.values()), *effects.reads.values(), *kept]
        self.roots = sorted(names_in(self._chains))
        self._names, self._methods = [name for _, name in effects.functions.values()], sorted(effects.methods)
        text = "\n".join(map(ast.unparse, effects.statements))
        self._text, self._site = key_of((text, outputs, self._names, sys.version)), Site("regions")
        parts = (part for each in effects.statements for part in ast.walk(each))
        self._formats = "builtins.str" in self._names or any(isinstance(x, ast.JoinedStr | ast.Mod) for x in parts)
        self._approved: list[Any] | None = None
        self._versions: list[Any] = []

    @cached_property
    def _evaluate(self) -> Any:
        return evaluator(self.roots, self._chains)

    def enter(self, *roots: Any) -> CachedCall | _Uncached:
        """Look the statements up. They always run for a debugger or any other tracer."""
        self._site.is_reported = is_the_users(sys._getframe(1).f_code.co_filename)  # Nobody can mend a library's.
        if (scope := current.scope) is None or not self._site.is_open(scope) or _is_debugged():
            return self.uncached
        return self._site.look_up(scope, lambda: self._inputs(roots), lambda: self._blame(roots)) or self.uncached

    @cached_property
    def _evaluate_each(self) -> list[Any]:
        return [evaluator(self.roots, [chain]) for chain in self._chains]

    def _blame(self, roots: tuple[Any, ...]) -> str:
        """Name the region by the first of its inputs that cannot be part of a key, if there is one."""
        for chain, evaluate, name in zip_longest(self._chains, self._evaluate_each, self._names):
            if not or_else(partial(_is_known, evaluate, roots, name), False):
                return f"regions that read {ast.unparse(chain)}"
        return ""

    def _inputs(self, roots: tuple[Any, ...]) -> Any:
        values, count = self._evaluate(*roots), len(self._names)
        methods = [vars(torch.Tensor).get(name) for name in self._methods]
        if (called := [*map(id, values[:count]), *map(id, methods)]) != self._approved:
            is_patched = any(each and package_of(each) != "torch" for each in methods)
            if is_patched or not all(map(is_the_librarys, values, self._names)):
                raise Unknown
            self._approved, self._alive = called, (values[:count], methods)
            libraries = sorted({name.partition(".")[0] for name in self._names})
            self._versions = [key_of(list(map(version_of, libraries)))]
        printing = (*np.get_printoptions().values(), *print_options()) if self._formats else ()
        return self._text, *self._versions, *numerics(), *printing, values[count:]
