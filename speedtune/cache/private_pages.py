"""Map parts of files copy-on-write. Python's `mmap` would hold a descriptor for each, and users keep many."""

import ctypes
import mmap
import weakref
from typing import Any

MEMORY = ctypes.c_char * 2**40
"""This type gives a buffer at any address. Making one of the right size each time is slow."""
_MOST_MAPPINGS = 4096
"""The system limits a process's mappings, and malloc needs them too."""

_libc = ctypes.CDLL(None)
_libc.mmap.restype, _libc.mmap.argtypes = ctypes.c_ssize_t, [ctypes.c_ssize_t] * 6
_libc.munmap.argtypes = [ctypes.c_ssize_t] * 2
_mappings: set[int] = set()


def private_pages(descriptor: int, offset: int, size: int) -> Any:
    """Return a writable buffer whose pages are read only when they are touched, or None."""
    skipped, access = offset % mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE
    if len(_mappings) >= _MOST_MAPPINGS:
        return None
    if (start := _libc.mmap(0, skipped + size, access, mmap.MAP_PRIVATE, descriptor, offset - skipped)) == -1:
        return None
    _mappings.add(start)
    pages = MEMORY.from_address(start + skipped)
    weakref.finalize(pages, _unmap, start, skipped + size).atexit = False
    return pages


def _unmap(start: int, size: int) -> None:
    _mappings.remove(start)
    _libc.munmap(start, size)
