"""Choose the pipeline of data that comes with no transform."""

from speedtune.cache.store import Cache
from speedtune.pipeline.default import DefaultPipeline
from speedtune.sources.base import Source

_LOOKED_AT = 500
_CIFAR10 = (0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def default_transform(source: Source, cache: Cache) -> DefaultPipeline | None:
    if (images := source.images) is None or images.form != "pil" or source.loader_options.collate:
        return None  # A collate_fn may expect PIL images.
    if source.default_pipeline == "cifar10":
        return DefaultPipeline(crop=32, padding=4, flip=True, mean_and_std=_CIFAR10)
    if source.has_boxes:
        return DefaultPipeline(flip=True)
    sizes = (images.sample(min(len(source), _LOOKED_AT)) if images.is_large else images).survey(cache).sizes
    if source.default_pipeline == "random":
        return DefaultPipeline(crop=max(1, int(sizes[0, 0]) * 7 // 8), flip=True, mean_and_std=_IMAGENET)
    return DefaultPipeline() if (sizes == sizes[0]).all() else DefaultPipeline(crop=224)
