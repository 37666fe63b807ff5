"""Find the user's functions that a loader may call, and swap in their rewritten code while batches are made.

Only attributes, closures and globals are followed, so none of the user's code runs. A function that is missed runs as
it is.
"""

import gc
import sys
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from speedtune.fastpath.patches import copy_of, exchange
from speedtune.fastpath.values import ATOMS, package_of
from speedtune.regions.known import NAMES
from speedtune.regions.rewriting import rewrite
from speedtune.system.torch_internals import compiled_function, has_layers, trace_instead

_MOST_OBJECTS, _MOST_ITEMS = 2000, 64
_LIBRARIES = {"PIL", "cv2", "datasets", "h5py", "librosa", "numba", "numpy", "pandas", "scipy", "soundfile", "timm"}
_LIBRARIES |= {"speedtune", "torch", "torchaudio", "torchcodec", "torchvision", "transformers"}
_LIBRARIES |= {"SimpleITK", "albucore", "albumentations", "av", "decord", "monai", "nibabel", "pydicom"}
_LIBRARIES |= sys.stdlib_module_names
"""Their code is left to the adapters, but their objects may hold the user's."""


class Rewrites:
    """The functions that have regions. It is applied and undone as a `Patch` is."""

    def __init__(self) -> None:
        self._codes: WeakKeyDictionary[FunctionType, tuple[CodeType, CodeType] | None] = WeakKeyDictionary()
        self.has_looked = False

    def add(self, *roots: Any) -> None:
        """Rewrite the functions that can be reached from these objects, unless that has been tried."""
        self.has_looked, files = True, defaultdict[str, list[FunctionType]](list)
        for function in _functions_in(roots):
            if function not in self._codes:
                self._codes[function] = None
                if not NAMES.isdisjoint(function.__code__.co_names):
                    files[function.__code__.co_filename].append(function)
        for functions in files.values():
            with suppress(SyntaxError, ValueError, RecursionError):
                self._codes.update({each: (each.__code__, code) for each, code in rewrite(functions).items()})

    def apply(self) -> None:
        for function, codes in list(self._codes.items()):
            if codes and function.__code__ is codes[0]:
                trace_instead(function, copy_of(function))
                function.__code__ = codes[1]

    def undo(self) -> None:
        for function, codes in list(self._codes.items()):
            if codes:
                trace_instead(function, None)
                exchange(function, "__code__", codes[1], codes[0])


def _functions_in(roots: tuple[Any, ...]) -> list[FunctionType]:
    waiting, seen, compiled = deque(roots), dict[int, Any](), set[int]()
    while waiting and len(seen) < _MOST_OBJECTS:
        if type(value := waiting.popleft()) not in ATOMS and id(value) not in seen:
            seen[id(value)] = value
            if type(value) is FunctionType and (inner := compiled_function(value)):
                compiled.add(id(inner))
            else:
                waiting.extend(_parts_of(value))
    found = [each for each in seen.values() if type(each) is FunctionType and id(each) not in compiled]
    return [each for each in found if package_of(each) not in _LIBRARIES and not compiled_function(each)]


def _parts_of(value: Any) -> Iterator[Any]:
    kind = type(value)
    if kind is FunctionType:
        for cell in value.__closure__ or ():
            yield from gc.get_referents(cell)
        names = set() if package_of(value) in _LIBRARIES else set(_names_in(value.__code__))
        for each in map(value.__globals__.get, names):
            is_own_module = type(each) is ModuleType and each.__name__.partition(".")[0] not in _LIBRARIES
            yield from map(vars(each).get, names) if is_own_module else [each]
    elif kind in (list, tuple, dict):
        yield from islice(value.values() if kind is dict else value, _MOST_ITEMS)
    elif kind in (partial, MethodType, staticmethod, classmethod):
        yield from (part for part in gc.get_referents(value) if type(part) is not type)
    elif issubclass(kind, type):
        for base in value.__mro__:
            if str(vars(base).get("__module__", "builtins")).partition(".")[0] not in _LIBRARIES:
                yield from (member for name, member in vars(base).items() if name != "__init__")
    elif kind is not ModuleType:
        with suppress(AttributeError):
            attributes = object.__getattribute__(value, "__dict__")
            yield from () if has_layers(attributes) else [kind]  # A model may be compiled, or run on another thread.
            yield from attributes.values()


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        yield from _names_in(constant) if isinstance(constant, CodeType) else ()
