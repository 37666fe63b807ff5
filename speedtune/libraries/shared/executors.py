"""The code shared by libraries that map one function over an epoch's tasks, in threads or in processes."""

from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, ClassVar

from speedtune.batches.batchers import batcher_for
from speedtune.batches.plan import Plan, Task
from speedtune.config import Config, Option
from speedtune.libraries.protocol import Folder, Format, Knobs, Library
from speedtune.libraries.shared.blocks import BlockFormat, Blocks, samples_ahead
from speedtune.libraries.shared.pack import PackFormat, from_pack_or_source
from speedtune.system.s3 import S3Path

KNOBS: Knobs = {"method": ("thread", "process"), "reads": ("samples", "blocks")}

Work = Callable[[Any], Any]  # It makes a batch from a task, or from a task with its downloaded samples.


class ExecutorLibrary(Library):
    """The base of libraries with no format of their own, which read the source, a pack, or blocks in a bucket."""

    layouts = ("source", "decoded", "encoded")
    format = PackFormat()
    reads_s3 = True
    knobs: ClassVar[Knobs] = KNOBS
    pixel_knobs = ("reads",)
    bucket_options: ClassVar[Mapping[str, Option]] = {"reads": "blocks"}

    def format_for(self, config: Config) -> Format:
        return BlockFormat() if config.options.get("reads") == "blocks" else self.format

    def knobs_for(self, plan: Plan) -> Knobs:
        reads = {"reads": KNOBS["reads"]} if plan.options.order is None else {}  # Blocks cannot follow a sampler.
        may_use_threads = plan.source.thread_safe and not (plan.runs_python or plan.options.timeout)
        others = {name: choices for name, choices in self.knobs.items() if name not in KNOBS}
        methods = KNOBS["method"] if may_use_threads else ("process",)
        return {"method": methods, **reads, **others} if plan.config.num_workers else reads

    def uses_processes(self, config: Config) -> bool:
        return config.options.get("method") == "process"

    def read_ahead(self, plan: Plan) -> int:
        return samples_ahead(plan) if self.format_for(plan.config).sequential else 0

    def work_for(self, plan: Plan, copy: Folder | None) -> tuple[Work, Blocks | None]:
        if not self.format_for(plan.config).sequential:
            return from_pack_or_source(plan, copy), None
        assert isinstance(copy, S3Path)
        batcher = batcher_for(plan)
        return lambda loaded: batcher(*loaded), Blocks(plan, copy)


def inputs_for(tasks: Sequence[Task], blocks: Blocks | None) -> Generator[Any, None, None]:
    """Yield the argument of `Work` for each task: the task itself, or with `blocks` the task and its samples."""
    yield from blocks.load(tasks) if blocks else tasks
