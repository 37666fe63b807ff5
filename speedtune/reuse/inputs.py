"""All that some of a dataset's code can read, apart from files that it opens: attributes, globals and closures.

The walk is pickle's. It writes to a digest, and follows only those of a dataset's attributes that the code names.
"""

import dis
import inspect
import io
import json
import math
import os
import pickle
import re
import sys
import sysconfig
import time
import types
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_128

from speedtune.errors import one_line
from speedtune.identity.fingerprint import code_key
from speedtune.reuse.albumentations import settings_of
from speedtune.reuse.draws import GENERATORS
from speedtune.system.handles import Handles
from speedtune.system.patches import unpatched
from speedtune.system.signals import is_from_a_handler

Narrowed = Mapping[types.CodeType, types.CodeType]
"""For each function that is cut: the part of its code that counts."""

_OURS = os.path.dirname(os.path.dirname(__file__))
_LIBRARIES = tuple({path + os.sep for path in (_OURS, *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))})
_CLOCKS = [f"{name}{unit}" for name in ("time", "monotonic", "perf_counter", "process_time") for unit in ("", "_ns")]
_UNSTEADY = {
    **dict.fromkeys([*_CLOCKS, "localtime", "gmtime", "strftime", "ctime", "uuid1"], "the time"),
    **dict.fromkeys(["datetime.now", "datetime.utcnow", "datetime.today", "date.today", "Timestamp.now"], "the time"),
    **dict.fromkeys(["getpid", "get_worker_info", "current_process", "get_rank"], "which process it runs in"),
    **dict.fromkeys(["initial_seed", "urandom"], "a random number"),
}
_SHARED = ("multiprocessing.managers", "multiprocessing.sharedctypes", "multiprocessing.shared_memory")
_REFLECTION = {"getattr", "vars", "__dict__", "attrgetter", "methodcaller", "eval", "globals"}
_NEVER_RUN = {f"__{name}__" for name in ("new", "del", "repr", "getstate", "setstate", "post_init", "init_subclass")}
_MOST_SLOTS = 256
_MOST_MAPPED_BYTES = 1 << 30
_HASHED_AT_ONCE = 1 << 26


def is_users(code: types.CodeType) -> bool:
    return _is_users_file(code.co_filename)


@lru_cache(maxsize=1 << 14)
def _is_users_file(file: str) -> bool:
    return not (file.startswith((*_LIBRARIES, "<frozen")) or "site-packages" in file or "dist-packages" in file)


def _is_users_module(module: object) -> bool:
    name, file = vars(module).get("__name__", ""), vars(module).get("__file__")
    return name == "__main__" if file is None else _is_users_file(file)


@lru_cache(maxsize=1024)
def _is_users_class(kind: type) -> bool:
    """One that was sent to a trial by value has no module."""
    module = sys.modules.get(kind.__module__)
    is_python = not kind.__flags__ & 1 << 8  # immutable, as those written in C are
    return is_python and (module is None or _is_users_module(module))


def user_namespaces(datasets: Sequence[Any]) -> list[dict[str, Any]]:
    """The datasets' attributes and globals, and the user's modules. A trial may have been sent globals alone."""
    modules = [each for each in list(sys.modules.values()) if type(each) is types.ModuleType]
    functions = [getattr(kind, "__getitem__", None) for kind in set(map(type, datasets))]
    found = [vars(module) for module in modules if _is_users_module(module)]
    found += [
        each.__globals__ for each in functions if isinstance(each, types.FunctionType) and is_users(each.__code__)
    ]
    found += [vars(each) for each in datasets if hasattr(each, "__dict__")]
    return list({id(each): each for each in found}.values())


def _is_dataset(kind: type) -> bool:
    return hasattr(kind, "__getitem__") and (hasattr(kind, "__len__") or issubclass(kind, torch.utils.data.Dataset))


class Slots:
    """A quick look at whether any attribute or global has been set, or a container has grown."""

    def __init__(self, places: list[tuple[Mapping[str, Any], str]]) -> None:
        self._seen: list[list[Any]] = [[holder, name, *self._look(holder, name)] for holder, name in places]

    @staticmethod
    def _look(holder: Mapping[str, Any], name: str) -> tuple[Any, int]:
        value = unpatched(holder.get(name))
        return value, len(value) if isinstance(value, list | dict | set) else 0

    def changed(self) -> str | None:
        """The name of one that has since the last look. A file that is opened on first use is no change."""
        found = None
        for seen in self._seen:
            value, length = self._look(seen[0], seen[1])
            if value is not seen[2] or length != seen[3]:
                if seen[2] is not None or isinstance(value, int | float | str | tuple | list | dict | set):
                    found = str(seen[1])
                seen[2:] = value, length
        return found


