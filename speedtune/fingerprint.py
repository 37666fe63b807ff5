"""A digest of the user's objects that is the same in every process, and changes with their code or settings."""

import bisect
import dis
import enum
import functools
import os
import sys
import types
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from speedtune.workload import key_of

_DEPTH = 10
_LONGEST = 64
"""A longer container is data, not a setting, and only its length and bulk count."""
_PLAIN = (int, float, str, tuple)
_FRAMEWORKS = {"torch", "torchvision", "numpy", "PIL", "speedtune"}


def fingerprint(value: object) -> str:
    return key_of(_describe(value, ()))[:10]


def name_of(value: object) -> str:
    if isinstance(value, functools.partial):
        return name_of(value.func)
    name = getattr(value, "__name__", None)
    return name.strip("<>") if isinstance(name, str) else type(value).__name__


def _describe(value: Any, above: tuple[int, ...]) -> object:
    if type(value).__name__ == "DistributedDataParallel":
        value = value.module  # the wrapper differs from rank to rank
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, bool | int | float):
        return value
    if isinstance(value, str | os.PathLike):
        return "<path>" if os.path.isabs(value) else str(value)
    if id(value) in above or len(above) >= _DEPTH:
        return type(value).__name__
    inner = functools.partial(_describe, above=(*above, id(value)))
    if isinstance(value, bytes | list | tuple | set | frozenset | Mapping):
        if len(value) > _LONGEST:
            return [len(value), _bulk(value)]
        parts = [inner(part) for part in (value.items() if isinstance(value, Mapping) else value)]
        return parts if isinstance(value, bytes | list | tuple) else sorted(parts, key=repr)
    if _is_array(value):
        small = all(side <= 4 for side in value.shape) and str(getattr(value, "device", "cpu")) == "cpu"
        weight = getattr(value, "requires_grad", False)
        return [list(value.shape), str(value.dtype), inner(value.tolist()) if small and not weight else None]
    if isinstance(value, types.ModuleType):
        return value.__name__
    if isinstance(value, functools.partial):
        return inner([value.func, value.args, value.keywords])
    if isinstance(value, types.MethodType):
        return inner([value.__func__, value.__self__])
    if isinstance(value, types.FunctionType) and _is_users(value):
        return [list(_instructions(value.__code__)), *map(inner, _captured(value))]
    if isinstance(value, type):
        methods = [
            [name, inner(member)]
            for base in value.__mro__
            if _is_users(base)
            for name, member in sorted((name, _unwrapped(member)) for name, member in vars(base).items())
            if isinstance(member, types.FunctionType) or (not name.startswith("_") and isinstance(member, _PLAIN))
        ]
        return [value.__name__, methods]
    if isinstance(value, types.FunctionType | types.BuiltinFunctionType):
        return value.__qualname__
    if _package(type(value)) == "torch" and type(value).__name__ == "dtype":
        return str(value)
    if any(base.__module__.startswith("torch.optim") for base in type(value).__mro__):
        return type(value).__name__  # an optimiser's or a schedule's attributes change as it trains
    return [inner(type(value)), [[name, inner(part)] for name, part in sorted(_settings(value).items())]]


def _unwrapped(member: Any) -> Any:
    return member.fget if isinstance(member, property) else getattr(member, "__func__", member)


def _bulk(values: Any) -> int:
    """The sum of its parts' sizes. Paths count for nothing, since they change when data is copied."""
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


def _settings(value: object) -> dict[str, object]:
    """Attributes, less those that are a library's own bookkeeping and change with its version or state."""
    slots = [name for base in type(value).__mro__ if _is_users(base) for name in getattr(base, "__slots__", ())]
    attributes = {name: getattr(value, name, None) for name in slots} | dict(getattr(value, "__dict__", {}))
    if _package(type(value)) in sys.stdlib_module_names and not isinstance(value, types.SimpleNamespace):
        return {}
    return {
        name: part
        for name, part in attributes.items()
        if name == "_modules" or (_is_private_setting(value, part) if name.startswith("_") else name != "training")
    }


def _is_private_setting(owner: object, part: object) -> bool:
    """Private containers and handles are taken for caches, which fill with use."""
    fixed = isinstance(part, (*_PLAIN, types.FunctionType)) and not isinstance(part, bool)
    return _is_users(type(owner)) and (fixed or _is_array(part) or _package(type(part)) == "torchvision")


def _is_array(value: object) -> bool:
    return any(_package(base) in ("numpy", "torch") for base in type(value).__mro__) and hasattr(value, "tolist")


def _package(value: object) -> str:
    return (getattr(value, "__module__", None) or "").partition(".")[0]


def _is_users(value: object) -> bool:
    return _package(value) == "__main__" or _package(value) not in _FRAMEWORKS | sys.stdlib_module_names


def _instructions(code: types.CodeType) -> Iterator[object]:
    """What the code does, without its file, line numbers or docstring."""
    # Python compiles `module.function()` in another way when the import is in the same file or notebook cell.
    kept = [each for each in dis.get_instructions(code) if each.opname not in ("PUSH_NULL", "EXTENDED_ARG", "NOP")]
    offsets = [each.offset for each in kept]
    for instruction in kept:
        argument = instruction.argval
        if isinstance(argument, types.CodeType):
            yield from _instructions(argument)
        elif instruction.opcode in dis.hasjrel:
            yield [instruction.opname, bisect.bisect_left(offsets, argument)]
        else:
            yield [instruction.opname.replace("LOAD_METHOD", "LOAD_ATTR"), _describe(argument, ())]


def _captured(function: types.FunctionType) -> Iterator[object]:
    yield function.__defaults__
    yield function.__kwdefaults__
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # an empty cell
            yield cell.cell_contents
    for name in sorted(_global_names(function.__code__) & function.__globals__.keys()):
        yield function.__globals__[name]


def _global_names(code: types.CodeType) -> set[str]:
    names = {instruction.argval for instruction in dis.get_instructions(code) if instruction.opname == "LOAD_GLOBAL"}
    return names.union(*(_global_names(inner) for inner in code.co_consts if isinstance(inner, types.CodeType)))
