"""Before an op stands in for one of the user's objects: does it draw as that does, and give the same pixels?

The object is run on deferred images, which note its choices. So the check holds for whichever version is installed.
"""

import math
from functools import cache
from typing import Any

import numpy as np

from speedtune.engines.deferred.calls import Call, Calls
from speedtune.engines.deferred.comparison import Differs, compare, program_of
from speedtune.engines.deferred.conversions import deferred_as
from speedtune.engines.deferred.recording import RecordingEngine
from speedtune.engines.floats import collate
from speedtune.errors import UnsupportedError, one_line
from speedtune.identity.fingerprint import fingerprint, name_of
from speedtune.pipeline import opcodes
from speedtune.pipeline.ops import Op
from speedtune.pipeline.program import as_rows
from speedtune.pipeline.readers import stages_before
from speedtune.pipeline.stages import Pipeline, Stage
from speedtune.system import vision
from speedtune.system.seeding import seeded

DRAWS = 1500
_OUR_DRAWS = 20_000
_CHANCE = 1e-7
"""That one comparison of two equal distributions fails. A step has up to a few hundred."""
_SIZE = 48, 64
_EACH_KIND = 3
"""Samples whose pixels are compared, for each kind of work."""
_FEW_VALUES = 200
_STRAYS = 0.01

_passed: set[object] = set()


def verify(pipeline: Pipeline) -> None:
    """For the ops that only the compiled engine has. Raises `UnsupportedError`."""
    for before, original, op in stages_before(pipeline):
        if (key := (op, before.gives, before.to_float, fingerprint(original))) not in _passed:
            try:
                verify_step(before, original, op)
            except Exception as error:
                reason = error if isinstance(error, Differs) else f"it fails in a check ({one_line(error)})"
                raise UnsupportedError(
                    f"the compiled engine cannot stand in for {name_of(original)}: {reason}"
                ) from None
            _passed.add(key)


@cache
def _picture() -> np.ndarray:
    """With slopes and noise, and in only part of the range, so that every op changes it."""
    rng = np.random.default_rng(0)
    slopes = np.indices(_SIZE).transpose(1, 2, 0) @ np.array([[2, 0, 1], [0, 1.5, 0.5]])
    return (30 + slopes + rng.integers(0, 90, slopes.shape)).astype(np.uint8)


def _given(before: Stage) -> Any:
    value = deferred_as(_picture(), before.gives)
    if (to_float := before.to_float) is None:
        return value

    def redo(tensor: Any) -> Any:
        floats = collate([tensor.numpy().transpose(1, 2, 0)], to_float)[0]
        return vision.tv_tensors.Image(floats) if before.gives == "image" else floats

    return type(value)(value.owed.then(Call((), redo, to_float=to_float)))


def verify_step(before: Stage, original: Any, op: Op, draws: int = DRAWS) -> None:
    """Raises `Differs`."""
    engine, chains = RecordingEngine(), list[Calls]()
    with engine.recording(), seeded(0):
        for _ in range(draws):
            result = original(_given(before))
            chains.append(result._calls if before.gives == "pil" else result.owed.calls)
            if getattr(result, "rendered", None) is not None:
                raise Differs("it does work that the engine does not know")
        del result
    compared: dict[object, int] = {}
    for calls in chains:
        kinds = {(row[0], *np.sign(np.round(row[8:], 6))) for call in calls for row in call.rows}
        if len(compared) < 32 and any(compared.setdefault(kind, 0) < _EACH_KIND for kind in kinds):
            compare(engine, _picture(), calls)
            compared |= {kind: compared.get(kind, 0) + 1 for kind in kinds}
    program = op.draw(np.full((_OUR_DRAWS, 2), _SIZE), np.random.default_rng(0))
    compare_draws(as_rows(program, _OUR_DRAWS), as_rows(program_of(chains), draws))


def _tidied(table: np.ndarray) -> np.ndarray:
    """Without the rows and numbers that may differ for the same work."""
    table, codes = table.copy(), table[..., 0]
    erasing = np.isin(codes, (opcodes.ERASE, opcodes.FILL))
    is_a_dot = erasing & (table[..., 3] * table[..., 4] <= 1)  # whose noise is noted as a colour
    is_whole = np.isin(codes, (opcodes.WINDOW, opcodes.SCALE)) & (table[..., 1:3] == _SIZE).all(axis=2)
    is_dropped = (codes == opcodes.NOTHING) | (codes == opcodes.CHANNELS) | is_whole | is_a_dot
    table[..., 0] = np.where(erasing, opcodes.ERASE, codes)
    table[..., 8] = np.where(erasing, table[..., 8] >= 0, table[..., 8])
    table[is_dropped] = opcodes.NOTHING
    return np.take_along_axis(table, is_dropped.argsort(axis=1, kind="stable")[..., None], axis=1)


def compare_draws(ours: np.ndarray, theirs: np.ndarray) -> None:
    """Which work is done how often, at which place in the order, and with which numbers. Raises `Differs`."""
    ours, theirs = _tidied(ours), _tidied(theirs)
    for code in np.union1d(ours[..., 0], theirs[..., 0]):
        if code == opcodes.NOTHING:
            continue
        name, chosen = opcodes.NAMES[int(code)], [table[..., 0] == code for table in (ours, theirs)]
        one, other = (float(each.any(axis=1).mean()) for each in chosen)
        if not _same_share(one, len(ours), other, len(theirs)):
            raise Differs(f"the engine applies {name} to {one:.0%} of the images, and your library to {other:.0%}")
        if not all(each.any() for each in chosen):
            continue
        if not _same_values(*(each.sum(axis=1) for each in chosen)) or not _same_values(
            *(each.nonzero()[1] for each in chosen)
        ):
            raise Differs(f"the engine applies {name} at other places in the order than your library")
        for column in range(1, opcodes.WIDTH):
            if not _same_values(ours[chosen[0], column], theirs[chosen[1], column]):
                raise Differs(f"the engine draws other values for {name} than your library")


def _same_share(one: float, count: int, other: float, other_count: int) -> bool:
    """By the G-test, which also holds for rare events."""
    both = (one * count + other * other_count) / (count + other_count)
    parts = [
        (one, both, count),
        (1 - one, 1 - both, count),
        (other, both, other_count),
        (1 - other, 1 - both, other_count),
    ]
    return sum(weight * share * math.log(share / usual) for share, usual, weight in parts if share) <= -math.log(
        _CHANCE
    )


def _same_values(ours: np.ndarray, theirs: np.ndarray) -> bool:
    """By Kolmogorov and Smirnov's test, and by what lies beyond the other's values, which that is slow to see."""
    ours, theirs = np.sort(ours), np.sort(theirs)
    slack = 1e-4 * np.abs(ours).max() + 1e-6  # torch draws in float32
    limit = math.sqrt(math.log(2 / _CHANCE) / 2 * (1 / len(ours) + 1 / len(theirs)))
    for one, other in [(ours, theirs), (theirs, ours)]:
        ahead = np.arange(1, len(one) + 1) / len(one) - np.searchsorted(other, one + slack, "right") / len(other)
        beyond = max((one < other[0] - slack).sum(), (one > other[-1] + slack).sum())
        if ahead.max() > limit or beyond * math.log1p(len(other) / len(one)) > -math.log(_CHANCE):
            return False
    if (np.diff(ours) > slack).sum() > min(_FEW_VALUES, len(ours) / 10):
        return True
    is_ours = np.searchsorted(ours, theirs + slack, "right") > np.searchsorted(ours, theirs - slack)
    return bool((~is_ours).sum() <= 3 + _STRAYS * len(theirs))
