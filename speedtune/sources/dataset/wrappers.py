"""The loaders of frameworks, taken apart into a plain `DataLoader` and what is done around it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.utils.data import BatchSampler, DataLoader

from speedtune.errors import InputError


@dataclass(frozen=True)
class Wrapper:
    """The framework's wrapping, which goes back around the loader that replaces the plain one."""

    around: Callable[[Any], Any]
    splits_among_ranks: bool = False


def unwrapped(data: Any) -> tuple[Any, Wrapper | None]:
    """Split a framework's loader, known by its `__iter__` and never imported. Return anything else unchanged."""
    iterate = getattr(type(data), "__iter__", None)
    name = f"{getattr(iterate, '__module__', '')}.{getattr(iterate, '__qualname__', '')}".removesuffix(".__iter__")
    if name == "accelerate.data_loader.DataLoaderShard" and not data.skip_batches:
        plain, _ = unwrapped(data.base_dataloader)
        return plain, Wrapper(lambda ours: _like(data, type(data), base_dataloader=ours), splits_among_ranks=True)
    if name == "timm.data.loader.PrefetchLoader":
        return unwrapped(data.loader)[0], Wrapper(lambda ours: _like(data, type(data), loader=ours))
    if name == "webdataset.pipeline.DataPipeline" and data.pipeline and isinstance(data.pipeline[0], DataLoader):
        plain, *stages = data.pipeline
        return plain, Wrapper(lambda ours: _like(data, type(data), pipeline=[ours.__iter__, *stages]))
    if name == "timm.data.loader.MultiEpochsDataLoader":
        order = "sampler" if data.batch_sampler is None else "batch_sampler"
        once = {order: getattr(data, order).sampler, "persistent_workers": data.num_workers > 0}
        return _like(data, DataLoader, **once), None
    if name == "torchdata.stateful_dataloader.stateful_dataloader.StatefulDataLoader":
        batches = data.batch_sampler
        if type(batches).__module__.startswith("torchdata."):
            batches = BatchSampler(batches.sampler, batches.batch_size, batches.drop_last)
        return _like(data, DataLoader, batch_sampler=batches), None
    if isinstance(data, DataLoader) and iterate is not DataLoader.__iter__:
        raise InputError(
            f"{type(data).__name__} iterates with its own code, which tune() cannot keep. "
            "Pass the plain DataLoader, or leave the script as it is and use `speedtune run`."
        )
    return data, None


def _like(original: Any, kind: type, **changes: Any) -> Any:
    twin: Any = object.__new__(kind)
    vars(twin).update(vars(original), **changes)
    return twin