@dataclass
class Inputs:
    digest: str = ""
    doubt: str | None = None
    """Why they cannot all be known, as the end of a sentence."""
    is_cut_short: bool = False
    """Whether the time ran out."""
    files: dict[str, None] = field(default_factory=dict)
    """Those that are held open."""
    has_memo: bool = False
    """Whether it calls a function that remembers its results."""
    generators: dict[int, Any] = field(default_factory=dict)
    steps: dict[int, Any] = field(default_factory=dict)
    """torchvision's transforms, by `id`."""
    arrays: list[np.ndarray] = field(default_factory=list)
    """Those that may hold images."""
    places: dict[tuple[int, str], tuple[Mapping[str, Any], str]] = field(default_factory=dict)
    instances: list[dict[str, Any]] = field(default_factory=list)
    """The attributes of each of the user's objects."""

    def slots(self) -> Slots:
        return Slots(list(self.places.values()))


class Surveyor:
    """It remembers the names that the code uses, which it takes a few passes to find."""

    def __init__(self, narrowed: Narrowed) -> None:
        self._narrowed, self._names = narrowed, set[str]()

    def survey(self, datasets: object, seconds: float = math.inf) -> Inputs:
        end = time.monotonic() + seconds
        while True:
            known, walk = len(self._names), _Walk(self._narrowed, self._names, end)
            try:
                walk.dump((datasets, os.getcwd()))
            except Exception as error:
                if is_from_a_handler(error):
                    raise
                walk.doubt(f"an object whose changes cannot be seen ({one_line(error)})")
            if len(self._names) == known or walk.inputs.is_cut_short:
                walk.inputs.digest = walk.hashed.hexdigest()
                return walk.inputs


def _node(*parts: Any) -> tuple[Any, ...]:
    """As an object's state, which pickle lets refer back to the object."""
    return tuple, (), parts


