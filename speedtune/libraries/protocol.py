"""The interface between speedtune and a loading library."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from speedtune.batches.contents import Chunk, Contents
from speedtune.batches.plan import Plan, Task
from speedtune.config import COMPILED, Config, Option
from speedtune.system.s3 import S3Path

Folder = Path | S3Path
"""This is the location of a copy. Only a library with `reads_s3` is given one in a bucket."""

CHECKPOINT_SECONDS = 10.0
"""A format that needs checkpoints to resume a conversion saves one this often."""

Knobs = Mapping[str, tuple[Option, ...]]
"""Knobs map each of a library's own options to its choices, with the default first."""


class Streams(NamedTuple):
    """The layout of a streaming reader's data, from which an epoch is planned as a few sequential reads."""

    shards: Sequence[np.ndarray]
    lanes: int  # Batch i is read by lane i % lanes.
    buffer: int  # Each lane's shuffle buffer holds this many samples.

    def of_a_subset(self, rows: np.ndarray) -> "Streams":
        """Return the streams of a subset, with each sample numbered by its position in `rows`."""
        places = np.argsort(np.concatenate(self.shards))[rows]
        order, ends = np.argsort(places, kind="stable"), np.cumsum(list(map(len, self.shards)))
        return self._replace(shards=np.split(order, np.searchsorted(places[order], ends[:-1])))


class Format(ABC):
    """A storage format for copies, which writes a job's samples to a folder and reads them back for verification."""

    name: ClassVar[str]
    version: ClassVar[int] = 1
    """Increase this when `write` changes, so that old copies are no longer used."""
    overhead: ClassVar[int] = 32  # Each sample takes this many bytes beyond its own data.
    sequential: ClassVar[bool] = False
    """Set this for a format that is read front to back. Its samples are then written in shuffled order."""

    def estimate(self, contents: Contents) -> int:
        return int(contents.lengths.sum()) + self.overhead * len(contents)

    def resume(self, folder: Path, contents: Contents) -> int:
        """Return how many samples a killed `write` left safely in the folder. The next `write` gets only the rest.

        A format that does not override this starts again in an empty folder.
        """
        return 0

    @abstractmethod
    def write(self, folder: Path, contents: Contents, chunks: Iterator[Chunk]) -> None: ...

    def stored(self, chunk: Chunk, contents: Contents) -> Chunk:
        """Return the chunk as `write` should get it. Override this if the format cannot hold some items as they are."""
        return chunk

    @abstractmethod
    def read(self, folder: Any, contents: Contents) -> Iterator[Chunk]:
        """Yield all that `write` was given, in any order, with pixels as arrays or as their bytes.

        A copy is published only if this matches what was written, byte for byte.
        """

    def payload(self, file: Path) -> range:
        """Return the byte range of this file that its reader checks against `plan.checksums` before use.

        All other bytes are checked when a loader is built.
        """
        return range(0)


class Reader(ABC):
    """A source of batches that serves one epoch at a time. After an abandoned or failed epoch, it is only closed."""

    streams: Streams | None = None
    reusable: bool = True  # Set this to False to get a new reader for each epoch.

    @abstractmethod
    def epoch(self, tasks: Sequence[Task]) -> Generator[Any, None, None]:
        """Yield what the plan's batcher makes of each task, in order."""

    def close(self) -> None:  # noqa: B027
        """Free workers, threads and files."""


class Library(ABC):
    """A loading library's adapter, which declares what the library supports and opens a `Reader` for a plan."""

    name: ClassVar[str]
    module: ClassVar[str]
    """`load` imports this module. The adapter's own file must not import it at the top level."""
    distributions: ClassVar[tuple[str, ...]]
    versions: ClassVar[str] = ""
    """This specifier, as in a requirement, gives the versions that work."""
    install: ClassVar[str]  # This shell command installs the library.
    layouts: ClassVar[tuple[str, ...]]  # The default layout comes first.
    format: ClassVar[Format]
    native: ClassVar[tuple[str, ...]] = ()
    """The library reads sources of these formats in place, so they get the `source` layout."""
    engines: ClassVar[tuple[str | None, ...]] = (COMPILED,)
    """The search tries these values of `engine`, and the first is the default. None means the library's operators."""
    reads_s3: ClassVar[bool] = False
    """Set this if the library streams its copy from a bucket. Other libraries get a copy on the local disk."""
    runs_worker_init: ClassVar[bool] = False
    """Set this if its workers are a `DataLoader`'s, which call the user's `worker_init_fn`."""
    honours_timeout: ClassVar[bool] = False
    """Set this if it gives up on a batch after the `timeout` of the user's `DataLoader`."""
    honours_start_method: ClassVar[bool] = False
    """Set this if its workers can be started with `plan.start_method`."""
    knobs: ClassVar[Knobs] = {}
    cuda_knobs: ClassVar[tuple[str, ...]] = ("pin_memory",)
    """These knobs apply only when batches go to a GPU."""
    pixel_knobs: ClassVar[tuple[str, ...]] = ()
    """These knobs change how pixels are computed, so each choice is checked against the user's pipeline."""
    compared_knobs: ClassVar[tuple[str, ...]] = ()
    """`speedtune compare` measures every choice of these knobs, and not only the first."""
    bucket_options: ClassVar[Mapping[str, Option]] = {}
    """These knobs apply only to a copy in a bucket. Each maps to the choice to try first there."""

    def format_for(self, config: Config) -> Format:
        return self.format

    def refusal(self, plan: Plan) -> str | None:
        """Return why this library cannot run a plan, or None if it can."""
        return None

    def workers(self, wanted: int) -> int:
        """Return the worker count nearest to `wanted` that the library can run with."""
        return wanted

    def knobs_for(self, plan: Plan) -> Knobs:
        """Return the knobs and choices that matter for this plan. The caller filters CUDA and bucket knobs."""
        return self.knobs

    def uses_engine(self, config: Config) -> bool:
        """Return whether the option `engine` makes a difference to this setting."""
        return True

    def uses_processes(self, config: Config) -> bool:
        """Return whether the workers are processes, so that batches travel through shared memory."""
        return config.num_workers > 0

    def read_ahead(self, plan: Plan) -> int:
        """Return how many samples it downloads ahead of its batch queue. The meter drains those before timing."""
        return 0

    def load(self) -> None:
        import_module(self.module)

    def warm(self, plan: Plan, copy: Any) -> None:  # noqa: B027
        """Do slow one-off work, such as compiling, in a process that trials fork from. It must not start CUDA."""

    @abstractmethod
    def open(self, plan: Plan, copy: Any) -> Reader:
        """Open a reader. `copy` is the `Folder` that `format.write` filled, or None for the `source` layout."""
