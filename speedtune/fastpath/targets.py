"""Find a library's function by name, and tell whether it is still the library's own."""

import os
import sys
from collections.abc import Callable
from itertools import repeat
from types import BuiltinFunctionType, FunctionType
from typing import Any

_UNSEEN = object()


class Target:
    """A name such as `PIL.Image:Image.resize`. Whatever the user has put there instead counts as their code."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.module, _, path = name.partition(":")
        *self._path, self.attribute = path.split(".")
        self.holder: Any = None
        self.approved: Any = _UNSEEN

    def stock(self) -> Any:
        """Return the library's own function, or None if it is missing, replaced, or not imported yet."""
        if self.holder is None:
            holder = sys.modules.get(self.module)
            for part in self._path:
                holder = getattr(holder, part, None)
            self.holder = holder
        value = getattr(self.holder, self.attribute, None)
        function = value.fget if type(value) is property else value
        if not self._is_the_librarys(function):
            return None
        self.approved = value
        return function

    def _is_the_librarys(self, function: Any) -> bool:
        if type(function) is FunctionType:
            package = str(getattr(sys.modules.get(self.module.partition(".")[0]), "__file__", None))
            code, home = function.__code__, package.removesuffix("__init__.py")
            is_inside = code.co_filename.startswith(home) or os.path.realpath(code.co_filename).startswith(home)
            return is_inside and code.co_name == self.attribute
        is_compiled = type(function) in (BuiltinFunctionType, type(str.join))
        return is_compiled and function.__name__ == self.attribute


def all_stock(*names: str) -> Callable[[], bool]:
    """Return a quick test that none of these functions has been replaced. A fast path asks it of those it skips."""
    targets = [Target(name) for name in names]
    NEEDED.extend(targets)
    attributes, holders, approved = [target.attribute for target in targets], list[Any](), [_UNSEEN]

    def test() -> bool:
        nonlocal holders, approved
        if list(map(getattr, holders, attributes, repeat(None))) == approved:
            return True
        if any(target.stock() is None for target in targets):
            return False
        holders, approved = [target.holder for target in targets], [target.approved for target in targets]
        return True

    return test


NEEDED: list[Target] = []
"""Every target that an imported adapter relies on, so that a test can look for them in the installed libraries."""
