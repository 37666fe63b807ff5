"""Load the compiled kernels, and call them."""

import ctypes
import threading
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from speedtune.engines.exact.ops import SLACK

_SPARE_ROWS = 4
"""The pass across works on four rows at a time."""


class Target(NamedTuple):
    """Where and how a rendered image is written."""

    address: int
    is_planar: bool = False
    table: int = 0
    """The address of 256 floats for each channel, or 0 to write the bytes themselves."""


def target_machine() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    processor = {"cpu": llvm.get_host_cpu_name(), "features": llvm.get_host_cpu_features().flatten()}
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(opt=3, jit=True, **processor)


def address_of(values: Any) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(values))


class Kernels:
    """The entries of one object file. `render` releases the GIL, and the draws keep it."""

    def __init__(self, code: bytes) -> None:
        import llvmlite.binding as llvm

        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        find, whole, real = self._engine.get_function_address, ctypes.c_int64, ctypes.c_double
        self._render = ctypes.CFUNCTYPE(None, whole)(find("speedtune_render"))
        self.word = ctypes.PYFUNCTYPE(whole, whole)(find("speedtune_word"))
        self.uniform = ctypes.PYFUNCTYPE(real, whole, real, real, whole)(find("speedtune_uniform"))
        self._local = threading.local()

    def render(
        self,
        source: int,
        shape: tuple[int, int, int],
        program: Sequence[float],
        extent: tuple[int, int],
        target: Target,
    ) -> None:
        """Run a program on the image at the address `source`, whose `shape` is its width, height and channels.

        `extent` is the greatest width and the greatest height of the image along the way.
        """
        size = ((3 * extent[0] + SLACK) * (extent[1] + _SPARE_ROWS) + 63) // 64 * 64 if program else 0
        # Two buffers alternate. A third serves the box blur, and the rest holds weights, which grow with the sides.
        scratch = self._scratch(3 * size + 256 * max(extent) + 65536)
        job = array("d", (source, *shape, *target, scratch, size, len(program), *program, 0))
        self._render(job.buffer_info()[0])

    def _scratch(self, size: int) -> int:
        local = self._local
        if getattr(local, "size", 0) < size:
            local.memory, local.size = np.empty(2 * size, np.uint8), 2 * size
            local.address = (address_of(local.memory) + 63) // 64 * 64
        return int(local.address)
