"""Find a library's function by name, and tell whether it is still the library's own."""

import os
import sys
from collections.abc import Callable, Iterable
from itertools import repeat
from types import BuiltinFunctionType, FunctionType, MethodWrapperType
from typing import Any

_UNSEEN = object()
_NO_METHOD = (type(None), MethodWrapperType)
_METHODS = frozenset({"forward", "transform", "make_params", "get_params", "_erase", "_call_kernel", "check_inputs"})


class Target:
    """A library function, named like `PIL.Image:Image.resize`. A replacement for it counts as the user's code."""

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
        if type(value).__name__ == "cython_function_or_method":  # h5py wraps its methods to take its lock.
            function = getattr(value, "__wrapped__", None)
        if not is_stock(function, self.module, self.attribute):
            return None
        self.approved = value
        return function


def is_stock(function: Any, module: str, name: str) -> bool:
    """Return whether `function` is the original `name` from the package of `module`, rather than a replacement."""
    if type(function) is FunctionType:
        package = str(getattr(sys.modules.get(module.partition(".")[0]), "__file__", None))
        code, home = function.__code__, package.removesuffix("__init__.py")
        is_inside = code.co_filename.startswith(home) or os.path.realpath(code.co_filename).startswith(home)
        return is_inside and code.co_name == name
    return type(function) in (BuiltinFunctionType, type(str.join)) and function.__name__ == name


def has_stock_methods(holder: Any, library: str, names: Iterable[str]) -> bool:
    """Return whether each of these methods that a class or module has is the library's own, or else torch's."""
    methods = [method for name in names if type(method := getattr(holder, name, None)) not in _NO_METHOD]
    return all(any(is_stock(each, home, _code_name(each)) for home in (library, "torch")) for each in methods)


def _code_name(function: Any) -> str:
    """Return the name that a function was defined under, since a library may have several names for it."""
    return function.__code__.co_name if type(function) is FunctionType else ""


def is_customised(step: Any) -> bool:
    """Return whether the user has put a hook or a method of their own on a transform."""
    from speedtune.system.torch_internals import has_hooks  # Looking up a stored result must not import torch.

    return has_hooks(step) or not _METHODS.isdisjoint(vars(step))


def all_stock(*names: str) -> Callable[[], bool]:
    """Return a quick test that none of these functions has been replaced. Fast paths test the ones that they skip."""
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
"""This lists every target that an imported adapter relies on, so that a test can check that each one exists."""
