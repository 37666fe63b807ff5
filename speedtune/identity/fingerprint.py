"""A digest of the user's objects that is the same in every process, and changes with their code or settings."""

import bisect
import dataclasses
import dis
import enum
import functools
import hashlib
import os
import random
import sys
import types
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from itertools import pairwise
from typing import Any, Literal

from speedtune.identity.keys import key_of
from speedtune.system.signals import is_from_a_handler

_DEPTH = 10
_LONGEST = 64
"""A longer container is data, not a setting, so only its length and total size count."""
_PLAIN = (int, float, str, tuple)
_FRAMEWORKS = {"torch", "torchvision", "numpy", "PIL", "speedtune"}

Detail = Literal["code", "data", "exact"]
"""'data' adds the sizes of files that are named. 'exact' adds paths and contents, and so does not survive a move."""

_essentials_only = ContextVar("essentials_only", default=False)
_READS_ALL = {"vars", "__dict__", "asdict", "items", "values", "DICT_MERGE", "DICT_UPDATE"}
"""Code that names one of these may read any setting."""


def fingerprint(value: object, detail: Detail = "code") -> str:
    walk = _Walk(detail)
    if _essentials_only.get():
        walk.describe(value)
        walk = _Walk(detail, walk.names)
    return key_of(walk.describe(value))[: 32 if detail == "exact" else 10]


@contextmanager
def essentials_only() -> Iterator[None]:
    """Make fingerprints ignore the epoch, and the settings of an `args` or a config that no code names."""
    token = _essentials_only.set(True)
    try:
        yield
    finally:
        _essentials_only.reset(token)


def name_of(value: object) -> str:
    if isinstance(value, functools.partial):
        return name_of(value.func)
    name = getattr(value, "__name__", None)
    return name.strip("<>") if isinstance(name, str) else type(value).__name__


