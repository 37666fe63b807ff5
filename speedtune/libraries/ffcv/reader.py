"""Read a .beton file through FFCV's loader, in a planned order and into buffers that the caller may keep.

Each worker is one of FFCV's iterator threads, making whole batches. Numba's parallel loops are not used, because each
of its thread pools breaks a training job in some way: TBB complains at every fork, GNU OpenMP aborts in a forked
process, and the work queue aborts when two threads enter it.
"""

import copy
import ctypes
import inspect
import queue
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from importlib.util import find_spec, module_from_spec
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from ffcv.fields.decoders import IntDecoder, SimpleRGBImageDecoder
from ffcv.libffcv import lib
from ffcv.loader import Loader
from ffcv.memory_managers.os_cache import OSCacheContext
from ffcv.pipeline.compiler import Compiler

from speedtune.config import Config
from speedtune.engines.compiled import CompiledEngine, tables
from speedtune.errors import SpeedtuneError
from speedtune.libraries.ffcv.mapped import BetonSamples
from speedtune.libraries.ffcv.writer import JPEG, VerbatimImageField
from speedtune.libraries.job import Job
from speedtune.libraries.protocol import Reader, Task
from speedtune.libraries.shared.batches import Images

_ADDRESS, _INT = ctypes.c_size_t, ctypes.c_int
_new_decoder = ctypes.CFUNCTYPE(_ADDRESS)(("tjInitDecompress", lib))
_free_decoder = ctypes.CFUNCTYPE(_INT, _ADDRESS)(("tjDestroy", lib))
_decompress = ctypes.CFUNCTYPE(_INT, _ADDRESS, _ADDRESS, ctypes.c_ulong, _ADDRESS, *[_INT] * 5)(("tjDecompress2", lib))


def _decode_jpeg(data: np.ndarray, image: np.ndarray, height: int, width: int) -> int:
    """With the libjpeg-turbo that FFCV is linked to. FFCV's own call asks for the fast, inexact transform, which
    leaves pixels one or two levels from Pillow's on average. Gives 0 if all went well."""
    decoder = _new_decoder()
    status = _decompress(decoder, data.ctypes.data, data.size, image.ctypes.data, width, 0, height, 0, 0)
    _free_decoder(decoder)
    return status


class _Buffers(NamedTuple):
    """One batch's. The first five are the arguments of the engine's `run_batch`."""

    samples: np.ndarray
    programs: np.ndarray
    lookup_tables: np.ndarray
    affine: np.ndarray
    form: int
    scratch: np.ndarray
    """Room for its largest JPEG, which so is still in the CPU's cache when it is transformed."""
    status: np.ndarray
    out: np.ndarray


class _Unsliced:
    """FFCV cuts each buffer down to the batch's length, and these have other lengths."""

    def __init__(self, buffers: _Buffers) -> None:
        self._buffers = tuple(buffers)

    def __getitem__(self, rows: slice) -> tuple[Any, ...]:
        return self._buffers


class _PipelineDecoder(SimpleRGBImageDecoder):
    """Decodes, moves and normalises in one pass. `_Lane` supplies its buffers."""

    def declare_state_and_memory(self, previous_state: Any) -> tuple[Any, None]:
        return replace(previous_state, jit_mode=True), None

    def generate_code(self) -> Callable[..., Any]:
        from speedtune.engines.compiled.kernels import run_batch

        read, decode_jpeg = self.memory_read, Compiler.compile(_decode_jpeg)

        def decode(indices: Any, buffers: Any, metadata: Any, storage: Any) -> Any:
            samples, programs, lookup_tables, affine, form, scratch, status, out = buffers
            for row in range(len(indices)):
                field = metadata[indices[row]]
                data = read(field["data_ptr"], storage)
                samples[row, 0] = data.ctypes.data
                if field["mode"] == JPEG:
                    status[row] = decode_jpeg(data, scratch, samples[row, 1], samples[row, 2])
                    samples[row, 0] = scratch.ctypes.data
                run_batch(samples[row : row + 1], programs[row : row + 1], lookup_tables, affine, form)
            return out

        return decode


_compiled: dict[str, Any] = {}
"""The first loader's pipeline. Nothing in it depends on the file or the pipeline, so it is compiled once a process."""


@lru_cache(maxsize=4)
def _loader(path: Path, written: int) -> Any:
    threads = torch.get_num_threads()
    try:
        loader = Loader(
            str(path),
            batch_size=1,
            num_workers=1,
            os_cache=True,
            seed=0,
            pipelines={"image": [_PipelineDecoder()], "label": [IntDecoder()]},
            custom_fields={"image": VerbatimImageField},
        )
        if not _compiled:
            _compiled.update(graph=loader.graph, code=loader.code)
        vars(loader).update(_compiled)
        return loader
    finally:
        torch.set_num_threads(threads)  # FFCV sets it to its own worker count


