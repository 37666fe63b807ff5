"""The seam between speedtune and a loading library."""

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
"""Where a copy is. Only a library with `reads_s3` is given one in a bucket."""

CHECKPOINT_SECONDS = 10.0
"""How often a format that must save its progress does so."""

Knobs = Mapping[str, tuple[Option, ...]]
"""A library's own options and their choices, the default first."""


class Streams(NamedTuple):
    """How a streaming reader's data lies, so that an epoch can be planned as a few sequential reads."""

    shards: Sequence[np.ndarray]
    lanes: int
    """Batch i is read by lane i % lanes."""
    buffer: int
    """Samples that a lane can hold for shuffling."""

    def of_a_subset(self, rows: np.ndarray) -> "Streams":
        """With positions in `rows` in place of the samples' numbers."""
        places = np.argsort(np.concatenate(self.shards))[rows]
        order, ends = np.argsort(places, kind="stable"), np.cumsum(list(map(len, self.shards)))
        return self._replace(shards=np.split(order, np.searchsorted(places[order], ends[:-1])))


class Format(ABC):
    name: ClassVar[str]
    version: ClassVar[int] = 1
    """Raise it when `write` changes, and old copies are no longer used."""
    overhead: ClassVar[int] = 32
    """Bytes per sample beyond the sample itself."""
    sequential: ClassVar[bool] = False
    """A format that is read front to back gets its samples shuffled."""

    def estimate(self, contents: Contents) -> int:
        return int(contents.lengths.sum()) + self.overhead * len(contents)

    def resume(self, folder: Path, contents: Contents) -> int:
        """How many samples a killed `write` left safely in the folder. The next one gets only the rest.

        A format that does not override this starts again in an empty folder.
        """
        return 0

    @abstractmethod
    def write(self, folder: Path, contents: Contents, chunks: Iterator[Chunk]) -> None: ...

    def stored(self, chunk: Chunk, contents: Contents) -> Chunk:
        """What `write` is to be given, for a format that cannot hold some items as they are."""
        return chunk

    @abstractmethod
    def read(self, folder: Any, contents: Contents) -> Iterator[Chunk]:
        """Yield all that `write` was given, in any order, with pixels as arrays or as their bytes.

        A copy is published only if that is the same, byte for byte.
        """

    def payload(self, file: Path) -> range:
        """The bytes of this file that its reader checks against `plan.checksums`, before it uses them.

        All others are checked when a loader is built.
        """
        return range(0)


class Reader(ABC):
    """Serves one epoch at a time. After one that was abandoned or failed, it is only closed."""

    streams: Streams | None = None
    reusable: bool = True
    """False asks for a new reader each epoch."""

    @abstractmethod
    def epoch(self, tasks: Sequence[Task]) -> Generator[Any, None, None]:
        """Yield what the plan's batcher makes of each task, in order."""

    def close(self) -> None:  # noqa: B027
        """Free workers, threads and files."""


class Library(ABC):
    name: ClassVar[str]
    module: ClassVar[str]
    """What to import. A library's own file must not import it at the top."""
    distributions: ClassVar[tuple[str, ...]]
    versions: ClassVar[str] = ""
    """The versions that work, as in a requirement."""
    install: ClassVar[str]
    """The line that installs it."""
    layouts: ClassVar[tuple[str, ...]]
    """The usual one first."""
    format: ClassVar[Format]
    native: ClassVar[tuple[str, ...]] = ()
    """The formats of sources that it reads in place, and that so get the `source` layout."""
    engines: ClassVar[tuple[str | None, ...]] = (COMPILED,)
    """These values of the option `engine` are searched, and the first is its default. None is its own operators."""
    reads_s3: ClassVar[bool] = False
    """Whether it streams its copy from a bucket. Others get theirs on the local disk."""
    runs_worker_init: ClassVar[bool] = False
    """Whether its workers are a `DataLoader`'s, which call the user's `worker_init_fn`."""
    honours_timeout: ClassVar[bool] = False
    """Whether it gives up on a batch after the `timeout` of the user's `DataLoader`."""
    honours_start_method: ClassVar[bool] = False
    """Whether its workers can be started by `plan.start_method`."""
    knobs: ClassVar[Knobs] = {}
    cuda_knobs: ClassVar[tuple[str, ...]] = ("pin_memory",)
    """Knobs that apply only when batches go to a GPU."""
    pixel_knobs: ClassVar[tuple[str, ...]] = ()
    """Knobs that change how pixels are computed, so that each choice is checked against the user's pipeline."""
    compared_knobs: ClassVar[tuple[str, ...]] = ()
    """Knobs of which `speedtune compare` measures every choice, and not only the first."""
    bucket_options: ClassVar[Mapping[str, Option]] = {}
    """Knobs that apply only to a copy in a bucket, with the choice to try first there."""

    def format_for(self, config: Config) -> Format:
        return self.format

    def refusal(self, plan: Plan) -> str | None:
        """Why this library cannot carry a plan out."""
        return None

    def workers(self, wanted: int) -> int:
        """The nearest worker count that the library can run with."""
        return wanted

    def knobs_for(self, plan: Plan) -> Knobs:
        """The knobs and choices that make a difference here, `cuda_knobs` and `bucket_options` aside."""
        return self.knobs

    def uses_engine(self, config: Config) -> bool:
        """Whether the option `engine` makes a difference to this setting."""
        return True

    def uses_processes(self, config: Config) -> bool:
        """Whether batches travel through shared memory."""
        return config.num_workers > 0

    def read_ahead(self, plan: Plan) -> int:
        """How many samples it downloads ahead of its queue of batches. The meter uses them up before it times."""
        return 0

    def load(self) -> None:
        import_module(self.module)

    def warm(self, plan: Plan, copy: Any) -> None:  # noqa: B027
        """Do slow one-off work, such as compiling, in a process that trials fork from. It must not start CUDA."""

    @abstractmethod
    def open(self, plan: Plan, copy: Any) -> Reader:
        """`copy` is the `Folder` that `format.write` filled, or None for the `source` layout."""