class _Walk:
    """A traversal that describes an object. Given an earlier walk's `names` as `named`, it covers only essentials."""

    def __init__(self, detail: Detail, named: set[str] | None = None) -> None:
        self._detail, self._named = detail, named
        self.names: set[str] = set()
        """These are all the names by which the user's code, or a value of theirs, may look a setting up."""
        self._above: list[int] = []
        self._code: dict[object, str] = {}

    def describe(self, value: Any) -> object:
        """Return a value's description, or its type's name if inspecting it raises any error."""
        try:
            return self._describe(value)
        except Exception as error:
            if is_from_a_handler(error):
                raise
            return type(value).__name__

    def _describe(self, value: Any) -> object:
        if type(value).__name__ == "DistributedDataParallel":
            value = value.module  # The wrapper differs from rank to rank.
        if isinstance(value, enum.Enum):
            return value.name
        if value is None or isinstance(value, bool | int | float):
            return value
        if isinstance(value, str | os.PathLike):
            return self._text(value)
        if _is_generator(value):
            return type(value).__name__
        if id(value) in self._above or len(self._above) >= _DEPTH:
            return type(value).__name__
        self._above.append(id(value))
        try:
            return self._compound(value)
        finally:
            self._above.pop()

    def _text(self, value: Any) -> object:
        self.names.add(text := os.fsdecode(value))
        if self._detail == "exact":
            return text
        shown = "<path>" if os.path.isabs(text) else text
        return [shown, os.path.getsize(text)] if self._detail == "data" and os.path.isfile(text) else shown

    def _compound(self, value: Any) -> object:
        inner, exact = self.describe, self._detail == "exact"
        if isinstance(value, bytes | list | tuple | set | frozenset | Mapping):
            if len(value) > _LONGEST and not exact:
                return [len(value), _bulk(value)]
            parts = [inner(part) for part in (value.items() if isinstance(value, Mapping) else value)]
            return parts if isinstance(value, bytes | list | tuple) else sorted(parts, key=repr)
        if isinstance(value, range):
            return [value.start, value.stop, value.step] if exact else len(value)
        if _is_array(value):
            return [list(value.shape), str(value.dtype), self._content(value)]
        if isinstance(value, types.ModuleType):
            return value.__name__
        if isinstance(value, functools.partial):
            return inner([value.func, value.args, value.keywords])
        if isinstance(value, types.MethodType):
            return inner([value.__func__, value.__self__])
        if isinstance(value, type) or (isinstance(value, types.FunctionType) and is_users(value)):
            if value not in self._code:
                self._code[value] = key_of(self._class(value) if isinstance(value, type) else self._function(value))
            return self._code[value]
        if isinstance(value, types.FunctionType | types.BuiltinFunctionType):
            return value.__qualname__
        if _package(type(value)) == "torch" and type(value).__name__ == "dtype":
            return str(value)
        if any(str(base.__module__).startswith("torch.optim") for base in type(value).__mro__):
            return type(value).__name__  # An optimiser's or a scheduler's attributes change during training.
        if exact and _package(type(value)) == "pandas":
            return hashlib.sha256(value.to_csv().encode()).hexdigest() if hasattr(value, "to_csv") else None
        settings = self._essential(value, settings_of(value, exact))
        return [inner(type(value)), [[name, inner(part)] for name, part in sorted(settings.items())]]

    def _essential(self, holder: object, settings: dict[str, Any]) -> dict[str, Any]:
        if self._named is None:
            return settings
        if is_a_config(holder) and self._named.isdisjoint(_READS_ALL):
            return {name: part for name, part in settings.items() if name in self._named}
        has_epochs = hasattr(type(holder), "set_epoch")
        return {name: part for name, part in settings.items() if not (has_epochs and name.lstrip("_") == "epoch")}

    def _content(self, array: Any) -> object:
        if str(getattr(array, "device", "cpu")) != "cpu" or getattr(array, "requires_grad", False):
            return None
        if all(side <= 4 for side in array.shape) or (self._detail == "exact" and str(array.dtype) == "object"):
            return self.describe(array.tolist())
        if self._detail != "exact" or getattr(array, "filename", None):
            return self._text(array.filename) if getattr(array, "filename", None) else None
        flat = array.contiguous().view(sys.modules["torch"].uint8).numpy() if hasattr(array, "numpy") else array
        return hashlib.sha256(flat.tobytes()).hexdigest()

    def _class(self, kind: type) -> object:
        members = [
            [name, self.describe(member)]
            for base in kind.__mro__
            if is_users(base)
            for name, member in sorted((name, _unwrapped(member)) for name, member in vars(base).items())
            if isinstance(member, types.FunctionType) or (not name.startswith("_") and isinstance(member, _PLAIN))
        ]
        return [kind.__name__, [pair for pair in members if self._essential(kind, {str(pair[0]): None})]]

    def _function(self, function: types.FunctionType) -> object:
        """Describe a function's code and captures. An installed package's captures are skipped: they have no end."""
        code, is_own = function.__code__, not is_installed(function.__code__.co_filename)
        self.names |= names_in(code) if is_own else set()
        return [
            list(self._instructions(code)),
            *(self._of_a_capture(part) for _, part in (captured(function) if is_own else ())),
        ]

    def _of_a_capture(self, value: Any) -> object:
        if type(value) is dict and _essentials_only.get() and all(isinstance(key, str) for key in value):
            value = types.SimpleNamespace(**value)
        return self.describe(value)

    def _instructions(self, code: types.CodeType) -> Iterator[object]:
        """Yield the code's instructions, without its file, line numbers or docstring."""
        # Python compiles `module.function()` in another way when the import is in the same file or notebook cell.
        kept = [each for each in dis.get_instructions(code) if each.opname not in ("PUSH_NULL", "EXTENDED_ARG", "NOP")]
        offsets = [each.offset for each in kept]
        for instruction in kept:
            argument = instruction.argval
            if isinstance(argument, types.CodeType):
                yield from self._instructions(argument)
            elif instruction.opcode in dis.hasjrel:
                yield [instruction.opname, bisect.bisect_left(offsets, argument)]
            else:
                name = instruction.opname.replace("LOAD_METHOD", "LOAD_ATTR")
                yield [name, self.describe(argument) if name == "LOAD_CONST" else str(argument)]


def _unwrapped(member: Any) -> Any:
    return member.fget if isinstance(member, property) else getattr(member, "__func__", member)