class BetonReader(Reader):
    def __init__(self, job: Job, config: Config, samples: BetonSamples) -> None:
        self.loader, self.samples = copy.copy(_loader(samples.path, samples.path.stat().st_ctime_ns)), samples
        self.loader.reader = copy.copy(self.loader.reader)
        self.loader.reader.metadata = samples.metadata
        self.loader.memory_manager = manager = copy.copy(self.loader.memory_manager)
        in_order = samples.extents[np.argsort(samples.extents["ptr"])]
        manager.ptrs, manager.sizes = in_order["ptr"].copy(), in_order["size"].copy()
        manager.context = OSCacheContext(manager)
        manager.context.mmap = self.samples.bytes
        self.loader.batch_size = config.batch_size
        self.loader.batches_ahead = config.prefetch
        self._workers = config.num_workers
        self.image_node, self.label_node = (self.loader.graph.leaf_nodes[name].id for name in ("image", "label"))
        self._job = job
        self._stage = job.pipeline_for(config.layout).first
        self._sizes = job.sizes_in(config.layout)
        self._shape = (job.images.channels, *job.output_sizes[0].tolist())
        self._has_jpegs = config.layout == "encoded"
        self._to_float = self._stage.to_float if job.device == "cpu" else None

    def buffers(self, task: Task) -> _Buffers:
        count, channels, sizes = len(task.indices), self._shape[0], self._sizes[task.indices]
        out = np.empty((count, *self._shape), np.float32 if self._to_float else np.uint8)
        return _Buffers(
            tables.samples(0, np.column_stack([sizes, np.full(count, channels)]), tables.addresses(out)),
            tables.programs(self._stage.program(sizes, task.seed), count),
            tables.lookup_tables([]),
            tables.affine(self._to_float, channels),
            tables.planar_form(self._to_float),
            np.empty(sizes.prod(axis=1).max() * channels if self._has_jpegs else 0, np.uint8),
            np.zeros(count, np.int64),
            out.reshape(-1).view(np.uint8),
        )

    def batch(self, task: Task, buffers: _Buffers, labels: np.ndarray) -> Images:
        images = buffers.out.view(np.float32 if self._to_float else np.uint8).reshape(-1, *self._shape)
        batch = torch.from_numpy(images)
        if buffers.status.any():  # FFCV goes on after a JPEG that it cannot decode. Pillow reads the file or names it.
            pixels, program = (
                self._job.images.pixels(task.indices),
                self._stage.program(self._sizes[task.indices], task.seed),
            )
            batch = CompiledEngine().render(pixels, program, self._to_float, stack=True)
        return Images(batch, labels[:, 0].copy(), None if self._to_float else self._stage.to_float)

    def epoch(self, tasks: Sequence[Task]) -> Generator[Any, None, None]:
        threads, count = torch.get_num_threads(), min(self._workers, len(tasks))
        lanes: list[_Lane] = []
        try:
            lanes.extend(_Lane(self, tasks[number::count]) for number in range(count))
            for lane in islice(cycle(lanes), len(tasks)):
                batch = next(lane, None)
                if batch is None:
                    raise lane.error or SpeedtuneError("FFCV ended an epoch early.")
                yield batch
        finally:
            for lane in lanes:
                lane.stop()
            if torch.get_num_threads() == threads:
                torch.set_num_threads(threads)  # else threads started later inherit FFCV's count


def _epoch_iterator_without_cuda() -> Any:
    """Wherever there is a GPU, FFCV's makes streams on it, though these batches stay on the CPU.

    Its switch is a global, so this is a second instance of its module. The user's own FFCV loaders keep theirs.
    """
    spec: Any = find_spec("ffcv.loader.epoch_iterator")
    module: Any = module_from_spec(spec)
    spec.loader.exec_module(module)
    module.IS_CUDA = False
    return module.EpochIterator


_EpochIterator: Any = _epoch_iterator_without_cuda()


class _Lane(_EpochIterator):
    """FFCV's prefetching thread, with fresh buffers for each batch in place of its ring, and errors carried over."""

    def __init__(self, reader: BetonReader, tasks: Sequence[Task]) -> None:
        self._reader, self._tasks = reader, tasks
        self.error: BaseException | None = None
        super().__init__(reader.loader, np.concatenate([task.indices for task in tasks]).astype(np.uint64))

    def run(self) -> None:
        try:
            super().run()
        except BaseException as error:
            self.error = error
            self.output_queue.put(None)

    def run_pipeline(self, number: int, indices: np.ndarray, slot: int, event: Any) -> Images:
        if self.terminate_event.is_set():
            raise StopIteration
        task = self._tasks[number]
        if len(indices) != len(task.indices):
            raise SpeedtuneError("FFCV can serve a short batch only at the end of an epoch.")
        self._reader.samples.check(task.indices)
        buffers = self._reader.buffers(task)
        self.memory_allocations["operation"][self._reader.image_node] = {slot: _Unsliced(buffers)}
        _, labels = super().run_pipeline(number, indices, slot, event)
        return self._reader.batch(task, buffers, labels)

    def stop(self) -> None:
        self.close()
        while self.is_alive():
            with suppress(queue.Empty):
                self.output_queue.get_nowait()
            self.join(0.002)


def compile_now(job: Job, layout: str, samples: BetonSamples) -> None:
    """Run one sample through the pipeline, with no thread."""
    reader = BetonReader(job, Config(library="ffcv", layout=layout, batch_size=1, num_workers=1), samples)
    loader, task = reader.loader, Task(np.zeros(1, np.int64), 0)
    stage = loader.code[0][0][0]
    context = loader.memory_manager.schedule_epoch([])
    context.__enter__()
    given = {
        "batch_indices": task.indices.astype(np.uint64),
        "metadata": loader.reader.metadata,
        "storage_state": context.state,
        f"memory_{reader.image_node}": tuple(reader.buffers(task)),
        f"memory_{reader.label_node}": np.empty((1, 1), np.int64),
    }
    stage(**{name: given.get(name) for name in inspect.signature(stage).parameters})
