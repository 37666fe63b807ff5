"""Memory-mapped files that can be truncated without killing the process.

Reading a mapping past its file's end raises SIGBUS, and no check of the file beforehand can rule that out. Here the
mapping then turns into zeros. So a reader must check afterwards whether the file has changed.
"""

import ctypes
import mmap
import signal
import threading
import weakref
from pathlib import Path
from typing import Any

import numpy as np

_MAP_FIXED = 0x10
_SIGACTION_BYTES = 256
_Handler = ctypes.CFUNCTYPE(None, ctypes.c_int)

_libc = ctypes.PyDLL(None)  # PyDLL keeps the GIL: these calls are short, and reacquiring it is slow.
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_earlier_handler = ctypes.create_string_buffer(_SIGACTION_BYTES)
_handling = threading.Lock()
_guarded: "weakref.WeakValueDictionary[int, FileMap]" = weakref.WeakValueDictionary()


class FileMap(mmap.mmap):
    """A memory map that the SIGBUS handler replaces with zeros if its file is truncated."""

    is_zeroed = False

    def __init__(self, *arguments: Any, offset: int = 0, **keywords: Any) -> None:
        self._end, self._address = offset + len(self), np.frombuffer(self, np.uint8).ctypes.data
        _guarded[id(self)] = self

    def _is_cut(self) -> bool:
        try:
            return self.size() < self._end
        except OSError:  # On NFS, another node has removed the file.
            return True

    def _zero(self) -> None:
        self.is_zeroed = True
        flags = _MAP_FIXED | mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        _libc.mmap(self._address, len(self), mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)


def mapped_file(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        return np.frombuffer(FileMap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)


def install_sigbus_handler() -> None:
    """Install the handler. Call it before each `FileMap` read: `DataLoader` workers, Deep Lake and SPDL replace it."""
    current = ctypes.create_string_buffer(_SIGACTION_BYTES)
    _libc.sigaction(signal.SIGBUS, None, current)
    if ctypes.c_void_p.from_buffer(current).value != _OUR_HANDLER:
        _earlier_handler.raw = current.raw
        _libc.signal(signal.SIGBUS, _on_bus_error)


@_Handler
def _on_bus_error(number: int) -> None:
    """Zero the truncated maps. The read repeats on return, and any other fault then reaches the earlier handler."""
    with _handling:  # Another thread may be in the middle of zeroing the same mapping.
        maps = [reference() for reference in _guarded.valuerefs()]
        cut = [each for each in maps if each is not None and not (each.is_zeroed or each.closed) and each._is_cut()]
        for each in cut:
            each._zero()
        if not cut:
            _libc.sigaction(signal.SIGBUS, _earlier_handler, None)
            _earlier_handler.raw = bytes(_SIGACTION_BYTES)  # Use the default next, in case it passes the fault back.


_OUR_HANDLER = ctypes.cast(_on_bus_error, ctypes.c_void_p).value
