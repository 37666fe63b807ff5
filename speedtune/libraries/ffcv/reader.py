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

from speedtune.batches.batchers import KernelBatcher
from speedtune.batches.plan import PendingBatch, Plan, Task
from speedtune.engines import kit
from speedtune.engines.kernels import with_slack
from speedtune.errors import SpeedtuneError
from speedtune.libraries.ffcv.beton import BetonSamples
from speedtune.libraries.ffcv.writer import JPEG, VerbatimImageField
from speedtune.libraries.protocol import Reader
from speedtune.pipeline.rendering import jobs_for

_ADDRESS, _INT = ctypes.c_size_t, ctypes.c_int
_new_decoder = ctypes.CFUNCTYPE(_ADDRESS)(("tjInitDecompress", lib))
_free_decoder = ctypes.CFUNCTYPE(_INT, _ADDRESS)(("tjDestroy", lib))
_decompress = ctypes.CFUNCTYPE(_INT, _ADDRESS, _ADDRESS, ctypes.c_ulong, _ADDRESS, *[_INT] * 5)(("tjDecompress2", lib))


def _decode_jpeg(data: np.ndarray, image: np.ndarray, height: int, width: int) -> int:
    """Decode with the libjpeg-turbo that FFCV is linked to, and return 0 on success.

    FFCV's own call asks for the fast, inexact DCT, which leaves pixels one or two levels from Pillow's on average.
    """
    decoder = _new_decoder()
    status = _decompress(decoder, data.ctypes.data, data.size, image.ctypes.data, width, 0, height, 0, 0)
    _free_decoder(decoder)
    return status


class _Buffers(NamedTuple):
    jobs: np.ndarray  # The kernels run these jobs, once each has the address of its source.
    scratch: np.ndarray
    """This fits the largest JPEG. Reusing it keeps each image in the CPU's cache until it is transformed."""
    status: np.ndarray


class _Unsliced:
    """A wrapper that ignores slicing, since FFCV cuts each buffer to the batch's length and ours have other lengths."""

    def __init__(self, buffers: _Buffers) -> None:
        self._buffers = tuple(buffers)

    def __getitem__(self, rows: slice) -> tuple[Any, ...]:
        return self._buffers


class _PipelineDecoder(SimpleRGBImageDecoder):
    """An FFCV decoder that decodes, transforms and normalises each image in one go. `_Lane` supplies its buffers."""

    def declare_state_and_memory(self, previous_state: Any) -> tuple[Any, None]:
        return replace(previous_state, jit_mode=True), None

    def generate_code(self) -> Callable[..., Any]:
        read, decode_jpeg, run_jobs = self.memory_read, Compiler.compile(_decode_jpeg), kit.load().kernels.run_jobs

        def decode(indices: Any, buffers: Any, metadata: Any, storage: Any) -> Any:
            jobs, scratch, status = buffers
            for row in range(len(indices)):
                field = metadata[indices[row]]
                data = read(field["data_ptr"], storage)
                jobs[row, 0] = data.ctypes.data
                if field["mode"] == JPEG:
                    status[row] = decode_jpeg(data, scratch, int(jobs[row, 2]), int(jobs[row, 1]))
                    jobs[row, 0] = scratch.ctypes.data
                run_jobs(jobs[row].ctypes.data, 1, 0)
            return status

        return decode


_compiled: dict[str, Any] = {}
"""All loaders reuse the first one's compiled code, since it depends on neither the file nor the transform."""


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
        torch.set_num_threads(threads)  # FFCV sets it to its own worker count.


