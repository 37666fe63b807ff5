"""Describe values by their content, for the keys of the call cache. None of the user's code runs meanwhile."""

import os
import stat
import sys
import warnings
from collections import OrderedDict
from collections.abc import Callable
from enum import Enum
from functools import lru_cache
from pathlib import PosixPath
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from xxhash import xxh3_128_digest

from speedtune.cache.private_pages import MEMORY
from speedtune.fastpath.scope import current
from speedtune.fastpath.stacking import is_dense
from speedtune.fastpath.stamps import MOST_BYTES, Unknown, is_settled
from speedtune.system.torch_internals import has_hooks, torch_is_plain, uses_nnpack

ATOMS = frozenset({type(None), type(...), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device})
"""The `repr` of one of these gives its whole value."""
_MOST_ITEMS, _LONG_BYTES = 20_000, 256
_PLAIN_OBJECTS = ("torch", "huggingface_hub", *sys.stdlib_module_names)

DESCRIBERS: dict[type, Callable[["Description", Any], Any]] = {}
"""Adapters add their libraries' types here. A describer returns what `Description.of` does."""


class Content(NamedTuple):
    """The bytes that a reader reads. `is_settled` marks a file that was not just written, so will likely be reread."""

    data: Any
    is_settled: bool = False


def file_content(path: object) -> Content:
    """Return a regular file's content. Anything else is `Unknown`, since reading a pipe would consume its input."""
    if type(path) not in (str, np.str_, PosixPath):
        raise Unknown
    if (scope := current.scope) is None:
        return _read(str(path))
    if fetched := scope.fetched(name := str(path)):
        fetched.file.close()
        content = Content(fetched.data, is_settled=True)
    else:
        with scope.opening(name):
            content = _read(name)
    scope.admission.source_bytes += len(content.data)
    return content


def _read(name: str) -> Content:
    status = os.stat(name)
    if not stat.S_ISREG(status.st_mode) or not 0 < status.st_size <= MOST_BYTES:
        raise Unknown
    descriptor = os.open(name, os.O_RDONLY)
    try:
        data = os.read(descriptor, status.st_size + 1)
    finally:
        os.close(descriptor)
    if len(data) != status.st_size:
        raise Unknown
    return Content(data, is_settled(status))


def numerics() -> tuple[Any, ...]:
    """Return the settings of this process that can change a computed result, or make a warning more than a note."""
    if not torch_is_plain() or torch.is_autocast_enabled("cpu"):
        raise Unknown
    onednn: Any = torch.backends.mkldnn
    precisions = [getattr(getattr(onednn, name, None), "fp32_precision", None) for name in ("matmul", "conv")]
    keeps_denormals = sys.float_info.min / 2 > 0  # `torch.set_flush_denormal` has no getter.
    kernels = [torch.get_num_threads(), onednn.enabled, uses_nnpack(), keeps_denormals]
    if cv2 := sys.modules.get("cv2"):
        kernels += cv2.useOptimized(), cv2.ipp.useIPP(), cv2.ipp.useIPP_NotExact(), cv2.getNumThreads()
    raised = _digest_of(tuple[Any, ...](warnings.filters)), *np.geterr().values()
    if not {"call", "log", "print"}.isdisjoint(raised):  # NumPy would run a handler, which a hit cannot repeat.
        raise Unknown
    return np.__version__, str(torch.__version__), *kernels, *precisions, *raised


@lru_cache(64)
def _digest_of(filters: tuple[Any, ...]) -> bytes:
    return xxh3_128_digest(repr(filters).encode())


def memory_of(value: Any) -> np.ndarray:
    """Return the bytes of a tensor's storage, or those from an array's lowest element to its highest, as a view."""
    if type(value) is torch.Tensor:
        start, size = (storage := value.untyped_storage()).data_ptr(), storage.nbytes()
    else:
        reaches = [(length - 1) * step for length, step in zip(value.shape, value.strides, strict=True)]
        start = value.__array_interface__["data"][0] + sum(min(0, reach) for reach in reaches)
        size = sum(map(abs, reaches)) + value.itemsize if value.size else 0
    buffer: Any = MEMORY.from_address(start) if size else b""
    return np.frombuffer(buffer, np.uint8, size)


