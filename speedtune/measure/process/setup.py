"""The job by value, so that lambdas and classes from a script or a notebook cell reach the trials.

Open files are opened again there. Large arrays are written to one file, which all trials map.
"""

import io
import mmap
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch

from speedtune.system.handles import Handles

_LARGE = 1 << 22

Place = tuple[int, int]


@dataclass(frozen=True)
class Packed:
    pickled: bytes
    buffers: Sequence[pickle.PickleBuffer]
    """The user's own memory, and no copy of it."""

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

    _Pickler(file := io.BytesIO(), 5, is_small).dump(value)
    return Packed(file.getvalue(), buffers)


def unpack(pickled: bytes, path: Path | None, places: Sequence[Place]) -> Any:
    """What a trial writes to an array stays its own."""
    if path is None:
        return pickle.loads(pickled)
    with path.open("rb") as file:
        mapped = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    return pickle.loads(pickled, buffers=[mapped[start : start + length] for start, length in places])


class _Pickler(cloudpickle.Pickler):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._handles, self._storages, self._wholes = Handles(), dict[int, Any](), dict[int, np.ndarray]()

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.TypedStorage:
            storage = value._untyped_storage
            if storage.device.type == "cpu" and storage.nbytes() >= _LARGE:
                content = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
                return _storage, (self._storages.setdefault(storage.data_ptr(), content), value.dtype)
        elif (handle := self._handles.of(value)) is not None:
            return handle.open, handle.arguments
        elif type(value) is np.ndarray and value.nbytes >= _LARGE and (whole := self._whole_of(value)) is not value:
            start = value.ctypes.data - whole.ctypes.data
            return _view, (whole, start, value.shape, value.dtype, value.strides)
        return super().reducer_override(value)

    def _whole_of(self, view: np.ndarray) -> np.ndarray:
        """The array that it is a view of, unless that would add much to what is sent."""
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
    return torch.TypedStorage(wrap_storage=torch.from_numpy(content).untyped_storage(), dtype=dtype, _internal=True)
