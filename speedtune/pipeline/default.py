"""The pipeline that data gets when the user gives none."""

from dataclasses import dataclass
from typing import Any

from speedtune.identity.fingerprint import name_of
from speedtune.pipeline import ops
from speedtune.pipeline.program import Border
from speedtune.pipeline.reading import flatten
from speedtune.pipeline.stages import Pipeline, Stage, ToFloat
from speedtune.sources.base import Transform
from speedtune.system import vision


@dataclass(frozen=True)
class DefaultPipeline:
    """A transform that describes its pipeline without importing torchvision."""

    crop: int | None = None
    padding: int = 0
    """With padding the crop is a `RandomCrop`, and without it a `RandomResizedCrop`."""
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


def describe(transform: Transform | None) -> str:
    """Return the names of the transform's steps, with their sizes and padding, as one line."""

    def one(step: object) -> str:
        size, padding = getattr(step, "size", None), getattr(step, "padding", None)
        if not isinstance(size, int | list | tuple):
            return name_of(step)
        pad = f", padding={_short(padding)}" if isinstance(padding, int | list | tuple) else ""
        return f"{name_of(step)}({_short(size)}{pad})"

    return ", ".join(map(one, flatten(transform))) or "none"


def _short(value: int | list[int] | tuple[int, ...]) -> object:
    return value if isinstance(value, int) else value[0] if len(set(value)) == 1 else tuple(value)
