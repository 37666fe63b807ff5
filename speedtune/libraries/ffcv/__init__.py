"""FFCV: a memory-mapped .beton file, read by threads that run the compiled engine.

Where a batch takes Python, as samples of other schemas do, `DataLoader` workers read the same file.
"""

from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch

from speedtune.config import Config
from speedtune.libraries.checksums import errors_as_damage
from speedtune.libraries.job import Job
from speedtune.libraries.protocol import Chunk, Knobs, Library, Reader
from speedtune.libraries.shared.joined import Joinable
from speedtune.libraries.shared.workers import PoolReader

if TYPE_CHECKING:
    from speedtune.libraries.ffcv.mapped import BetonSamples

HEADERS = "apt-get install --no-install-recommends g++ libopencv-dev libturbojpeg0-dev pkg-config libgl1 libglib2.0-0"
_LARGEST_SIDE = 65535
_SMALLEST_PAGE = 8 << 20


def _stored_bytes(job: Job, layout: str) -> np.ndarray:
    """FFCV decodes only JPEG, so other files are stored as pixels in either layout."""
    if job.source.records:
        return job.bytes_in(layout)
    pixels = job.sizes_in(layout).prod(axis=1) * job.images.channels
    return pixels if layout == "decoded" else np.where(job.survey.plain, job.files.file_sizes, pixels)


def _page_size(job: Job, layout: str) -> int:
    """A sample must fit in one page."""
    return max(_SMALLEST_PAGE, 1 << int(_stored_bytes(job, layout).max()).bit_length())


def _runs_compiled(job: Job) -> bool:
    """Without the option `engine` too, as it always has."""
    return job.engine_name in (None, "compiled") and not job.why_not_native() and not job.loader_options.timeout


class _Beton(Joinable):
    name = "ffcv"

    def labels_in(self, part: Path, job: Job) -> np.ndarray:
        from speedtune.libraries.ffcv.mapped import tables_of

        return tables_of(job, part).metadata["f1"].astype(np.int64)

    def estimate(self, job: Job, layout: str) -> int:
        sizes, page = _stored_bytes(job, layout).astype(float), _page_size(job, layout)
        # The sample that does not fit at a page's end is more often a large one.
        wasted = (sizes**2).sum() / sizes.sum() / 2
        return int(sizes.sum() * page / (page - wasted)) + 2 * page + 48 * len(sizes)

    def resume(self, folder: Path, job: Job, layout: str) -> int:
        from speedtune.libraries.ffcv.writer import samples_saved

        return samples_saved(folder)

    def write(self, folder: Path, job: Job, layout: str, chunks: Iterator[Chunk]) -> None:
        from speedtune.libraries.ffcv.writer import write_beton

        write_beton(folder, job, layout, chunks, _page_size(job, layout))

    def stored(self, chunk: Chunk, job: Job, layout: str) -> Chunk:
        if job.source.records or layout != "encoded":
            return chunk
        items: Any = [
            item if job.survey.plain[index] else job.files.decode(np.array([index]), [item])[0]
            for index, item in zip(chunk.indices.tolist(), chunk.items, strict=True)
        ]
        return chunk._replace(items=items)

    def read(self, folder: Path, job: Job, layout: str) -> Iterator[Chunk]:
        from speedtune.libraries.ffcv.mapped import read_beton

        return read_beton(job, layout, folder)

    def payload(self, file: Path) -> range:
        from speedtune.libraries.ffcv.writer import pages_of

        return pages_of(file)


class FFCV(Library):
    name = "ffcv"
    module = "ffcv"
    distributions = ("ffcv",)
    versions = ">=1.0.2,<1.1"
    install = f"sudo {HEADERS} && pip install 'ffcv>=1.0.2,<1.1' setuptools"
    layouts = ("decoded", "encoded")
    format = _Beton()
    engines = ("compiled",)
    honours_timeout = True
    knobs: ClassVar[Knobs] = {"method": ("process",)}

    def refusal(self, job: Job, layout: str) -> str | None:
        if job.source.records:
            return None
        if job.loader_options.batch_sampler is not None:
            return job.why_not_native()
        if job.sizes_in(layout).max() > _LARGEST_SIDE:
            return f"its format cannot hold an image with a side above {_LARGEST_SIDE}"
        return None

    def workers(self, wanted: int) -> int:
        return max(1, wanted)

    def knobs_for(self, job: Job, layout: str, workers: int) -> Knobs:
        return {} if _runs_compiled(job) else self.knobs

    def uses_processes(self, config: Config) -> bool:
        return "method" in config.options

    def load(self) -> None:
        threads = torch.get_num_threads()
        try:
            import_module("speedtune.libraries.ffcv.reader")
        finally:
            torch.set_num_threads(threads)  # importing FFCV sets it to one

    def warm(self, job: Job, layout: str, copy: Path | None) -> None:
        from speedtune.libraries.ffcv.reader import compile_now

        if _runs_compiled(job):
            compile_now(job, layout, _samples(job, copy))

    def open(self, job: Job, config: Config, copy: Path | None) -> Reader:
        from speedtune.libraries.ffcv.mapped import MappedBeton
        from speedtune.libraries.ffcv.reader import BetonReader

        if self.uses_processes(config):
            return PoolReader(MappedBeton(job, config, _samples(job, copy)), job, config)
        return BetonReader(job, config, _samples(job, copy))


def _samples(job: Job, copy: Path | None) -> "BetonSamples":
    from speedtune.libraries.ffcv.mapped import BetonSamples

    assert copy is not None
    with errors_as_damage():
        return BetonSamples(job, copy, _Beton().places_in(copy, job), job.checksums)
