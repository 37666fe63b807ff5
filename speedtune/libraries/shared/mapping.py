"""What the libraries share that map one function over an epoch's tasks, in threads or in processes."""

from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, ClassVar

from speedtune.config import Config, Option
from speedtune.engines.registry import SEARCHED
from speedtune.libraries.job import Job
from speedtune.libraries.protocol import Folder, Format, Knobs, Library, Task
from speedtune.libraries.shared.batches import Batcher, per_batch
from speedtune.libraries.shared.blocks import BlockFormat, Blocks, samples_ahead
from speedtune.libraries.shared.pack import PackFormat
from speedtune.system.s3 import S3Path

KNOBS: Knobs = {"method": ("thread", "process"), "reads": ("samples", "blocks")}

Work = Callable[[Any], Any]
"""Makes a batch of a task, or of a task that comes with its samples."""


class MappingLibrary(Library):
    layouts = ("source", "decoded", "encoded")
    format = PackFormat()
    reads_s3 = True
    engines = SEARCHED
    knobs: ClassVar[Knobs] = KNOBS
    pixel_knobs = ("reads",)
    bucket_options: ClassVar[Mapping[str, Option]] = {"reads": "blocks"}

    def format_for(self, config: Config) -> Format:
        return BlockFormat() if config.options.get("reads") == "blocks" else self.format

    def knobs_for(self, job: Job, layout: str, workers: int) -> Knobs:
        reads = {"reads": KNOBS["reads"]} if job.loader_options.order is None else {}  # blocks cannot follow a sampler
        may_use_threads = job.source.thread_safe and not (job.runs_user_code or job.loader_options.timeout)
        others = {name: choices for name, choices in self.knobs.items() if name not in KNOBS}
        return {"method": KNOBS["method"] if may_use_threads else ("process",), **reads, **others} if workers else reads

    def uses_processes(self, config: Config) -> bool:
        return config.options.get("method") == "process"

    def read_ahead(self, job: Job, config: Config) -> int:
        return samples_ahead(job, config) if self.format_for(config).sequential else 0

    def work_for(self, job: Job, config: Config, copy: Folder | None) -> tuple[Work, Blocks | None]:
        in_process = not self.uses_processes(config)
        if not self.format_for(config).sequential:
            return per_batch(job, config.layout, copy, in_process=in_process), None
        assert isinstance(copy, S3Path)
        batcher = Batcher(job, config.layout, in_process=in_process)
        return lambda loaded: batcher(*loaded), Blocks(job, config, copy)


def inputs_for(tasks: Sequence[Task], blocks: Blocks | None) -> Generator[Any, None, None]:
    """What `Work` takes for each."""
    yield from blocks.load(tasks) if blocks else tasks
