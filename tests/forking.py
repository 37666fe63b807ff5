"""The tests fork some thousands of times, from a process that has a dozen large libraries loaded."""

import ctypes
import gc
import sys
from pathlib import Path

_COLLAPSE = 25
"""MADV_COLLAPSE. Linux before 6.1 refuses it, which does no harm."""


def settle_heap():
    """What is there now is left out of collections and moved to huge pages, which makes a fork a third quicker."""
    gc.collect()
    gc.freeze()
    if sys.platform != "linux":
        return
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    for span, access, _, _, _, *name in map(str.split, Path("/proc/self/maps").read_text().splitlines()):
        if access == "rw-p" and name in ([], ["[heap]"]):
            start, end = (int(each, 16) for each in span.split("-"))
            madvise(start, end - start, _COLLAPSE)