class Description:
    """The values that one call reads or returns. Instances of classes from `library` are described by their state."""

    def __init__(self, library: str | None = None) -> None:
        self._library = library
        self.mutable: dict[int, tuple[int, Any]] = {}
        """This maps the `id` of each value that can be changed in place to its number and the value."""
        self.arrays: list[Any] = []
        self.has_content, self.is_settled = False, True
        """Content comes from stored data. If it is settled, it will likely be seen again."""

    def of(self, value: Any) -> Any:
        """Return a value whose `repr` gives all that a library can see of this one, or raise `Unknown`."""
        kind: Any = type(value)
        if kind in ATOMS:
            return (len(value), xxh3_128_digest(value)) if kind is bytes and len(value) > _LONG_BYTES else value
        if kind is tuple or kind is torch.Size:
            return kind.__name__, self._items(value)
        if kind is Content:
            self.trace(value.is_settled)
            return "content", xxh3_128_digest(value.data)
        if (fixed := _immutable(kind)) is not None:
            return kind.__name__, fixed(self, value)
        if id(value) in self.mutable:
            return "same", self.mutable[id(value)][0]
        self.mutable[id(value)] = len(self.mutable), value
        if kind is list or (kind is set and not value):
            return kind.__name__, self._items(value)
        if kind is dict or kind is OrderedDict:
            return kind.__name__, self._items(value), self._items(value.values())
        if kind is np.ndarray or kind is np.memmap:
            return kind.__name__, value.flags.writeable, self._array(value, value)
        if kind is torch.Tensor and is_dense(value) and not vars(value):
            size, memory = value.element_size(), memory_of(value)
            layout = value.storage_offset() * size * bool(value.numel()), [step * size for step in value.stride()]
            return value.dtype, self._array(value, np.ndarray(value.shape, f"V{size}", memory, *layout))
        if kind in DESCRIBERS:
            return kind.__name__, DESCRIBERS[kind](self, value)
        if self._library and is_unpatched(kind, self._library) and not has_hooks(value):
            return kind.__module__, kind.__qualname__, self.of(vars(value))
        raise Unknown

    def trace(self, is_lasting: bool) -> None:
        """Record that a value comes from stored data."""
        self.has_content, self.is_settled = True, self.is_settled and is_lasting

    def _items(self, items: Any) -> list[Any]:
        if len(items) > _MOST_ITEMS:
            raise Unknown
        return list(items) if ATOMS.issuperset(map(type, items)) else [self.of(item) for item in items]

    def _array(self, value: Any, array: np.ndarray) -> tuple[Any, ...]:
        if array.nbytes > MOST_BYTES or array.dtype.kind not in "biufcSUV" or array.dtype.names:
            raise Unknown
        if array.dtype.metadata or np.dtype(array.dtype.str).char != array.dtype.char:  # Its name does not say all.
            raise Unknown
        self.arrays.append(value)
        return array.dtype.str, array.shape, array.strides, xxh3_128_digest(array.ravel("K").view(np.uint8).data)


def are_identical(one: Any, other: Any, library: str | None = None) -> bool:
    """Return whether two values agree in every type, byte and stride, or raise `Unknown`."""
    return repr(Description(library).of(one)) == repr(Description(library).of(other))


@lru_cache(1024)
def _immutable(kind: type) -> Callable[[Description, Any], Any] | None:
    """Return the describer of a type whose instances never change, or None for any other type."""
    module = kind.__module__.partition(".")[0]
    if kind is slice:
        return lambda description, value: description.of((value.start, value.stop, value.step))
    if kind is PosixPath or (module == "numpy" and issubclass(kind, np.dtype)):
        return lambda description, value: str(value)
    if module == "numpy" and issubclass(kind, np.number | np.bool_ | np.str_):
        return lambda description, value: value.tobytes()
    if issubclass(kind, Enum) and module in ("PIL", "monai", "torchcodec", "torchvision", "transformers"):
        return lambda description, value: value.name
    return _scalar_type if kind is type else None


def _scalar_type(description: Description, kind: type) -> str:
    if kind not in ATOMS and not (kind.__module__ == "numpy" and issubclass(kind, np.generic)):
        raise Unknown
    return repr(kind)


def is_unpatched(kind: type, library: str) -> bool:
    """Return whether a class is a library's own, with no method that has been replaced by other code."""
    members = [member for base in kind.__mro__[:-1] for member in vars(base).values() if type(member) is FunctionType]
    return kind.__module__.partition(".")[0] == library and _are_from(tuple(members), library)


@lru_cache(256)
def _are_from(functions: tuple[FunctionType, ...], library: str) -> bool:
    return {package_of(function) for function in functions} <= {library, *_PLAIN_OBJECTS}


def package_of(function: FunctionType) -> str:
    """Return the package whose code a function runs. `functools.wraps` does not change this."""
    return str(function.__globals__.get("__name__")).partition(".")[0]
