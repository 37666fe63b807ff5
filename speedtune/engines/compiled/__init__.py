"""The engine that Numba compiles. It runs a whole batch in one call, without Python's lock.

Numba takes a second to import, so only `load` and the first batch import the kernels.
"""

from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
import torch

from speedtune.engines.batchwise import BatchEngine, shapes_of
from speedtune.engines.compiled import tables
from speedtune.pipeline.opcodes import ERASE
from speedtune.pipeline.program import Program, Rows, erases
from speedtune.pipeline.stages import ToFloat
from speedtune.sources.base import Pixels


@cache
def _kernels() -> Any:
    return import_module("speedtune.engines.compiled.kernels")


class CompiledEngine(BatchEngine):
    name = "compiled"
    module = "numba"
    augments = True

    def load(self) -> None:
        _kernels()

    def apply(self, images: Pixels, program: Program) -> Pixels:
        return _run(images, program, None, tables.INTERLEAVED, stack=False) if program else images

    def render(self, images: Pixels, program: Program, to_float: ToFloat | None, *, stack: bool) -> Any:
        if to_float and to_float.divides:
            results = _run(images, program, None, tables.PLANAR, stack=stack)
            results = _divided(results) if stack else list(map(_divided, results))
        else:
            results = _run(images, program, to_float, tables.planar_form(to_float), stack=stack)
        for instruction in program if to_float else ():
            if isinstance(instruction, Rows) and erases([instruction]):
                _erase(results, instruction)
        return torch.from_numpy(results) if stack else list(map(torch.from_numpy, results))

    def channels_last(self, planes: np.ndarray) -> np.ndarray:
        if not (planes.flags.c_contiguous and planes.flags.writeable and len(planes) in (1, 3)):
            return super().channels_last(planes)
        _kernels().channels_last(planes, pixels := np.empty((*planes.shape[1:], len(planes)), np.uint8))
        return pixels

    def to_float(self, images: torch.Tensor, to_float: ToFloat, out: torch.Tensor | None = None) -> torch.Tensor:
        given = np.ascontiguousarray(images.numpy(), np.uint8)
        out = torch.from_numpy(np.empty(given.shape, np.float32)) if out is None else out
        if to_float.divides:
            np.divide(given, np.float32(255), out=out.numpy())
        else:
            planes, affine = (-1, given.shape[2] * given.shape[3]), tables.affine(to_float, given.shape[1])
            _kernels().convert(given.reshape(planes), affine, out.numpy().reshape(planes))
        return out


def _run(images: Pixels, program: Program, to_float: ToFloat | None, form: int, *, stack: bool) -> Any:
    # The kernel gets bare addresses, so `images` and `results` must stay referred to until it returns.
    if isinstance(images, np.ndarray):
        images = np.ascontiguousarray(images, np.uint8)
    else:
        images = [np.ascontiguousarray(image, np.uint8) for image in images]
    shapes = shapes_of(images)
    rows, after = tables.programs(program, len(images)), shapes.copy()
    _kernels().measure(rows, after)
    affine = tables.affine(to_float, int(after[:, 2].max()))
    after = after if form == tables.INTERLEAVED else after[:, (2, 0, 1)]
    dtype = np.float32 if to_float else np.uint8
    results: Any
    if stack:
        if (after != after[0]).any():
            raise ValueError("Images of different sizes cannot be stacked.")
        results = np.empty((len(images), *after[0].tolist()), dtype)
    else:
        results = [np.empty(shape, dtype) for shape in after.tolist()]
    samples = tables.samples(tables.addresses(images), shapes, tables.addresses(results))
    _kernels().run_batch(samples, rows, tables.lookup_tables(program), affine, form)
    return results


def _divided(levels: np.ndarray) -> np.ndarray:
    return np.divide(levels, np.float32(255), dtype=np.float32)


def _erase(results: Any, rows: Rows) -> None:
    chosen = np.nonzero(rows.table[..., 0] == ERASE)
    boxes, colours = rows.table[chosen][:, (1, 2, 3, 4, 8)].astype(int), rows.table[chosen][:, 5:8, None, None]
    for sample, (top, left, height, width, which), colour in zip(
        chosen[0].tolist(), boxes.tolist(), colours, strict=True
    ):
        box = results[sample][:, top : top + height, left : left + width]
        box[...] = (colour if which < 0 else rows.data[which])[: len(box)]