def _tokeniser_state(tokeniser: Any) -> Any:
    """Of one from Hugging Face's transformers, without what each call sets anew from its arguments."""
    backend = json.loads(tokeniser.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
    return vars(tokeniser) | {"_tokenizer": json.dumps(backend), "deprecation_warnings": None}


class _Walk(pickle.Pickler):
    def __init__(self, narrowed: Narrowed, names: set[str], end: float) -> None:
        self.hashed, self.inputs = hashed, inputs = xxh3_128(), Inputs()
        self._narrowed, self._names, self._handles = narrowed, names, Handles()
        self._classes: dict[type, list[Any]] = {}

        def write(content: Any) -> None:
            view = pickle.PickleBuffer(content).raw()
            for start in range(0, len(view), _HASHED_AT_ONCE):
                if time.monotonic() > end:
                    inputs.is_cut_short = True
                    raise TimeoutError
                hashed.update(view[start : start + _HASHED_AT_ONCE])

        super().__init__(types.SimpleNamespace(write=write), protocol=5, buffer_callback=write)

    def doubt(self, what: str) -> None:
        self.inputs.doubt = self.inputs.doubt or f"it reads {what}"

    def reducer_override(self, value: Any) -> Any:
        if value is tuple:
            return NotImplemented
        if isinstance(value, type):
            self._check_class(value)
            is_made = not _is_dataset(value)
            return _node(value.__qualname__, self._members(value), is_made and self._member(value, "__init__"))
        if isinstance(value, GENERATORS):
            self.inputs.generators[id(value)] = value
            return _node()
        if isinstance(value, types.FunctionType | types.BuiltinFunctionType):
            return self._function(value)
        if isinstance(value, types.MethodType):
            return _node(value.__func__, value.__self__)
        if isinstance(value, types.ModuleType):
            return _node(value.__name__, _is_users_module(value) and self._named(vars(value), sorted(vars(value))))
        if isinstance(value, staticmethod | classmethod | property) or type(value).__name__ in _WRAPPERS:
            self.inputs.has_memo |= type(value).__name__ in _MEMOS
            return _node([getattr(value, name, None) for name in ("__wrapped__", "fget", "func")])
        if type(value).__module__ in _SHARED or (isinstance(value, torch.Tensor) and value.is_shared()):
            self.doubt("memory that another process or a GPU can change")
            return _node()
        self._note(value)
        if isinstance(value, torch.Tensor):
            flat = value.detach().as_subclass(torch.Tensor).contiguous().reshape(-1)
            return _node(type(value), str(value.dtype), tuple(value.shape), flat.view(torch.uint8).numpy())
        if (handle := self._handles.of(value)) is not None:
            self.inputs.files |= dict.fromkeys(handle.files)
            return _node(handle.arguments, isinstance(value, np.ndarray) and self._unstamped(value))
        if isinstance(value, io.IOBase) and not isinstance(value, io.BytesIO | io.StringIO):
            return _node()
        kind: type = type(value)
        if hasattr(kind, "set_truncation_and_padding") and self._names.isdisjoint({"_tokenizer", "backend_tokenizer"}):
            return _node(kind, _tokeniser_state(value))
        if (settings := settings_of(value)) is not None:
            return _node(kind, settings)
        return self._instance(value) if _is_users_class(kind) else NotImplemented

    def _unstamped(self, mapped: np.ndarray) -> bytes | None:
        """Writing through a mapping need not change its file's times."""
        if mapped.flags.writeable and mapped.nbytes > _MOST_MAPPED_BYTES:
            self.doubt("a large memmap that can be written to, and is not opened with mode='r'")
        elif mapped.flags.writeable:
            return xxh3_128(np.ascontiguousarray(mapped).reshape(-1).view(np.uint8).data).digest()
        return None

    def _note(self, value: Any) -> None:
        if str(type(value).__module__).startswith("torchvision.transforms"):
            self.inputs.steps[id(value)] = value
        elif type(value) is torch.Tensor and value.dtype == torch.uint8 and value.ndim > 1:
            self.inputs.arrays.append(value.numpy())
        elif type(value) is np.ndarray and value.dtype == np.uint8 and value.ndim > 1:
            self.inputs.arrays.append(value)

    def _check_class(self, kind: type) -> None:
        if kind is torch.Generator and "seed" in self._names:
            self.doubt("a random number")

    def _function(self, function: Any) -> Any:
        code = getattr(function, "__code__", None)
        is_own = code is not None and is_users(code)
        if not is_own and (what := _UNSTEADY.get(function.__qualname__)):
            self.doubt(what)
        if code is None:
            holder = function.__self__
            return _node(function.__qualname__, None if isinstance(holder, types.ModuleType | type) else holder)
        cells = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # an empty cell
                cells[name] = cell.cell_contents
        cells.pop("__class__", None)
        if not is_own and code not in self._narrowed:
            environment = function in (os.getenv, os.path.expandvars) and dict(os.environ)
            return _node(function.__module__, function.__qualname__, cells, environment)
        code = self._narrowed.get(code, code)
        self._names |= _names_in(code)
        read = [self._resolve(chain, cells, function.__globals__) for chain in _chains(code)] if is_own else []
        return _node(code_key(code), function.__defaults__, function.__kwdefaults__, vars(function), read)

    def _resolve(self, chain: tuple[str, ...], cells: dict[str, Any], namespace: dict[str, Any]) -> Any:
        """What a name stands for, followed through the modules and libraries' classes that it names."""
        scope, name, *attributes = chain
        if scope == "import":
            value: Any = sys.modules.get(name)
        elif name in cells or scope == "local":
            value = cells.get(name)
        else:
            self._watch(namespace, name)
            value = namespace.get(name)
        for attribute in attributes:
            if isinstance(value, types.ModuleType):
                if _is_users_module(value):
                    self._watch(vars(value), attribute)
                value = vars(value).get(attribute)
            elif isinstance(value, type) and f"{value.__name__}.{attribute}" in _UNSTEADY:
                self.doubt(_UNSTEADY[f"{value.__name__}.{attribute}"])
            else:
                break
        return value

    def _watch(self, holder: Mapping[str, Any], name: str) -> None:
        if len(self.inputs.places) < _MOST_SLOTS and not isinstance(holder.get(name), types.ModuleType):
            self.inputs.places[id(holder), name] = holder, name

    def _is_named(self, name: str) -> bool:
        return name in self._names or not self._names.isdisjoint(_REFLECTION)

    def _named(self, holder: Mapping[str, Any], names: list[str]) -> dict[str, Any]:
        named = {name: holder[name] for name in names if self._is_named(name) and not name.startswith("__")}
        for name in named:
            self._watch(holder, name)
        return named

    def _member(self, kind: type, name: str) -> list[Any]:
        return [vars(base).get(name) for base in kind.__mro__ if _is_users_class(base)]

    def _members(self, kind: type) -> list[Any]:
        """Of a class of the user's. A library's base class may call any of them, so the names that it uses count."""
        if kind not in self._classes:
            found = self._classes[kind] = []
            for base in kind.__mro__[:-1] if _is_users_class(kind) else ():
                special = [
                    name for name in vars(base) if name.startswith("__") and name not in (*_NEVER_RUN, "__init__")
                ]
                members = {
                    name: vars(base)[name] for name in special if isinstance(vars(base)[name], types.FunctionType)
                }
                if _is_users_class(base):
                    ours = [name for name in vars(base) if not name.startswith("_abc")]
                    found.append(members | self._named(vars(base), ours))
                    continue
                for member in (*members.values(), *(each for name, each in vars(base).items() if name in self._names)):
                    if code := getattr(getattr(member, "fget", member), "__code__", None):
                        self._names |= _names_in(self._narrowed.get(code, code))
        return self._classes[kind]

    def _instance(self, value: Any) -> Any:
        kind = type(value)
        attributes = getattr(value, "__dict__", {})
        slots = {
            name: getattr(value, name, None)
            for base in kind.__mro__
            for name, member in vars(base).items()
            if isinstance(member, types.MemberDescriptorType)
        }
        if hasattr(value, "__dict__") and len(self.inputs.instances) < _MOST_SLOTS:
            self.inputs.instances.append(attributes)
        if _is_dataset(kind) and not isinstance(value, Mapping):
            for name in [name for name in dir(kind) if name in self._names and name not in attributes]:
                if isinstance(inspect.getattr_static(kind, name, None), int | float | str | tuple):
                    self._watch(attributes, name)  # a default of the class, which the instance may set
            attributes = self._named(attributes, list(attributes))
        elif callable(value):
            for name in attributes:
                self._watch(attributes, name)
        built_in = next((base for base in (dict, list, tuple, set, str, int, float) if isinstance(value, base)), None)
        return _node(kind.__qualname__, self._members(kind), attributes, slots, built_in and built_in(value))


_MEMOS = ("_lru_cache_wrapper", "cached_property")
_WRAPPERS = (*_MEMOS, "_tuplegetter", "member_descriptor", "getset_descriptor")


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _codes(inner)


@lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> frozenset[str]:
    """A text may name an attribute too, as for `hasattr` or `format`."""
    names = (name for each in _codes(code) for name in (*each.co_names, *each.co_consts))
    texts = [name for name in names if isinstance(name, str)]
    return frozenset([*texts, *(word for text in texts if "{" in text for word in re.findall(r"\w+", text))])


@lru_cache(maxsize=1024)
def _chains(code: types.CodeType) -> list[tuple[str, ...]]:
    """Each dotted name that it reads, after where its first part is found: 'global', 'local' or 'import'."""
    chains: list[list[str]] = []
    imported: dict[str, list[str]] = {}
    for each in _codes(code):
        chain: list[str] | None = None
        module: list[str] = []
        previous = ""
        for instruction in dis.get_instructions(each):
            action, name = instruction.opname, instruction.argval
            if action in ("LOAD_ATTR", "LOAD_METHOD") and chain is not None:
                chain.append(name)
            elif action in ("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL"):
                chains.append(chain := ["global", name])
            elif action.startswith(("LOAD_FAST", "LOAD_DEREF")):
                for one in name if isinstance(name, tuple) else (name,):
                    chains.append(chain := list(imported.get(one, ["local", one])))
            elif action == "IMPORT_NAME":
                module, chain = ["import", name], None
            elif action == "IMPORT_FROM":
                module = [*module[:2], name]
            elif action.startswith("STORE_") and previous.startswith("IMPORT_"):
                is_top = previous == "IMPORT_NAME" and module[1].partition(".")[0] == name
                imported[name] = ["import", name] if is_top else module
            elif action != "EXTENDED_ARG":
                chain = None
            previous = action
    return list(dict.fromkeys(map(tuple, chains)))
