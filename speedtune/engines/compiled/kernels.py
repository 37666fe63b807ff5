"""The compiled functions that Python calls. Importing this compiles them, or reads them from Numba's cache on disk."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np

from speedtune.engines.compiled.samples import interleave, run, shape_after
from speedtune.engines.compiled.simd import as_pointer, scale_and_shift
from speedtune.pipeline import opcodes


def _compile(signature: str, function: Callable[..., None]) -> Any:
    options = {"nogil": True, "error_model": "numpy"}
    try:
        return numba.njit(signature, cache=True, **options)(function)
    except RuntimeError:  # there is nowhere to keep the cache
        return numba.njit(signature, **options)(function)


def _compile_all(sources: str) -> tuple[Any, ...]:
    """Numba's cache notices a change to this file alone, and to a closure. So these close over a digest of the rest."""

    def run_batch(samples: np.ndarray, programs: np.ndarray, tables: np.ndarray, affine: np.ndarray, form: int) -> None:
        _ = sources
        for number in range(len(samples)):
            height, width, channels = samples[number, 1], samples[number, 2], samples[number, 3]
            pixels = numba.carray(as_pointer(samples[number, 0]), height * width * channels)
            out = numba.carray(as_pointer(samples[number, 4]), 0)
            run(pixels, height, width, channels, programs[number], tables, affine, form, out)

    def measure(programs: np.ndarray, shapes: np.ndarray) -> None:
        _ = sources
        for number in range(len(shapes)):
            shape = shapes[number]
            shape[0], shape[1], shape[2] = shape_after(
                programs[number], 0, programs.shape[1], shape[0], shape[1], shape[2]
            )

    def channels_last(planes: np.ndarray, out: np.ndarray) -> None:
        _ = sources
        interleave(planes, planes.shape[1] * planes.shape[2], len(planes), out)

    def convert(planes: np.ndarray, affine: np.ndarray, out: np.ndarray) -> None:
        _ = sources
        for plane in range(planes.shape[0]):
            scale, bias = affine[plane % len(affine), 0], affine[plane % len(affine), 1]
            for at in range(planes.shape[1]):
                out[plane, at] = scale_and_shift(planes[plane, at], scale, bias)

    return (
        _compile("void(int64[:, ::1], float64[:, :, ::1], uint8[:, :, ::1], float32[:, ::1], int64)", run_batch),
        _compile("void(float64[:, :, ::1], int64[:, ::1])", measure),
        _compile("void(uint8[:, :, ::1], uint8[:, :, ::1])", channels_last),
        _compile("void(uint8[:, ::1], float32[:, ::1], float32[:, ::1])", convert),
    )


_SOURCES = [*sorted(Path(__file__).parent.glob("*.py")), Path(opcodes.__file__)]
run_batch, measure, channels_last, convert = _compile_all(
    hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()
)
