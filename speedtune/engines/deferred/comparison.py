"""Compare the engine with the user's own library, one call at a time, so that no small step hides in a long chain."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
import torch

from speedtune.engines.batchwise import BatchEngine
from speedtune.engines.deferred.calls import Call, Calls, as_image, rendering_with
from speedtune.pipeline import opcodes as op
from speedtune.pipeline.program import Program, Rows
from speedtune.pipeline.stages import ToFloat

_EXACT = 0.001
_BEYOND_ROUNDING = {op.SCALE: 0.5, op.WARP: _EXACT, op.BLUR: _EXACT, op.BOX_BLUR: 0.01, op.HUE: _EXACT}
"""These may round a value the other way. The mean of what exceeds that one level may be this much. Others are exact."""
_ON_FLOATS = 2.5
_ARITHMETIC = range(op.BRIGHTNESS, op.EQUALIZE)
_IN_ALL = 6.0
MAGNIFYING = {op.TABLE, op.AUTOCONTRAST, op.EQUALIZE, op.POSTERIZE, op.SOLARIZE, op.WARP}
"""After these, a difference of one level, or in the last bit of a position, may be any size."""
_NUDGE = 1e-3


class Differs(Exception):
    """Says in what."""


def program_of(chains: Sequence[Calls]) -> Program:
    lengths = [sum(len(call.rows) for call in calls) for calls in chains]
    table, data = np.zeros((len(chains), max(lengths), op.WIDTH)), list[np.ndarray]()
    for own, calls in zip(table, chains, strict=True):
        number = 0
        for call in calls:
            for row in call.rows:
                own[number, : len(row)] = row
                number += 1
            if call.data is not None:
                own[number - 1, 1 if call.rows[-1][0] == op.TABLE else 8] = len(data)
                data.append(call.data)
    return [Rows(table, data)]


def _levels(real: Any, to_float: ToFloat | None) -> np.ndarray:
    """Height x width x channels, from 0 to 255."""
    if not isinstance(real, torch.Tensor):
        return np.atleast_3d(np.asarray(real, np.float32))
    values = real.numpy().astype(np.float32)
    if to_float:
        scale, bias = (np.array(each, np.float32).reshape(-1, 1, 1) for each in (to_float.scale, to_float.bias))
        values = (values - bias) / scale
    return values.transpose(1, 2, 0)


def _gaps(engine: BatchEngine, pixels: np.ndarray, program: Program, call: Call, theirs: np.ndarray) -> np.ndarray:
    ours = _levels(engine.render([pixels], program, call.to_float, stack=True)[0], call.to_float)
    return np.abs(ours - theirs) if ours.shape == theirs.shape else np.array(np.inf)


def _bounds(call: Call, is_tensor: bool) -> tuple[float, float]:
    """What any value may differ by, and the mean of what exceeds that. Summed over its rows."""
    each, mean = 0.0, _EXACT
    for row in call.rows:
        is_nearest = row[0] in (op.SCALE, op.WARP) and row[3] >= op.NEAREST
        if not is_nearest and (row[0] in _BEYOND_ROUNDING or (is_tensor and row[0] in _ARITHMETIC)):
            gain = max(1.0, row[1]) if row[0] in _ARITHMETIC else 1.0
            each, mean = each + (_ON_FLOATS * gain if call.to_float else 1), mean + _BEYOND_ROUNDING.get(int(row[0]), 0)
    return each, mean


def _one_call(engine: BatchEngine, before: np.ndarray, call: Call, theirs: np.ndarray, is_tensor: bool) -> None:
    pixels = np.rint(before).clip(0, 255).astype(np.uint8)
    each, mean = _bounds(call, is_tensor)
    each += float(np.abs(pixels - before).max())
    (rows,) = program_of([(call,)])
    assert isinstance(rows, Rows)
    gaps, is_a_warp = _gaps(engine, pixels, [rows], call, theirs), rows.table[..., 0] == op.WARP
    if (
        is_a_warp.any() and not np.maximum(gaps - each, 0).mean() <= mean
    ):  # a position may lie on the line between two pixels
        for nudges in product((-_NUDGE, _NUDGE), repeat=2):
            table = rows.table.copy()
            table[..., [10, 13]] += is_a_warp[..., None] * np.array(nudges)
            gaps = np.minimum(gaps, _gaps(engine, pixels, [Rows(table, rows.data)], call, theirs))
    if not np.maximum(gaps - each, 0).mean() <= mean:
        name = " and ".join(op.NAMES[int(row[0])] for row in call.rows) or "conversion"
        raise Differs(f"the engine's {name} differs from your library's by {gaps.mean():.3g} of 255")


def compare(engine: BatchEngine, pixels: np.ndarray, calls: Calls) -> float:
    """The mean difference after all the calls, of 255. Raises `Differs`."""
    real, levels = as_image(pixels), pixels.astype(np.float32)
    is_erased = False
    with rendering_with(None):
        for call in calls:
            before, real = levels, call.redo(real)
            levels = _levels(real, call.to_float)
            if not is_erased:
                _one_call(engine, before, call, levels, isinstance(real, torch.Tensor))
            is_erased |= any(row[0] == op.ERASE for row in call.rows)
    difference = float(_gaps(engine, pixels, program_of([calls]), calls[-1], levels).mean()) if calls else 0.0
    if not difference <= _IN_ALL and not any(row[0] in MAGNIFYING for call in calls for row in call.rows):
        raise Differs(f"the engine's pixels differ from your pipeline's by {difference:.3g} of 255")
    return difference
