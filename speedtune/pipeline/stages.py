"""Represent a transform as alternating runs of steps that speedtune recognises and steps that it does not."""

from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from speedtune.engines.draws import Draws
from speedtune.identity.fingerprint import fingerprint, name_of
from speedtune.pipeline.ops import Op
from speedtune.pipeline.program import Program
from speedtune.sources.arrays import as_form
from speedtune.sources.base import Form, Transform


class UnknownStep(Exception):
    """The parser raises this for a step that it cannot reproduce exactly."""


@dataclass(frozen=True)
class ToFloat:
    """`ToTensor` and `Normalize` fused as `float32 = uint8 * scale + bias`, with one value or one per channel."""

    scale: tuple[float, ...]
    bias: tuple[float, ...] = (0.0,)

    def key(self) -> str:
        scale, bias = ([float(f"{value:.6g}") for value in values] for values in (self.scale, self.bias))
        return f"ToFloat(scale={scale}, bias={bias})"

    def normalized(self, mean: Any, std: Any) -> "ToFloat":
        """Append a normalisation. Raise `UnknownStep` unless `mean` and `std` each have one or three values."""
        try:
            plain = (each.tolist() if hasattr(each, "tolist") else each for each in (mean, std))
            return _normalized(self, *(tuple(each) if isinstance(each, list) else each for each in plain))
        except (TypeError, ValueError):
            raise UnknownStep from None


UNIT = ToFloat((1 / 255,))


@lru_cache(maxsize=64)
def _normalized(to_float: ToFloat, mean: Any, std: Any) -> ToFloat:
    mean, std = (np.asarray(values, float).reshape(-1) for values in (mean, std))
    if not ({len(mean), len(std)} <= {1, 3} and std.all()):
        raise UnknownStep
    scale, bias = np.array(to_float.scale) / std, (np.array(to_float.bias) - mean) / std
    return ToFloat(tuple(scale.tolist()), tuple(bias.tolist()))


@dataclass(frozen=True)
class Stage:
    """A run of recognised steps: ops on uint8 pixels, and then an optional conversion to float."""

    takes: Form
    gives: Form
    ops: tuple[Op, ...] = ()
    to_float: ToFloat | None = None
    originals: tuple[tuple[Transform, Op | None], ...] = field(default=(), repr=False)
    """The user's step objects are listed in order, each with its op, or None if it only converts."""

    @property
    def steps(self) -> tuple[Transform, ...]:
        return tuple(original for original, _ in self.originals)

    def program(self, sizes: np.ndarray, draws: Draws | None = None) -> Program:
        """Return the instructions for images of these sizes. Random ops draw in the order of a per-sample loop."""
        given = [sizes]
        for op in self.ops[:-1]:
            given.append(op.sizes_after(given[-1]))
        steps = list(zip(self.ops, given, strict=False))
        choices = iter(_choices([step for step in steps if step[0].random], draws) if draws else ())
        return [each for op, own in steps for each in op.program(own, next(choices) if op.random else own[:, :0])]

    @cached_property
    def _tables(self) -> dict[int, np.ndarray]:
        return {}

    def table(self, channels: int) -> np.ndarray | None:
        """Return each channel's uint8-to-float table, made by running the user's conversions on all 256 values."""
        if self.to_float and channels not in self._tables:
            image = as_form(np.arange(256, dtype=np.uint8).repeat(channels).reshape(16, 16, channels), self.takes)
            for step in (original for original, op in self.originals if op is None):
                image = step(image)
            self._tables[channels] = np.array(image.numpy().reshape(channels, 256), np.float32, order="C")
        return self._tables.get(channels)

    def then(self, original: Transform, op: Op | None) -> "Stage":
        """Return the stage with one more of the user's steps appended, and its op if it has one."""
        return replace(self, ops=(*self.ops, op) if op else self.ops, originals=(*self.originals, (original, op)))

    def after(self, count: int) -> "Stage":
        """Return the stage without its first `count` ops and the steps that they came from."""
        done = [place for place, (_, op) in enumerate(self.originals) if op][:count]
        originals = tuple(each for place, each in enumerate(self.originals) if place not in done)
        return replace(self, ops=self.ops[count:], originals=originals)

    def sizes_after(self, sizes: np.ndarray) -> np.ndarray:
        for op in self.ops:
            sizes = op.sizes_after(sizes)
        return sizes


def _choices(steps: list[tuple[Op, np.ndarray]], draws: Draws) -> list[np.ndarray]:
    """Return each op's choices, with a row for each sample."""
    if not steps:
        return []
    samples, counts = len(steps[0][1]), [op.count_draws(sizes[0].tolist()) for op, sizes in steps]
    if None in counts or (steps[0][1] != steps[0][1][0]).any():
        listed = [(op, sizes.tolist()) for op, sizes in steps]
        rows = [[op.choose(draws, sizes[row]) for op, sizes in listed] for row in range(samples)]
        return [np.array(column, np.int64) for column in zip(*rows, strict=True)]
    draws, tables = draws.side_by_side(samples, sum(filter(None, counts))), []
    for op, sizes in steps:
        columns = op.choose(draws, sizes[0].tolist())
        tables.append(table := np.empty((samples, len(columns)), np.int64))
        for place, column in enumerate(columns):
            table[:, place] = column
    return tables


@dataclass(frozen=True)
class OwnSteps:
    """A run of unrecognised steps, which run as the user's own code on one sample at a time."""

    steps: tuple[Transform, ...]


@dataclass(frozen=True)
class Pipeline:
    """A parsed transform: a first stage, which may be empty, and then unrecognised steps and stages in turn."""

    first: Stage
    rest: tuple[Stage | OwnSteps, ...] = ()

    @property
    def unknown(self) -> list[str]:
        """Return the names of the steps that only the user's code can run."""
        return [name_of(step) for part in self.rest if isinstance(part, OwnSteps) for step in part.steps]

    @property
    def steps(self) -> list[Transform]:
        return [step for part in (self.first, *self.rest) for step in part.steps]

    def identity(self) -> list[str]:
        """Return the pipeline's part of a key, which is equal for equivalent torchvision v1 and v2 transforms."""
        lines = []
        for part in (self.first, *self.rest):
            if isinstance(part, OwnSteps):
                lines += [f"{name_of(step)} {fingerprint(step)}" for step in part.steps]
            else:
                lines += [each.key() for each in (*part.ops, part.to_float) if each]
        return lines

    def split(self, sizes: np.ndarray) -> tuple[Stage, "Pipeline"]:
        """Split into the leading deterministic steps to apply once, at conversion, and the rest to run each epoch.

        The split is where the images are smallest, so that a copy never stores enlarged images.
        """
        ops = self.first.ops
        fixed = next((place for place, op in enumerate(ops) if op.random), len(ops))
        pixels = [replace(self.first, ops=ops[:cut]).sizes_after(sizes).prod(1).sum() for cut in range(fixed + 1)]
        cut = min(reversed(range(fixed + 1)), key=pixels.__getitem__)
        originals = tuple(each for each in self.first.originals if each[1])[:cut]
        fixed_steps = Stage(self.first.takes, self.first.takes, ops[:cut], originals=originals)
        return fixed_steps, replace(self, first=self.first.after(cut))
