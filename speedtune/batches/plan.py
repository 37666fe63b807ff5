"""Describe how one setting makes one job's batches. `planning/plans.py` builds a plan, and a library opens it."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from speedtune.batches.checksums import Checksums
from speedtune.batches.contents import Contents
from speedtune.config import Config
from speedtune.errors import SpeedtuneError
from speedtune.fetching.link import Link
from speedtune.pipeline.stages import Stage
from speedtune.samples.tree import Path
from speedtune.sources.base import Transform
from speedtune.sources.options import LoaderOptions
from speedtune.system.seeding import Seeder


class Task(NamedTuple):
    """One batch to make: which samples, in order, and the seed of its random choices."""

    indices: np.ndarray
    seed: int
    lap: int = 0
    """In a trial on a sample of a large dataset, this counts the earlier passes over the sample in this epoch."""


class PendingBatch(NamedTuple):
    """A batch on its way to the caller. Its images may still be uint8, which is a quarter of the bytes to transfer."""

    batch: Any
    conversions: tuple[tuple[Path, np.ndarray], ...] = ()
    """Each entry is the path of images that are still uint8, and the lookup table that converts them to floats."""


class Route(Enum):
    """The method that turns samples into a batch. `route_for` in `planning/plans.py` chooses it."""

    KERNELS = auto()
    """Compiled draws and kernels run all the steps on a whole batch of images."""
    NATIVE = auto()
    """The library's own operators run all the steps."""
    STEPS = auto()
    """The user's transform is called for each image."""
    RECORDS = auto()
    """Stored samples are unpacked and collated."""
    TENSORS = auto()
    """Each tensor of a `TensorDataset` is indexed once."""
    DATASET = auto()
    """torch's own fetcher calls the user's `__getitem__`."""
    STREAM = auto()
    """The user's `IterableDataset` is iterated."""


@dataclass(frozen=True, eq=False)
class Plan:
    """Everything that a library and its batcher need in order to make one setting's batches."""

    config: Config
    route: Route
    is_fast: bool
    """When false, no library call is patched, and batches are transferred as in a plain `DataLoader`."""
    source: Any
    transform: Transform | None
    """This is the part of the user's transform that has not already been applied to the stored pixels."""
    stage: Stage
    """These are the recognised steps at the start of `transform`."""
    stored: Contents | None
    """This is None for samples that only the user's code can read, and for images whose sizes are unknown."""
    reads_pixels: bool
    device: str
    start_method: str
    in_workers: bool
    """When true, batches are made in worker processes rather than in the caller's."""
    own_code: tuple[Any, ...]
    """These are the user's objects whose code runs for each batch, apart from recognised steps."""
    why_not_native: str | None
    """This is the reason, if any, why a library that runs no Python cannot make these batches."""
    seeder: Seeder = field(default_factory=Seeder)
    link: Link | None = None
    """The link is set when a reader opens a fast plan."""
    checksums: Checksums | None = None
    """The checksums are set when a reader opens a copy."""

    @property
    def options(self) -> LoaderOptions:
        return self.source.loader_options

    @property
    def contents(self) -> Contents:
        if self.stored is None:
            raise SpeedtuneError(f"The samples of {self.source.label} have not been surveyed.")
        return self.stored

    @property
    def uses_kernels(self) -> bool:
        return self.is_fast and self.route not in (Route.RECORDS, Route.TENSORS)

    @property
    def runs_python(self) -> bool:
        """Return whether batches run code that uses the global generators or may not be thread-safe, so no threads."""
        return bool(self.own_code) or self.route not in (Route.KERNELS, Route.NATIVE)
