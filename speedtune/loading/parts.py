"""Provide the attributes that scripts and frameworks read from a `DataLoader`, such as its samplers.

Some build a plain loader from these parts, as Accelerate does to resume in mid-epoch. That loader yields our batches.
"""

import sys
import warnings
from collections.abc import Iterator
from typing import Any

from torch.utils.data import default_collate

from speedtune.batches.plan import Plan, Route
from speedtune.errors import InputError
from speedtune.samples.collate import as_lists

_THEIRS = ("sampler", "batch_sampler", "collate_fn", "worker_init_fn", "generator", "pin_memory", "timeout")
_WHICH_EPOCH = (
    "Batches are being skipped, and this loader has not been told the epoch, so it takes the first. "
    "Call loader.set_epoch(epoch) or load its state before."
)


def unchangeable(name: str) -> InputError:
    return InputError(
        f"{name} cannot be changed on a speedtune loader. Change it on your DataLoader, or build a new one."
    )


def part_of(loader: Any, plan: Plan, name: str) -> Any:
    own, has_batches = loader._job.source.own_loader, plan.options.batched and plan.route is not Route.STREAM
    if name == "batch_sampler" and has_batches:
        return Batches(loader, getattr(own, name, None))
    if name == "prefetch_factor":
        return loader.config.prefetch or None
    if name in _THEIRS and own is not None:
        return getattr(own, name)
    if name == "sampler" and has_batches:
        return Indices(loader)
    if name == "collate_fn" and has_batches:
        return plan.options.collate or (default_collate if plan.source.stacks else as_lists)
    raise AttributeError(f"A speedtune loader has no attribute {name!r}.")


class Batches:
    """A `batch_sampler` that yields the indices of the loader's next epoch. Other attributes come from the user's."""

    def __init__(self, loader: Any, own: Any) -> None:
        self._loader, self._own = loader, own

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[list[Any]]:
        if sys._getframe(1).f_globals.get("__name__") == "accelerate.data_loader" and not self._loader._knows_its_epoch:
            warnings.warn(_WHICH_EPOCH, stacklevel=2)
        return self._loader._indices_of_a_pass()

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        is_ours = name in ("batch_size", "drop_last") and getattr(self._loader, "batch_size", None) is not None
        return getattr(self._loader if is_ours else self._own, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("_loader", "_own"):
            super().__setattr__(name, value)
        elif self._loader._job.options.batch_sampler is None:  # Only a custom batch sampler is asked for batches.
            raise unchangeable(f"batch_sampler.{name}")
        else:
            setattr(self._own, name, value)

    def __eq__(self, other: object) -> bool:
        return other is self or (self._own is not None and self._own == getattr(other, "_own", other))

    def __hash__(self) -> int:
        return id(self._own)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Return the class of the user's batch sampler, so that `isinstance` checks still hold."""
        return type(self if self._own is None else self._own)


class Indices:
    """The `sampler` of a loader that was not made from a `DataLoader`. It yields the next epoch's indices."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[Any]:
        return (index for batch in self._loader._indices_of_a_pass() for index in batch)
