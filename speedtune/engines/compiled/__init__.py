"""The engine that Numba compiles. It runs a whole batch in one call, without Python's lock.

Numba takes a second to import, so only `load` and the first batch import the kernels.
"""

from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
import torch

from speedtune.engines.batchwise import BatchEngine, shapes_after, shapes_of
from speedtune.engines.compiled import tables
from speedtune.pipeline.program import Program
from speedtune.pipeline.stages import ToFloat
from speedtune.sources.base import Pixels


@cache
def _kernels() -> Any:
    return import_module("speedtune.engines.compiled.kernels")


class CompiledEngine(BatchEngine):
    name = "compiled"
    module = "numba"

    def load(self) -> None:
        _kernels()

    def apply(self, images: Pixels, program: Program) -> Pixels:
        return _run(images, program, None, tables.INTERLEAVED, stack=False) if program else images

    def render(self, images: Pixels, program: Program, to_float: ToFloat | None, *, stack: bool) -> Any:
        results = _run(images, program, to_float, tables.planar_form(to_float), stack=stack)
        return torch.from_numpy(results) if stack else list(map(torch.from_numpy, results))

    def to_float(self, images: torch.Tensor, to_float: ToFloat) -> torch.Tensor:
        given = np.ascontiguousarray(images.numpy(), np.uint8)
        result = np.empty(given.shape, np.float32)
        planes = (-1, given.shape[2] * given.shape[3])
        _kernels().convert(given.reshape(planes), tables.affine(to_float, given.shape[1]), result.reshape(planes))
        return torch.from_numpy(result)


def _run(images: Pixels, program: Program, to_float: ToFloat | None, form: int, *, stack: bool) -> Any:
    # The kernel gets bare addresses, so `images` and `results` must stay referred to until it returns.
    if isinstance(images, np.ndarray):
        images = np.ascontiguousarray(images, np.uint8)
    else:
        images = [np.ascontiguousarray(image, np.uint8) for image in images]
    shapes = shapes_of(images)
    after = shapes_after(program, shapes)[:, (0, 1, 2) if form == tables.INTERLEAVED else (2, 0, 1)]
    dtype = np.float32 if to_float else np.uint8
    results: Any
    if stack:
        if (after != after[0]).any():
            raise ValueError("Images of different sizes cannot be stacked.")
        results = np.empty((len(images), *after[0].tolist()), dtype)
    else:
        results = [np.empty(shape, dtype) for shape in after.tolist()]
    samples = tables.samples(tables.addresses(images), shapes, tables.addresses(results))
    affine = tables.affine(to_float, int(shapes[:, 2].max()))
    _kernels().run_batch(samples, tables.programs(program, len(images)), affine, form)
    return results