class BetonReader(Reader):
    """A reader that deals an epoch's tasks out to FFCV's threads, one per worker, and yields their batches in order."""

    def __init__(self, plan: Plan, samples: BetonSamples) -> None:
        self.loader, self.samples = copy.copy(_loader(samples.path, samples.path.stat().st_ctime_ns)), samples
        self.loader.reader = copy.copy(self.loader.reader)
        self.loader.reader.metadata = samples.metadata
        self.loader.memory_manager = manager = copy.copy(self.loader.memory_manager)
        in_order = samples.extents[np.argsort(samples.extents["ptr"])]
        manager.ptrs, manager.sizes = in_order["ptr"].copy(), in_order["size"].copy()
        manager.context = OSCacheContext(manager)
        manager.context.mmap = self.samples.bytes
        self.loader.batch_size = plan.config.batch_size
        self.loader.batches_ahead = plan.config.prefetch
        self._workers = plan.config.num_workers
        self.image_node, self.label_node = (self.loader.graph.leaf_nodes[name].id for name in ("image", "label"))
        self._contents, self._batcher = plan.contents, KernelBatcher(plan)

    def prepare(self, task: Task) -> tuple[_Buffers, Callable[[], PendingBatch]]:
        """Return a batch's buffers, and the function that returns the batch once FFCV has filled them."""
        contents, batcher = self._contents, self._batcher
        count, sizes, labels = len(task.indices), contents.sizes[task.indices], contents.labels[task.indices]
        table, program = batcher.table if batcher.writes_floats else None, batcher.program(task, sizes)
        shape, dtype = (count, contents.channels, *contents.output_sizes[0]), np.uint8 if table is None else np.float32
        images = torch.from_numpy(np.empty(shape, dtype))
        scratch = with_slack(0 if contents.holds_pixels else sizes.prod(axis=1).max() * contents.channels)
        jobs, status = jobs_for(kit.load(), sizes, contents.channels, program, images, table), np.zeros(count, np.int64)

        def batch() -> PendingBatch:
            if status.any():  # FFCV skips a JPEG that it cannot decode. Pillow decodes it, or names it in an error.
                return batcher.from_pixels(task, contents.source.pixels(task.indices), labels)
            return batcher.joined(task, images, labels, sizes, program)

        return _Buffers(jobs, scratch, status), batch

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
                torch.set_num_threads(threads)  # Otherwise threads started later inherit FFCV's count.


def _epoch_iterator_without_cuda() -> Any:
    """Return FFCV's `EpochIterator` with CUDA off. It would create streams on any GPU, though batches stay on the CPU.

    Its switch is a global, so this loads a second instance of its module. The user's own FFCV loaders are unaffected.
    """
    spec: Any = find_spec("ffcv.loader.epoch_iterator")
    module: Any = module_from_spec(spec)
    spec.loader.exec_module(module)
    module.IS_CUDA = False
    return module.EpochIterator


_EpochIterator: Any = _epoch_iterator_without_cuda()


class _Lane(_EpochIterator):
    """FFCV's prefetching thread, changed to use fresh buffers for each batch, not a ring, and to report its errors."""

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

    def run_pipeline(self, number: int, indices: np.ndarray, slot: int, event: Any) -> PendingBatch:
        if self.terminate_event.is_set():
            raise StopIteration
        task = self._tasks[number]
        if len(indices) != len(task.indices):
            raise SpeedtuneError("FFCV can serve a short batch only at the end of an epoch.")
        self._reader.samples.check(task.indices)
        buffers, batch = self._reader.prepare(task)
        self.memory_allocations["operation"][self._reader.image_node] = {slot: _Unsliced(buffers)}
        super().run_pipeline(number, indices, slot, event)
        return batch()

    def stop(self) -> None:
        self.close()
        while self.is_alive():
            with suppress(queue.Empty):
                self.output_queue.get_nowait()
            self.join(0.002)


def compile_now(plan: Plan, samples: BetonSamples) -> None:
    """Compile the pipeline by running one sample through it, without starting a thread."""
    reader = BetonReader(plan, samples)
    loader, task = reader.loader, Task(np.zeros(1, np.int64), 0)
    stage, (buffers, _batch) = loader.code[0][0][0], reader.prepare(task)
    context = loader.memory_manager.schedule_epoch([])
    context.__enter__()
    given = {
        "batch_indices": task.indices.astype(np.uint64),
        "metadata": loader.reader.metadata,
        "storage_state": context.state,
        f"memory_{reader.image_node}": tuple(buffers),
        f"memory_{reader.label_node}": np.empty((1, 1), np.int64),
    }
    stage(**{name: given.get(name) for name in inspect.signature(stage).parameters})
