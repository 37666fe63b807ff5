"""What the user's own `DataLoader` does beyond reading its dataset."""

import inspect
import multiprocessing
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from speedtune.identity.fingerprint import fingerprint, name_of

_FOLLOWED = (
    *("dataset", "batch_size", "shuffle", "sampler", "batch_sampler", "num_workers", "collate_fn", "pin_memory"),
    *("drop_last", "timeout", "worker_init_fn", "multiprocessing_context", "generator", "prefetch_factor"),
    "persistent_workers",
)


@dataclass(frozen=True)
class LoaderOptions:
    """The settings of the user's `DataLoader`. The defaults are for data that came without one."""

    batch_size: int | None = None
    batched: bool = True
    """This is false for `batch_size=None`, where each item is delivered as it is."""
    shuffle: bool = True
    drop_last: bool = False
    sampler: Any = None
    """The sampler is set only if it does more than a plain shuffle, and so defines the epoch."""
    batch_sampler: Any = None
    collate: Callable[[Any], Any] | None = None
    worker_init: Callable[[int], None] | None = None
    generator: Any = None
    num_workers: int | None = None
    prefetch: int = 2
    persistent: bool = False
    pin_memory: bool = False
    timeout: float = 0
    start_method: str = "fork"
    """Workers start by this method, which is 'fork' unless the user has chosen another."""
    unfollowed: tuple[str, ...] = ()
    """These arguments are set on the loader, but only `speedtune run` follows them."""

    @property
    def given(self) -> bool:
        return self.num_workers is not None

    @property
    def order(self) -> Any:
        """The order is the sampler or batch sampler that defines the epoch, if there is one."""
        return self.sampler if self.batch_sampler is None else self.batch_sampler

    @property
    def sets_own_batches(self) -> bool:
        return self.batch_sampler is not None or not self.batched

    def identity(self) -> list[str]:
        """Return the options' part of a key. A sampler counts by its class: its attributes hold a rank and an epoch."""
        parts = {"collate_fn": self.collate, "worker_init_fn": self.worker_init}
        parts["sampler"] = None if self.order is None else type(self.order)
        lines = [f"{role}: {name_of(part)} {fingerprint(part)}" for role, part in parts.items() if part is not None]
        return lines + ([] if self.batched else ["batch_size=None"])

    def for_other_data(self) -> "LoaderOptions":
        """Return the options for other data, which is collated alike but is not what the sampler was made for."""
        kept = ("batched", "collate", "worker_init", "pin_memory", "timeout", "start_method")
        return LoaderOptions(**{name: getattr(self, name) for name in kept})


def options_of(loader: Any) -> LoaderOptions:
    """Return the options of any object that has a `DataLoader`'s attributes."""
    from torch.utils import data

    batches, sampler, size, drop_last = loader.batch_sampler, loader.sampler, loader.batch_size, loader.drop_last
    own_batches = batches is not None and type(batches) is not data.BatchSampler
    if batches is not None and not own_batches:
        sampler, size, drop_last = batches.sampler, batches.batch_size, batches.drop_last
    streamed = isinstance(loader.dataset, data.IterableDataset)
    plain = streamed or own_batches or _is_plain(sampler, loader.dataset)
    if own_batches:
        size = getattr(batches, "batch_size", None)
    usual = data.default_convert if batches is None else data.default_collate
    return LoaderOptions(
        batch_size=size if isinstance(size, int) and size > 0 else 1,
        batched=batches is not None,
        shuffle=type(sampler) is not data.SequentialSampler or own_batches,
        drop_last=drop_last,
        sampler=None if plain else sampler,
        batch_sampler=batches if own_batches else None,
        collate=None if loader.collate_fn is usual else loader.collate_fn,
        worker_init=loader.worker_init_fn,
        generator=getattr(sampler, "generator", None) if plain and loader.generator is None else loader.generator,
        num_workers=loader.num_workers,
        prefetch=loader.prefetch_factor or 2,
        persistent=loader.persistent_workers,
        pin_memory=loader.pin_memory,
        timeout=loader.timeout,
        start_method=_start_method(loader),
        unfollowed=_unfollowed(loader),
    )


def _start_method(loader: Any) -> str:
    """Return the user's start method, or 'fork'. The platform's own default says nothing about the user's code."""
    if loader.multiprocessing_context is not None:
        return loader.multiprocessing_context.get_start_method()
    method = multiprocessing.get_start_method(allow_none=True)
    return method if method and loader.num_workers and method != multiprocessing.get_all_start_methods()[0] else "fork"


def _unfollowed(loader: Any) -> tuple[str, ...]:
    """Return the non-default arguments that speedtune does not follow, including any that a later torch adds."""
    return tuple(
        f"{name}={value!r}"
        for name, default in arguments_of_a_loader().items()
        if name not in _FOLLOWED and (value := getattr(loader, name, default)) != default
    )


@cache
def arguments_of_a_loader() -> dict[str, Any]:
    """Return the parameters of `DataLoader`, with their defaults."""
    from torch.utils.data import DataLoader

    return {name: each.default for name, each in inspect.signature(DataLoader).parameters.items()}


def _is_plain(sampler: Any, dataset: Any) -> bool:
    """Return whether the sampler gives every sample once, in order or shuffled."""
    from torch.utils.data import RandomSampler, SequentialSampler

    kind = type(sampler)
    if kind is not SequentialSampler and not (kind is RandomSampler and not sampler.replacement):
        return False
    return hasattr(dataset, "__len__") and len(sampler) == len(sampler.data_source) == len(dataset)
