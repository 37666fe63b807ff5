"""A stock dataset whose transform begins with a fixed step of the user's own. Its result can be kept."""

from typing import Any

from speedtune.pipeline.stages import Pipeline, Python
from speedtune.reuse.draws import Draws, all_generators
from speedtune.sources.base import ImageSource, Transform
from speedtune.system.patches import Patches


def may_begin_fixed(pipeline: Pipeline) -> bool:
    """Whether an unknown step comes before any known one has drawn."""
    is_unknown = bool(pipeline.rest) and isinstance(pipeline.rest[0], Python)
    return is_unknown and not any(op.random for op in pipeline.first.ops)


def begins_fixed(source: ImageSource, pipeline: Pipeline) -> bool:
    """Whether that step draws nothing for the first sample. It runs the user's code."""
    draws, image = Draws(all_generators()), source.load(0)
    with Patches([draws.hooks()]).applied():
        state = draws.state()
        for step in (*pipeline.first.steps, pipeline.rest[0].steps[0]):
            image = step(image)
        return draws.state() == state


class Transformed:
    def __init__(self, source: ImageSource, transform: Transform) -> None:
        self.source, self.transform = source, transform

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> Any:
        image = self.transform(self.source.load(index))
        return next(self.source.join([image], self.source.labels[index : index + 1]))
