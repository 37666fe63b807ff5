"""Load with TensorStore, reading one Zarr 3 or N5 array in `DataLoader` workers."""

from collections.abc import Iterator
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from speedtune.batches.contents import Chunk, Contents
from speedtune.batches.plan import Plan
from speedtune.config import Config
from speedtune.libraries.protocol import Folder, Format, Knobs, Library, Reader
from speedtune.libraries.shared.pack import checked, raw_bytes, runs_of
from speedtune.libraries.shared.workers import KNOBS, PoolReader, from_a_copy, pool_knobs
from speedtune.system.tensorstore_client import INSTALL, Array, TensorStoreProcess

_CHUNK_BYTES = 128 << 10
_WRITTEN = "written"
_METADATA = ("zarr.json", "attributes.json")
_THREADS = 2


class _StoredArray:
    """A copy's array: count x height x width x channels for images of one size, and otherwise all bytes end to end."""

    def __init__(self, folder: Folder, contents: Contents, driver: str) -> None:
        self._array = Array(folder / "samples", driver, is_transposed=driver == "n5")
        self._process, self._lengths = TensorStoreProcess(_THREADS, cache_bytes=0), contents.lengths
        is_uniform = contents.holds_pixels and (contents.sizes == contents.sizes[0]).all()
        self._row = (*contents.sizes[0].tolist(), contents.channels) if is_uniform else ()
        self._bounds = np.arange(len(self._lengths) + 1) if is_uniform else np.cumsum(np.insert(self._lengths, 0, 0))

    def create(self) -> None:
        rows = max(1, _CHUNK_BYTES // int(np.prod(self._row)))
        self._process.create(self._array, (int(self._bounds[-1]), *self._row), (rows, *self._row))

    def write(self, chunk: Chunk) -> None:
        values = np.frombuffer(b"".join(map(raw_bytes, chunk.items)), np.uint8).reshape(-1, *self._row)
        self._process.write(self._array, int(self._bounds[chunk.indices[0]]), values)

    def read(self, indices: np.ndarray) -> list[np.ndarray]:
        runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
        spans = [(int(self._bounds[run[0]]), int(self._bounds[run[-1] + 1])) for run in runs]
        return np.split(self._process.read(self._array, spans).reshape(-1), np.cumsum(self._lengths[indices])[:-1])

    def close(self) -> None:
        self._process.close()


class _Zarr(Format):
    name = "zarr"
    driver: ClassVar[str] = "zarr3"
    overhead = 8

    def estimate(self, contents: Contents) -> int:
        return super().estimate(contents) + _CHUNK_BYTES

    def resume(self, folder: Path, contents: Contents) -> int:
        for unfinished in folder.rglob("*.__lock"):
            unfinished.unlink()
        return (folder / _WRITTEN).stat().st_size if (folder / _WRITTEN).exists() else 0

    def write(self, folder: Path, contents: Contents, chunks: Iterator[Chunk]) -> None:
        with closing(_StoredArray(folder, contents, self.driver)) as samples, (folder / _WRITTEN).open("ab") as count:
            _as_a_failed_write(samples.create)
            for chunk in checked(chunks, contents):
                _as_a_failed_write(samples.write, chunk)
                count.truncate(chunk.indices[-1] + 1)  # The file's length is the count, so a kill cannot corrupt it.
        (folder / _WRITTEN).unlink()

    def read(self, folder: Folder, contents: Contents) -> Iterator[Chunk]:
        with closing(_StoredArray(folder, contents, self.driver)) as samples:
            for indices in runs_of(contents.lengths):
                yield Chunk(indices, samples.read(indices), contents.labels[indices])

    def payload(self, file: Path) -> range:
        return range(0 if file.name in _METADATA else file.stat().st_size)


class _N5(_Zarr):
    name = driver = "n5"


def _as_a_failed_write(write: Any, *arguments: Any) -> None:
    try:
        write(*arguments)
    except ValueError as error:
        raise OSError(f"TensorStore could not store the samples ({error})") from None


class _TensorStoreReader(PoolReader):
    def __init__(self, plan: Plan, samples: _StoredArray) -> None:
        self._samples = samples
        super().__init__(from_a_copy(plan, samples.read), plan)

    def close(self) -> None:
        super().close()
        self._samples.close()


class TensorStore(Library):
    name = "tensorstore"
    module = "tensorstore"
    distributions = ("tensorstore",)
    versions = ">=0.1.76"
    install = INSTALL
    layouts = ("decoded", "encoded")
    format = _Zarr()
    runs_worker_init = honours_timeout = True
    reads_s3 = True
    knobs: ClassVar[Knobs] = {"store": ("zarr", "n5"), **KNOBS}
    pixel_knobs = compared_knobs = ("store",)

    def load(self) -> None:
        """Check that TensorStore is installed without importing it, which only its helper process does."""
        if find_spec(self.module) is None:
            raise ImportError(f"No module named {self.module!r}")

    def format_for(self, config: Config) -> _Zarr:
        return _N5() if config.options.get("store") == "n5" else _Zarr()

    def knobs_for(self, plan: Plan) -> Knobs:
        return {"store": self.knobs["store"], **pool_knobs(plan)}

    def open(self, plan: Plan, copy: Folder | None) -> Reader:
        assert copy is not None
        return _TensorStoreReader(plan, _StoredArray(copy, plan.contents, self.format_for(plan.config).driver))
