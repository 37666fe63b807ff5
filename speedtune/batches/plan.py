"""How one setting makes the batches of one job. `planning/plans.py` builds a plan, and a library opens it."""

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
    """In a trial on a sample of a large dataset, it counts how often that has been gone through."""


class PendingBatch(NamedTuple):
    """A batch on its way to the caller. Levels are a quarter of the bytes of floats to pass on."""

    batch: Any
    conversions: tuple[tuple[Path, np.ndarray], ...] = ()
    """It says where the images are still levels, with the table that makes floats of them."""


class Route(Enum):
    """What turns samples into a batch. `route_for` in `planning/plans.py` chooses it."""

    KERNELS = auto()
    """Compiled draws and kernels run all the steps on a whole batch of images."""
    NATIVE = auto()
    """The library's own operators do that."""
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
    """All that a library and its batcher need to know."""

    config: Config
    route: Route
    is_fast: bool
    """If not, no library call is replaced, and batches travel as a plain `DataLoader`'s do."""
    source: Any
    transform: Transform | None
    """It is what the layout leaves of the user's transform."""
    stage: Stage
    """It holds the known steps at the start of that."""
    stored: Contents | None
    """It is None for samples that only the user's code can read, and for images whose sizes are not known."""
    reads_pixels: bool
    device: str
    start_method: str
    in_workers: bool
    """It says whether batches are made in other processes than the caller's."""
    own_code: tuple[Any, ...]
    """These are the user's objects whose code runs for each batch, other than known steps."""
    why_not_native: str | None
    """It says why a library that runs no Python cannot make these batches."""
    seeder: Seeder = field(default_factory=Seeder)
    link: Link | None = None
    """An open reader of a fast plan has one."""
    checksums: Checksums | None = None
    """An open reader of a copy has them."""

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
        """Such a plan draws from the global generators and may not be thread-safe, so it never runs in threads."""
        return bool(self.own_code) or self.route not in (Route.KERNELS, Route.NATIVE)
