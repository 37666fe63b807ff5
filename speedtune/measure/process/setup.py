"""Pickle the job by value, so that lambdas and classes from a script or a notebook cell reach the trials.

Open files are reopened there. Large arrays are written to one file, which all trials map. GPU tensors travel through
the CPU, one at a time, and return to a GPU only in a trial, since a process that has started CUDA cannot fork trials.
"""

import io
import mmap
import pickle
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.nn.utils.parametrize import is_parametrized

from speedtune.system.handles import Handles
from speedtune.system.pickling import Pickler
from speedtune.system.torch_internals import typed, untyped

_LARGE = 1 << 22

Place = tuple[int, int]


@dataclass(frozen=True)
class Packed:
    pickled: bytes
    buffers: Sequence[pickle.PickleBuffer]  # These are views of the user's own memory, not copies.
    has_gpu_tensors: bool

    def write_buffers(self, path: Path) -> list[Place]:
        places = []
        with path.open("wb") as file:
            for buffer in self.buffers:
                places.append((file.seek(-file.tell() % mmap.PAGESIZE, io.SEEK_CUR), file.write(buffer.raw())))
        return places


def pack(value: object) -> Packed:
    buffers: list[pickle.PickleBuffer] = []

    def is_small(buffer: pickle.PickleBuffer) -> bool:
        if is_large := buffer.raw().nbytes >= _LARGE:
            buffers.append(buffer)
        return not is_large

    (pickler := _JobPickler(file := io.BytesIO(), 5, is_small)).dump(value)
    return Packed(file.getvalue(), buffers, pickler.has_gpu_tensors)


def as_bytes(value: object) -> bytes:
    _JobPickler(file := io.BytesIO(), 5).dump(value)
    return file.getvalue()


def mapped_buffers(path: Path | None, places: Sequence[Place]) -> list[memoryview]:
    """Map the file of large arrays copy-on-write, so that what a trial writes to an array stays private to it."""
    if path is None:
        return []
    with path.open("rb") as file:
        mapped = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    return [mapped[start : start + length] for start, length in places]


def place_tensors(place: Callable[[torch.device], torch.device]) -> None:
    """Unpickle all later GPU tensors onto the device that `place` returns for their original device."""
    _placing[:] = [place]


_placing: list[Callable[[torch.device], torch.device]] = [lambda device: torch.device("cpu")]


def _device_of(value: Any) -> torch.device:
    return value.device


class _JobPickler(Pickler):
    """A pickler that also handles GPU tensors, open files, parametrized modules and views of large arrays."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._handles, self._storages, self._wholes = Handles(), dict[int, Any](), dict[int, np.ndarray]()
        self._moved, self.has_gpu_tensors = dict[int, _Moved](), False

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.TypedStorage:
            storage = untyped(value)
            if (device := _device_of(storage)).type != "cpu":
                self.has_gpu_tensors = True
                return typed, (self._moved.setdefault(storage.data_ptr(), _Moved(storage, device)), value.dtype)
            if storage.nbytes() >= _LARGE:
                content = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
                return _storage, (self._storages.setdefault(storage.data_ptr(), content), value.dtype)
        elif type(value) is torch.UntypedStorage and (device := _device_of(value)).type != "cpu":
            self.has_gpu_tensors = True
            return _Moved(value, device).__reduce__()
        elif type(value) is torch.Generator and (device := _device_of(value)).type != "cpu":
            self.has_gpu_tensors = True
            return _generator, (device, value.initial_seed())
        elif isinstance(value, torch.nn.Module) and is_parametrized(value):  # Such a module refuses to be pickled.
            return object.__new__, (type(value),), vars(value), None, None, _set_attributes
        elif (
            isinstance(value, ModuleType) and sys.modules.get(value.__name__) is value and type(value) is not ModuleType
        ):
            return import_module, (value.__name__,)  # An example is torch.backends.cudnn.
        elif (handle := self._handles.of(value)) is not None:
            return handle.open, handle.arguments
        elif type(value) is np.ndarray and value.nbytes >= _LARGE and (whole := self._whole_of(value)) is not value:
            start = value.ctypes.data - whole.ctypes.data
            return _view, (whole, start, value.shape, value.dtype, value.strides)
        reduced = super().reducer_override(value)
        if isinstance(value, type) and isinstance(reduced, tuple) and len(reduced) > 2:
            reduced[2][0]["__qualname__"] = value.__qualname__  # cloudpickle drops it, and records name classes by it.
        return reduced

    def _whole_of(self, view: np.ndarray) -> np.ndarray:
        """Return the array that `view` is a view of, or `view` itself if sending the base would add much data."""
        whole, base = view, view.base
        while base is not None:
            if type(base) is np.ndarray and base.flags.c_contiguous and not base.dtype.hasobject:
                whole = base
            base = getattr(base, "base", None)
        if id(whole) not in self._wholes and whole.nbytes > 2 * view.nbytes:
            return view
        return self._wholes.setdefault(id(whole), whole)


def _view(whole: np.ndarray, start: int, shape: Any, dtype: Any, strides: Any) -> np.ndarray:
    return np.ndarray(shape, dtype, whole.reshape(-1).view(np.uint8), start, strides)


def _storage(content: Any, dtype: torch.dtype) -> Any:
    return typed(torch.from_numpy(content).untyped_storage(), dtype)


class _Moved:
    """A GPU storage that is pickled through the CPU. Tensors that share one still do after unpickling."""

    def __init__(self, storage: Any, device: torch.device) -> None:
        self._storage, self._device = storage, device

    def __reduce__(self) -> tuple[Any, ...]:
        return _placed, (
            torch.empty(0, dtype=torch.uint8, device="cpu").set_(self._storage.cpu()).numpy(),
            self._device,
        )


def _placed(content: np.ndarray, device: torch.device) -> Any:
    return torch.from_numpy(content).to(_placing[0](device)).untyped_storage()


def _generator(device: torch.device, seed: int) -> torch.Generator:
    return torch.Generator(_placing[0](device)).manual_seed(seed)


def _set_attributes(module: torch.nn.Module, attributes: dict[str, Any]) -> None:
    vars(module).update(attributes)
