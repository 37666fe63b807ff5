"""Run the user's own steps so that the engine does their work on pixels."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np

from speedtune.engines.batchwise import Drawn
from speedtune.engines.compiled import CompiledEngine
from speedtune.engines.deferred import albumentations, batches, conversions, functional, pillow
from speedtune.engines.deferred.calls import rendering_with
from speedtune.engines.deferred.conversions import deferred_as
from speedtune.engines.deferred.images import DeferredImage, settle_survivors
from speedtune.engines.deferred.renderer import Renderer
from speedtune.engines.deferred.tensors import is_unused
from speedtune.pipeline.program import Rows
from speedtune.pipeline.stages import Stage
from speedtune.sources.base import Form, Pixels
from speedtune.system.patches import Patches

HOOKS = [module.HOOKS for module in (pillow, functional, conversions, batches, albumentations)]


@contextmanager
def recording(patches: Patches, renderer: Renderer | None) -> Iterator[None]:
    try:
        with patches.applied(), rendering_with(renderer):
            yield
    finally:
        settle_survivors()


class RecordingEngine(CompiledEngine):
    """For one reader. The objects that it gives are deferred, and only of use within `recording`."""

    def __init__(self, namespaces: Sequence[dict[str, Any]] = ()) -> None:
        """`namespaces` are the user's modules, which may have imported a function by its name."""
        self.renderer = Renderer(CompiledEngine())
        self._patches = Patches(HOOKS, namespaces)
        self._patches.prepare()

    def recording(self) -> AbstractContextManager[None]:
        return recording(self._patches, self.renderer)

    def as_objects(self, images: Pixels, form: Form) -> list[Any]:
        return [deferred_as(image, form) for image in images]

    def taken_back(self, stage: Stage, objects: list[Any], seed: int) -> Drawn | None:
        if stage.takes == "pil":
            chains = [each.chain() if isinstance(each, DeferredImage) and each.is_plain else None for each in objects]
            shapes = [
                (len(each.mode), each.height, each.width) for each, chain in zip(objects, chains, strict=True) if chain
            ]
        else:
            owed = [each.owed for each in objects if is_unused(each) and each.is_image == (stage.takes == "image")]
            chains, shapes = [each[:2] for each in owed], [each.dimensions for each in owed if not each.to_float]
        if len(shapes) < len(objects) or len({shape[0] for shape in shapes}) > 1:
            return super().taken_back(stage, list(map(batches.settle, objects)), seed)
        images, (noted,) = self.renderer.program([origin.start(calls) for origin, calls in filter(None, chains)])
        assert isinstance(noted, Rows)
        sizes = np.array(shapes)[:, 1:]
        return Drawn.of(stage, images, seed, [Rows(noted.table, noted.data, sizes)])
