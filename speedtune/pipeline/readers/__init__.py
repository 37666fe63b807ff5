"""From the user's transform to a pipeline. Each library of transforms has a file of readers."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from speedtune.pipeline.readers import torchvision
from speedtune.pipeline.stages import Pipeline, Python, Stage, UnknownStep
from speedtune.sources.base import Form, Transform

StepReader = Callable[[Stage, Any], Stage]
"""Gives the stage with one more of the user's objects, or raises `UnknownStep`."""

_KEY_READERS: tuple[StepReader, ...] = (torchvision.read_step,)
"""Those of version 1 of the keys. A step that becomes known later keeps the key that it had as the user's own code."""
READERS: list[StepReader] = [*_KEY_READERS]


def read_pipeline(transform: Transform | None, form: Form) -> Pipeline:
    return _read(transform, form, READERS)


def key_lines(transform: Transform | None, form: Form) -> list[str]:
    """The transform's part of a result's key."""
    return _read(transform, form, _KEY_READERS).identity()


def _read(transform: Transform | None, form: Form, readers: Sequence[StepReader]) -> Pipeline:
    parts: list[Stage | Python] = [Stage(form, form)]
    is_float = False
    for original in torchvision.flatten(transform):
        last = parts[-1]
        if isinstance(last, Stage):
            stage = extended(last, original, readers)
        else:  # a guess that the unknown step kept the type, which is checked on every batch
            stage = None if is_float else extended(Stage(form, form), original, readers)
        if stage:
            form, is_float = stage.gives, stage.to_float is not None
        part = stage or Python((*(last.originals if isinstance(last, Python) else ()), original))
        parts = [*(parts[:-1] if type(part) is type(last) else parts), part]
    first, *rest = parts
    assert isinstance(first, Stage)
    return Pipeline(first, tuple(rest))


def extended(stage: Stage, original: Any, readers: Sequence[StepReader]) -> Stage | None:
    for reader in readers:
        with suppress(UnknownStep):
            return reader(stage, original)
    return None
