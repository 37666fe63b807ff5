"""The pipeline that data gets when the user gives none."""

from dataclasses import dataclass
from typing import Any

from speedtune.cache.store import Cache
from speedtune.identity.fingerprint import name_of
from speedtune.pipeline import ops
from speedtune.pipeline.program import Border
from speedtune.pipeline.readers.torchvision import flatten
from speedtune.pipeline.stages import Pipeline, Stage, ToFloat
from speedtune.sources.base import Source, Transform
from speedtune.system import vision

_LOOKED_AT = 500
_CIFAR10 = (0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class DefaultPipeline:
    """A transform that can give its pipeline with no torchvision imported."""

    crop: int | None = None
    padding: int = 0
    """Without it, the crop is a resized one."""
    flip: bool = False
    mean_and_std: tuple[tuple[float, ...], tuple[float, ...]] | None = None

    def build(self) -> Transform:
        T, parts = vision.v1, []
        if self.crop:
            parts.append(T.RandomCrop(self.crop, self.padding) if self.padding else T.RandomResizedCrop(self.crop))
        parts += [T.RandomHorizontalFlip()] if self.flip else []
        return T.Compose([*parts, T.ToTensor(), *([T.Normalize(*self.mean_and_std)] if self.mean_and_std else [])])

    def __call__(self, image: Any) -> Any:
        return self.build()(image)

    @property
    def pipeline(self) -> Pipeline:
        geometry: list[ops.Op] = []
        if self.crop and (pad := self.padding):
            geometry.append(ops.RandomCrop((self.crop, self.crop), (pad, pad, pad, pad), False, Border()))
        elif self.crop:
            geometry.append(ops.RandomResizedCrop((self.crop, self.crop), (0.08, 1.0), (3 / 4, 4 / 3), "bilinear"))
        geometry += [ops.Flip(1, 0.5)] if self.flip else []
        pairs = list(zip(*(self.mean_and_std or ((0.0,), (1.0,))), strict=True))
        to_float = ToFloat(tuple(1 / 255 / std for _, std in pairs), tuple((0 - mean) / std for mean, std in pairs))
        return Pipeline(Stage("pil", "tensor", tuple(geometry), to_float))


def default_transform(source: Source, cache: Cache) -> DefaultPipeline | None:
    if (images := source.images) is None or images.form != "pil" or source.loader_options.collate:
        return None  # a collate_fn may be waiting for PIL images
    if source.default_pipeline == "cifar10":
        return DefaultPipeline(crop=32, padding=4, flip=True, mean_and_std=_CIFAR10)
    if source.has_boxes:
        return DefaultPipeline(flip=True)
    sizes = (images.sample(min(len(source), _LOOKED_AT)) if images.is_large else images).survey(cache).sizes
    if source.default_pipeline == "random":
        return DefaultPipeline(crop=max(1, int(sizes[0, 0]) * 7 // 8), flip=True, mean_and_std=_IMAGENET)
    return DefaultPipeline() if (sizes == sizes[0]).all() else DefaultPipeline(crop=224)


def describe(transform: Transform | None) -> str:
    """The steps' names, with the sizes that they give."""

    def one(step: object) -> str:
        size, padding = getattr(step, "size", None), getattr(step, "padding", None)
        if not isinstance(size, int | list | tuple):
            return name_of(step)
        pad = f", padding={_short(padding)}" if isinstance(padding, int | list | tuple) else ""
        return f"{name_of(step)}({_short(size)}{pad})"

    return ", ".join(map(one, flatten(transform))) or "none"


def _short(value: int | list[int] | tuple[int, ...]) -> object:
    return value if isinstance(value, int) else value[0] if len(set(value)) == 1 else tuple(value)
