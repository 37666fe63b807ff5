"""The pipeline that data gets when the user gives none."""

from torchvision import transforms as T

from speedtune.data.cache import Cache
from speedtune.data.coco import CocoSource
from speedtune.data.source import ImageSource, Source, Transform
from speedtune.fingerprint import name_of
from speedtune.transforms.read import flatten

_LOOKED_AT = 500


def usual_transform(source: Source, cache: Cache) -> Transform | None:
    if not isinstance(source, ImageSource) or source.form != "pil" or source.habits.collate:
        return None  # a collate_fn may be waiting for PIL images
    if source.usual_pipeline == "cifar10":
        augment = [T.RandomCrop(32, padding=4), T.RandomHorizontalFlip()]
        return T.Compose([*augment, T.ToTensor(), T.Normalize((0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616))])
    if isinstance(source, CocoSource):
        return T.Compose([T.RandomHorizontalFlip(), T.ToTensor()])
    sizes = (source.sample(min(len(source), _LOOKED_AT)) if source.is_large else source).survey(cache).sizes
    if source.usual_pipeline == "random":
        crop = max(1, int(sizes[0, 0]) * 7 // 8)
        augment = [T.RandomResizedCrop(crop), T.RandomHorizontalFlip()]
        return T.Compose([*augment, T.ToTensor(), T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))])
    if (sizes == sizes[0]).all():
        return T.ToTensor()
    return T.Compose([T.RandomResizedCrop(224), T.ToTensor()])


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
