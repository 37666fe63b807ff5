"""A pipeline as alternating runs of steps that speedtune knows and steps that it does not."""

from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np

from speedtune.identity.fingerprint import fingerprint, name_of
from speedtune.pipeline.ops import Op
from speedtune.pipeline.program import Program, sizes_after
from speedtune.sources.base import Form, Transform


class UnknownStep(Exception):
    """Raised by a reader for an object that it cannot express exactly."""


@dataclass(frozen=True)
class ToFloat:
    """float32 = uint8 * scale + bias, for all channels or for each: to-tensor and normalise in one."""

    scale: tuple[float, ...]
    bias: tuple[float, ...] = (0.0,)
    divides: bool = False
    """Exactly uint8 / 255, as v1 does it, where the product's last bit would differ. Code may compare masks with it."""

    @property
    def is_unit(self) -> bool:
        return (self.scale, self.bias) == (UNIT.scale, UNIT.bias)

    def key(self) -> str:
        scale, bias = ([float(f"{value:.6g}") for value in values] for values in (self.scale, self.bias))
        return f"ToFloat(scale={scale}, bias={bias})"

    def normalized(self, mean: Any, std: Any) -> "ToFloat":
        """Raises `UnknownStep` unless each has one number or three."""
        try:
            plain = (each.tolist() if hasattr(each, "tolist") else each for each in (mean, std))
            return _normalized(self, *(tuple(each) if isinstance(each, list) else each for each in plain))
        except (TypeError, ValueError):
            raise UnknownStep from None


UNIT, DIVIDED = ToFloat((1 / 255,)), ToFloat((1 / 255,), divides=True)


@lru_cache(maxsize=64)
def _normalized(to_float: ToFloat, mean: Any, std: Any) -> ToFloat:
    mean, std = (np.asarray(values, float).reshape(-1) for values in (mean, std))
    if not ({len(mean), len(std)} <= {1, 3} and std.all()):
        raise UnknownStep
    scale, bias = np.array(to_float.scale) / std, (np.array(to_float.bias) - mean) / std
    return ToFloat(tuple(scale.tolist()), tuple(bias.tolist()))


@dataclass(frozen=True)
class Stage:
    """Known steps: ops on uint8, then the conversion to float if there is one."""

    takes: Form
    gives: Form
    ops: tuple[Op, ...] = ()
    to_float: ToFloat | None = None
    originals: tuple[tuple[Transform, Op | None], ...] = field(default=(), repr=False)
    """The user's own objects in their order, each with the op that it became."""

    @property
    def steps(self) -> tuple[Transform, ...]:
        return tuple(original for original, _ in self.originals)

    def draw(self, sizes: np.ndarray, seed: int) -> list[Program]:
        """Each op's instructions."""
        rng = np.random.default_rng(seed)
        drawn = []
        for op in self.ops:
            drawn.append(op.draw(sizes, rng))
            sizes = sizes_after(drawn[-1], sizes)
        return drawn

    def program(self, sizes: np.ndarray, seed: int) -> Program:
        return [instruction for part in self.draw(sizes, seed) for instruction in part]

    def then(self, original: Transform, op: Op | None) -> "Stage":
        """With one more of the user's objects, and its op if it has one."""
        return replace(self, ops=(*self.ops, op) if op else self.ops, originals=(*self.originals, (original, op)))

    def after(self, count: int) -> "Stage":
        """Without its first ops, and the objects that they came from."""
        done = [place for place, (_, op) in enumerate(self.originals) if op][:count]
        originals = tuple(each for place, each in enumerate(self.originals) if place not in done)
        return replace(self, ops=self.ops[count:], originals=originals)

    def sizes_after(self, sizes: np.ndarray) -> np.ndarray:
        """No op's output size is random, so any seed will do."""
        chunks = np.array_split(sizes, len(sizes) // 65536 + 1)
        return np.concatenate([sizes_after(self.program(chunk, 0), chunk) for chunk in chunks])


@dataclass(frozen=True)
class Python:
    """Unknown steps, which run as the user's own code, a sample at a time."""

    steps: tuple[Transform, ...]


@dataclass(frozen=True)
class Pipeline:
    first: Stage
    """May be empty."""
    rest: tuple[Stage | Python, ...] = ()

    @property
    def unknown(self) -> list[str]:
        """The names of the steps that only the user's code can run."""
        return [name_of(step) for part in self.rest if isinstance(part, Python) for step in part.steps]

    @property
    def last(self) -> Stage | Python:
        return self.rest[-1] if self.rest else self.first

    def identity(self) -> list[str]:
        """Equal for pipelines that mean the same, in torchvision v1 or v2."""
        lines = []
        for part in (self.first, *self.rest):
            if isinstance(part, Python):
                lines += [f"{name_of(step)} {fingerprint(step)}" for step in part.steps]
            else:
                lines += [each.key() for each in (*part.ops, part.to_float) if each]
        return lines

    def split(self, sizes: np.ndarray) -> tuple[Stage, "Pipeline"]:
        """The leading deterministic steps worth applying once, at conversion, and what is left to do each epoch.

        The cut is where the images are smallest: a copy should not hold an enlargement.
        """
        ops = self.first.ops
        fixed = next((place for place, op in enumerate(ops) if op.random), len(ops))
        pixels = [replace(self.first, ops=ops[:cut]).sizes_after(sizes).prod(1).sum() for cut in range(fixed + 1)]
        cut = min(reversed(range(fixed + 1)), key=pixels.__getitem__)
        return Stage(self.first.takes, self.first.takes, ops[:cut]), replace(self, first=self.first.after(cut))
