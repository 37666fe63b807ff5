"""From the user's transform to a pipeline."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from speedtune.pipeline.augment import Erase
from speedtune.pipeline.opcodes import ERASE
from speedtune.pipeline.ops import Op
from speedtune.pipeline.readers.augmentations import read_augmentation
from speedtune.pipeline.readers.torchvision import flatten, read_step
from speedtune.pipeline.stages import Pipeline, Python, Stage, UnknownStep
from speedtune.sources.base import Form, Transform

StepReader = Callable[[Stage, Any], Stage]
"""Gives the stage with one more of the user's objects, or raises `UnknownStep`."""


def read_pipeline(transform: Transform | None, form: Form) -> Pipeline:
    """With the steps that every engine and library knows. Keys, copies and older loader states rest on this."""
    return _read(Stage(form, form), flatten(transform), [read_step])


def with_augmentations(pipeline: Pipeline) -> Pipeline:
    """The same, with the steps that only the compiled engine knows."""
    rest = [step for part in pipeline.rest for step in part.steps]
    return _read(pipeline.first, rest, [read_step, read_augmentation]) if rest else pipeline


def stages_before(pipeline: Pipeline) -> Iterator[tuple[Stage, Transform, Op]]:
    """Each op that only the compiled engine knows, after the stage that leads up to it and the user's object."""
    for part in (pipeline.first, *pipeline.rest):
        if isinstance(part, Python):
            continue
        stage = Stage(part.takes, part.takes)
        for original, op in part.originals:
            try:
                stage = read_step(stage, original)
            except UnknownStep:
                assert op is not None
                yield stage, original, op
                stage = stage.then(original, op)


def _read(first: Stage, steps: Iterable[Transform], readers: Sequence[StepReader]) -> Pipeline:
    parts: list[Stage | Python] = [first]
    form, is_float = first.gives, first.to_float is not None
    for original in steps:
        last = parts[-1]
        if isinstance(last, Stage):
            stage = _extended(last, original, readers)
        else:  # a guess that the unknown step kept the type, which is checked on every batch
            stage = None if is_float else _extended(Stage(form, form), original, readers)
        if stage:
            form, is_float = stage.gives, stage.to_float is not None
        part = stage or Python((*(last.steps if isinstance(last, Python) else ()), original))
        parts = [*(parts[:-1] if type(part) is type(last) else parts), part]
    start, *rest = parts
    assert isinstance(start, Stage)
    return Pipeline(start, tuple(rest))


def _extended(stage: Stage, original: Any, readers: Sequence[StepReader]) -> Stage | None:
    for reader in readers:
        with suppress(UnknownStep):
            longer = reader(stage, original)
            is_after_erasing = any(map(_erases_floats, stage.ops))  # which is done last
            changes = longer.to_float != stage.to_float or not all(map(_erases_floats, longer.ops[len(stage.ops) :]))
            return None if is_after_erasing and changes else longer
    return None


def _erases_floats(op: object) -> bool:
    return isinstance(op, Erase) and op.opcode == ERASE