def _bulk(values: Any) -> int:
    """Return the total size of a container's items. Paths count as zero, since they change when data is copied."""
    total = 0
    for part in values.values() if isinstance(values, Mapping) else () if isinstance(values, bytes) else values:
        for piece in part if type(part) is tuple else (part,):
            if isinstance(piece, str):
                total += 0 if (os.sep in piece and " " not in piece) or piece.startswith(os.sep) else len(piece)
            elif isinstance(piece, list | bytes | dict):
                total += len(piece)
            elif isinstance(size := getattr(piece, "nbytes", None), int):
                total += size
    return total


def settings_of(value: object, exact: bool) -> dict[str, object]:
    """Return an object's attributes, except a library's own bookkeeping, which changes with its version or state."""
    slots = [name for base in type(value).__mro__ if is_users(base) for name in getattr(base, "__slots__", ())]
    attributes = {name: getattr(value, name, None) for name in slots} | dict(getattr(value, "__dict__", {}))
    if _package(type(value)) in sys.stdlib_module_names and not _is_a_bag(value):
        return {}

    def counts(name: str, part: object) -> bool:
        if name == "_modules" or not name.startswith("_"):
            return name != "training"
        # Private containers and handles are taken for caches, which fill with use.
        fixed = isinstance(part, _PLAIN) or callable(part) or _is_array(part) or _is_generator(part)
        return is_users(type(value)) and (fixed or exact)

    return {name: part for name, part in attributes.items() if counts(name, part)}


def _is_a_bag(value: object) -> bool:
    return type(value).__name__ in ("SimpleNamespace", "Namespace")


def _is_generator(value: object) -> bool:
    theirs = _package(type(value)) in ("numpy", "torch") and type(value).__name__ in ("Generator", "RandomState")
    return theirs or type(value) is random.Random


def _is_array(value: object) -> bool:
    is_theirs = any(_package(base) in ("numpy", "torch") for base in type(value).__mro__)
    return is_theirs and not isinstance(value, type) and hasattr(value, "tolist")


def _package(value: object) -> str:
    return str(getattr(value, "__module__", None) or "").partition(".")[0]


def is_users(value: object) -> bool:
    name = _package(value)
    return name == "__main__" or not (name in _FRAMEWORKS or name in sys.stdlib_module_names)


def is_installed(file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file


def captured(function: types.FunctionType) -> Iterator[tuple[str, object]]:
    """Yield the defaults, closure variables and globals that a function refers to, each with its name."""
    yield "defaults", function.__defaults__
    yield "defaults", function.__kwdefaults__
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The cell may be empty.
            yield name, cell.cell_contents
    used = {
        (name, attribute if _is_own_module(function.__globals__.get(name)) else "")
        for name, attribute in _global_names(function.__code__)
    }
    for name, attribute in sorted(used):
        found = function.__globals__.get(name)
        yield attribute or name, vars(found).get(attribute) if attribute else found


def names_in(code: types.CodeType) -> set[str]:
    names = {*code.co_names, *(each.opname for each in dis.get_instructions(code))}
    names |= {each for each in code.co_consts if isinstance(each, str)}
    return names.union(*(names_in(inner) for inner in code.co_consts if isinstance(inner, types.CodeType)))


def is_a_config(value: object) -> bool:
    """Return whether a value is an `args` namespace, or a user's class or dataclass with settings and no methods."""
    kind = value if isinstance(value, type) else type(value)
    generated = dataclasses.is_dataclass(kind)
    methods = [
        name
        for base in kind.__mro__[:-1]
        for name, member in vars(base).items()
        if callable(_unwrapped(member)) and not (name == "__init__" or (generated and name.startswith("__")))
    ]
    return _is_a_bag(value) or (is_users(kind) and not methods)


def _is_own_module(value: object) -> bool:
    if not isinstance(value, types.ModuleType) or is_installed(getattr(value, "__file__", None) or ""):
        return False
    return value.__name__.partition(".")[0] not in _FRAMEWORKS | sys.stdlib_module_names


def _global_names(code: types.CodeType) -> set[tuple[str, str]]:
    """Return the globals that the code loads, each with the attribute that it then takes from it, if any."""
    names = {
        (one.argval, following.argval if following.opname in ("LOAD_ATTR", "LOAD_METHOD") else "")
        for one, following in pairwise(dis.get_instructions(code))
        if one.opname == "LOAD_GLOBAL"
    }
    return names.union(*(_global_names(inner) for inner in code.co_consts if isinstance(inner, types.CodeType)))
