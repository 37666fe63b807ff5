"""Load with FFCV, whose threads read a memory-mapped .beton file and run the compiled kernels.

If making a batch needs Python, as it does for samples of other schemas, `DataLoader` workers read the same file.
"""

from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch

from speedtune.batches.checksums import errors_as_damage
from speedtune.batches.contents import Chunk, Contents
from speedtune.batches.plan import Plan, Route
from speedtune.config import Config
from speedtune.libraries.protocol import Knobs, Library, Reader
from speedtune.libraries.shared.joined import Joinable
from speedtune.libraries.shared.workers import PoolReader

if TYPE_CHECKING:
    from speedtune.libraries.ffcv.beton import BetonSamples

HEADERS = "apt-get install --no-install-recommends g++ libopencv-dev libturbojpeg0-dev pkg-config libgl1 libglib2.0-0"
_LARGEST_SIDE = 65535
_SMALLEST_PAGE = 8 << 20


def _stored_bytes(contents: Contents) -> np.ndarray:
    """Return each sample's stored size. FFCV decodes only JPEG, so other files become pixels in either layout."""
    if contents.holds_records:
        return contents.lengths
    pixels = contents.sizes.prod(axis=1) * contents.channels
    return (
        pixels if contents.layout == "decoded" else np.where(contents.survey.plain, contents.source.file_sizes, pixels)
    )


def _page_size(contents: Contents) -> int:
    """Return a page size that fits the largest sample, since a sample cannot span pages."""
    return max(_SMALLEST_PAGE, 1 << int(_stored_bytes(contents).max()).bit_length())


def _runs_compiled(plan: Plan) -> bool:
    return plan.route is Route.KERNELS and not (plan.why_not_native or plan.own_code or plan.options.timeout)


class _Beton(Joinable):
    """FFCV's .beton format. FFCV is imported only when a file is read or written."""

    name = "ffcv"

    def labels_in(self, part: Path, contents: Contents) -> np.ndarray:
        from speedtune.libraries.ffcv.beton import tables_of

        return tables_of(contents, part).metadata["f1"].astype(np.int64)

    def estimate(self, contents: Contents) -> int:
        sizes, page = _stored_bytes(contents).astype(float), _page_size(contents)
        # The sample that does not fit at a page's end is more often a large one.
        wasted = (sizes**2).sum() / sizes.sum() / 2
        return int(sizes.sum() * page / (page - wasted)) + 2 * page + 48 * len(sizes)

    def resume(self, folder: Path, contents: Contents) -> int:
        from speedtune.libraries.ffcv.writer import samples_saved

        return samples_saved(folder)

    def write(self, folder: Path, contents: Contents, chunks: Iterator[Chunk]) -> None:
        from speedtune.libraries.ffcv.writer import write_beton

        write_beton(folder, contents, chunks, _page_size(contents))

    def stored(self, chunk: Chunk, contents: Contents) -> Chunk:
        if contents.holds_records or contents.layout != "encoded":
            return chunk
        items: Any = [
            item if contents.survey.plain[index] else contents.source.decode(np.array([index]), [item])[0]
            for index, item in zip(chunk.indices.tolist(), chunk.items, strict=True)
        ]
        return chunk._replace(items=items)

    def read(self, folder: Path, contents: Contents) -> Iterator[Chunk]:
        from speedtune.libraries.ffcv.beton import read_beton

        return read_beton(contents, folder)

    def payload(self, file: Path) -> range:
        from speedtune.libraries.ffcv.writer import pages_of

        return pages_of(file)


class FFCV(Library):
    """The FFCV library, which uses threads if kernels can make the whole batch, and otherwise worker processes."""

    name = "ffcv"
    module = "ffcv"
    distributions = ("ffcv",)
    versions = ">=1.0.2,<1.1"
    install = f"sudo {HEADERS} && pip install 'ffcv>=1.0.2,<1.1' setuptools"
    layouts = ("decoded", "encoded")
    format = _Beton()
    honours_timeout = True
    knobs: ClassVar[Knobs] = {"method": ("process",)}

    def refusal(self, plan: Plan) -> str | None:
        if (contents := plan.contents).holds_records:
            return None
        if plan.options.batch_sampler is not None:
            return plan.why_not_native
        if contents.sizes.max() > _LARGEST_SIDE:
            return f"its format cannot hold an image with a side above {_LARGEST_SIDE}"
        return None

    def workers(self, wanted: int) -> int:
        return max(1, wanted)

    def knobs_for(self, plan: Plan) -> Knobs:
        return {} if _runs_compiled(plan) else self.knobs

    def uses_processes(self, config: Config) -> bool:
        return "method" in config.options

    def load(self) -> None:
        threads = torch.get_num_threads()
        try:
            import_module("speedtune.libraries.ffcv.reader")
        finally:
            torch.set_num_threads(threads)  # Importing FFCV sets it to one.

    def warm(self, plan: Plan, copy: Path | None) -> None:
        from speedtune.libraries.ffcv.reader import compile_now

        if _runs_compiled(plan):
            compile_now(plan, _samples(plan, copy))

    def open(self, plan: Plan, copy: Path | None) -> Reader:
        from speedtune.libraries.ffcv.beton import MappedBeton
        from speedtune.libraries.ffcv.reader import BetonReader

        if plan.in_workers:
            return PoolReader(MappedBeton(plan, _samples(plan, copy)), plan)
        return BetonReader(plan, _samples(plan, copy))


def _samples(plan: Plan, copy: Path | None) -> "BetonSamples":
    from speedtune.libraries.ffcv.beton import BetonSamples

    assert copy is not None
    with errors_as_damage():
        return BetonSamples(plan.contents, copy, _Beton().places_in(copy, plan.contents), plan.checksums)
