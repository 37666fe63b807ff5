"""torch's `DataLoader`."""

from dataclasses import replace
from typing import ClassVar

from speedtune.config import Config
from speedtune.engines.registry import SEARCHED
from speedtune.libraries.job import Job
from speedtune.libraries.protocol import Folder, Knobs, Library, Reader
from speedtune.libraries.registry import normalize_config, with_engine, with_reuse
from speedtune.libraries.shared.batches import per_batch, per_sample, reads_in_batches
from speedtune.libraries.shared.pack import PackFormat
from speedtune.libraries.shared.reusing import ReusingReader
from speedtune.libraries.shared.streams import StreamReader
from speedtune.libraries.shared.workers import KNOBS, PoolReader, pool_knobs, usual_workers
from speedtune.reuse.findings import FIXED


class Torch(Library):
    name = "torch"
    module = "torch"
    distributions = ("torch",)
    install = "pip install torch"
    layouts = ("source", "decoded", "encoded")
    format = PackFormat()
    reads_s3 = True
    engines = SEARCHED
    reuses = True
    knobs: ClassVar[Knobs] = {"transform": ("batch", "sample"), **KNOBS}
    pixel_knobs = ("transform",)
    native = ("stream",)
    runs_worker_init = honours_timeout = True
    honours_start_method = True

    def knobs_for(self, job: Job, layout: str, workers: int) -> Knobs:
        ways = self.knobs["transform"] if job.start_method == "fork" else ("sample",)
        choice = {"transform": ways} if reads_in_batches(job) and layout == "source" else {}
        return {**choice, **pool_knobs(job, workers)}

    def uses_engine(self, config: Config) -> bool:
        return config.options.get("transform") != "sample"

    def open(self, job: Job, config: Config, copy: Folder | None) -> Reader:
        if job.source.is_stream:
            return StreamReader(job, config)
        if job.reuse:
            return ReusingReader(job, config, job.reuse)
        if is_per_sample(config) or not reads_in_batches(job):
            return PoolReader(per_sample(job), job, config, as_a_plain_loader=True)
        return PoolReader(per_batch(job, config.layout, copy, in_process=not config.num_workers), job, config)


def is_per_sample(config: Config) -> bool:
    """Whether the setting runs the user's transform as it is."""
    return config.library == Torch.name and config.options.get("transform") == "sample"


def plain_loader(job: Job, batch_size: int, workers: int) -> Config:
    """The user's `DataLoader`, or what people write: one on the source, with the transform run per sample."""
    loader_options = job.loader_options
    options: dict[str, str | bool] = {"transform": "sample", "persistent": loader_options.persistent}
    options |= {"pin_memory": loader_options.pin_memory} if loader_options.given else {}
    plain = Config(library=Torch.name, layout="source", batch_size=batch_size, num_workers=workers, options=options)
    return normalize_config(Torch(), job, replace(plain, prefetch=loader_options.prefetch))


def reusing_loader(job: Job, batch_size: int) -> Config:
    """For a dataset that can no longer be seen through."""
    config = plain_loader(job, batch_size, usual_workers(job))
    return with_engine(with_reuse(config, FIXED), SEARCHED[0])


def without_a_copy(job: Job, batch_size: int) -> Config:
    if job.source.images is None:
        return reusing_loader(job, batch_size)
    config = Config(library=Torch.name, layout="source", batch_size=batch_size, num_workers=usual_workers(job))
    return with_engine(config, SEARCHED[0])
