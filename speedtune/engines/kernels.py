"""Load the compiled kernels, and call them."""

import ctypes
import mmap
import threading
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from speedtune.engines.opcodes import SLACK

_SPARE_ROWS = 4
"""The horizontal resize pass writes four rows at a time."""


class Destination(NamedTuple):
    """The address and format to which a rendered image is written."""

    address: int
    is_planar: bool = False
    table: int = 0
    """This is the address of a lookup table of 256 floats per channel, or 0 for uint8 output."""


def target_machine() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    processor = {"cpu": llvm.get_host_cpu_name(), "features": llvm.get_host_cpu_features().flatten()}
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(opt=3, jit=True, **processor)


def address_of(values: Any) -> int:
    """Return an array's data address. For a writable array, this is faster than `ctypes.data`."""
    return ctypes.addressof(ctypes.c_char.from_buffer(values)) if values.flags.writeable else values.ctypes.data


def with_slack(size: int, content: Any = None) -> np.ndarray:
    """Return a buffer of `size` bytes plus `SLACK`, since the kernels may read a little past the end."""
    buffer = np.empty(size + SLACK, np.uint8)
    if content is not None:
        buffer.data[:size] = content
    return buffer


def readable(levels: np.ndarray) -> np.ndarray:
    """Return contiguous uint8 pixels that are safe to over-read. They are copied if that could enter another page."""
    if levels.flags.c_contiguous and -(address_of(levels) + levels.nbytes) % mmap.PAGESIZE >= SLACK:
        return levels
    copy = with_slack(levels.nbytes)[: levels.nbytes].reshape(levels.shape)
    copy[...] = levels
    return copy


class Kernels:
    """The entry points of one compiled object file. Rendering releases the GIL, and the random draws hold it."""

    def __init__(self, code: bytes) -> None:
        import llvmlite.binding as llvm

        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        find, whole, real = self._engine.get_function_address, ctypes.c_int64, ctypes.c_double
        self.run_jobs = ctypes.CFUNCTYPE(None, whole, whole, whole)(find("speedtune_render"))
        """The arguments are the address of the jobs (see `exports.py`), their count, and their stride in bytes."""
        self.words = ctypes.PYFUNCTYPE(None, whole, whole, whole)(find("speedtune_words"))
        self.word = ctypes.PYFUNCTYPE(whole, whole)(find("speedtune_word"))
        self.uniform = ctypes.PYFUNCTYPE(real, whole, real, real, whole)(find("speedtune_uniform"))
        self._local = threading.local()

    def render(
        self,
        source: int,
        shape: tuple[int, int, int],
        program: Sequence[float],
        extent: tuple[int, int],
        target: Destination,
    ) -> None:
        """Run a program on the image at the address `source`, whose `shape` is its width, height and channels.

        `extent` is the largest width and the largest height that the image has at any step of the program.
        """
        scratch = self.scratch(extent) if program else (0, 0)
        job = array("d", (source, *shape, *target, *scratch, len(program), *program, 0))
        self.run_jobs(job.buffer_info()[0], 1, 0)

    def scratch(self, extent: tuple[int, int]) -> tuple[int, int]:
        """Return the address of this thread's scratch memory, and the size of each buffer at its start."""
        size = ((3 * extent[0] + SLACK) * (extent[1] + _SPARE_ROWS) + 63) // 64 * 64
        # Two buffers alternate. A third serves the box blur, and the rest holds weights, which grow with the sides.
        needed, local = 3 * size + 256 * max(extent) + 65536, self._local
        if getattr(local, "size", 0) < needed:
            local.memory, local.size = np.empty(2 * needed, np.uint8), 2 * needed
            local.address = (address_of(local.memory) + 63) // 64 * 64
        return local.address, size
