"""The code shared by libraries that map one function over an epoch's tasks, in threads or in processes."""

from abc import abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import islice
from typing import Any, ClassVar

from speedtune.batches.batchers import batcher_for
from speedtune.batches.plan import Plan, Task
from speedtune.config import Config, Option
from speedtune.libraries.protocol import Folder, Format, Knobs, Library, Reader
from speedtune.libraries.shared.blocks import BlockFormat, Blocks, samples_ahead
from speedtune.libraries.shared.pack import PackFormat, from_pack_or_source
from speedtune.system.s3 import S3Path

KNOBS: Knobs = {"method": ("thread", "process"), "reads": ("samples", "blocks")}

Work = Callable[[Any], Any]  # It makes a batch from a task, or from a task with its downloaded samples.


def _reads_blocks(config: Config) -> bool:
    return config.options.get("reads") == "blocks"


class ExecutorLibrary(Library):
    """The base of libraries with no format of their own, which read the source, a pack, or blocks in a bucket."""

    layouts = ("source", "decoded", "encoded")
    format = PackFormat()
    reads_s3 = True
    knobs: ClassVar[Knobs] = KNOBS
    pixel_knobs = ("reads",)
    bucket_options: ClassVar[Mapping[str, Option]] = {"reads": "blocks"}

    def format_for(self, config: Config) -> Format:
        return BlockFormat() if _reads_blocks(config) else self.format

    def knobs_for(self, plan: Plan) -> Knobs:
        reads = {"reads": KNOBS["reads"]} if plan.options.order is None else {}  # Blocks cannot follow a sampler.
        may_use_threads = plan.source.thread_safe and not (plan.runs_python or plan.options.timeout)
        others = {name: choices for name, choices in self.knobs.items() if name not in KNOBS}
        methods = KNOBS["method"] if may_use_threads else ("process",)
        return {"method": methods, **reads, **others} if plan.config.num_workers else reads

    def uses_processes(self, config: Config) -> bool:
        return config.options.get("method") == "process"

    def read_ahead(self, plan: Plan) -> int:
        return samples_ahead(plan) if _reads_blocks(plan.config) else 0


class ExecutorReader(Reader):
    """The base of readers that feed every epoch's tasks to one executor, since a restart takes tenths of a second."""

    def __init__(self, plan: Plan, copy: Folder | None) -> None:
        self._work: Work
        self._blocks: Blocks | None = None
        if _reads_blocks(plan.config):
            assert isinstance(copy, S3Path)
            batcher, self._blocks = batcher_for(plan), Blocks(plan, copy)
            self._work, self.streams = lambda loaded: batcher(*loaded), self._blocks.streams
        else:
            self._work = from_pack_or_source(plan, copy)
        self._depth, self._has_started = plan.config.num_workers * plan.config.prefetch, False
        self.reusable = not plan.own_code  # The state of user code may change between epochs.

    @abstractmethod
    def _start(self) -> None: ...

    @abstractmethod
    def _put(self, task: Any) -> None: ...

    @abstractmethod
    def _next(self) -> Any:
        """Wait for the batch of the earliest task that is still pending."""

    def epoch(self, tasks: Sequence[Task]) -> Generator[Any, None, None]:
        if not tasks:  # An SPDL pipeline that is stopped at once would leave unawaited coroutines.
            return
        if not self._has_started:
            self._start()
            self._has_started = True
        with closing(self._blocks.load(tasks) if self._blocks else (task for task in tasks)) as waiting:
            self._feed(waiting, self._depth)
            for _ in tasks:
                self._feed(waiting, 0 if self._depth else 1)
                batch = self._next()
                self._feed(waiting, 1 if self._depth else 0)
                yield batch

    def _feed(self, waiting: Iterator[Any], count: int) -> None:
        for task in islice(waiting, count):
            self._put(task)
