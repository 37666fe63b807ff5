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
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ffcv.fields.decoders import IntDecoder, SimpleRGBImageDecoder
from ffcv.libffcv import lib
from ffcv.loader import Loader
from ffcv.loader.epoch_iterator import EpochIterator
from ffcv.pipeline.compiler import Compiler

from speedtune.config import Config
from speedtune.engines.compiled.geometry import encode_program, render
from speedtune.errors import SpeedtuneError
from speedtune.libraries.ffcv.writer import FILE, JPEG, VerbatimImageField
from speedtune.libraries.job import Job
from speedtune.libraries.protocol import Reader, Task
from speedtune.libraries.shared.batches import Images

_ADDRESS, _INT = ctypes.c_size_t, ctypes.c_int
_new_decoder = ctypes.CFUNCTYPE(_ADDRESS)(("tjInitDecompress", lib))
_free_decoder = ctypes.CFUNCTYPE(_INT, _ADDRESS)(("tjDestroy", lib))
_decompress = ctypes.CFUNCTYPE(_INT, _ADDRESS, _ADDRESS, ctypes.c_ulong, _ADDRESS, *[_INT] * 5)(("tjDecompress2", lib))


def _decode_jpeg(data: np.ndarray, image: np.ndarray) -> int:
    """With the libjpeg-turbo that FFCV is linked to. FFCV's own call asks for the fast, inexact transform, which
    leaves pixels one or two levels from Pillow's on average. Gives 0 if all went well."""
    decoder = _new_decoder()
    status = _decompress(
        decoder, data.ctypes.data, data.size, image.ctypes.data, image.shape[1], 0, image.shape[0], 0, 0
    )
    _free_decoder(decoder)
    return status


class _PipelineDecoder(SimpleRGBImageDecoder):
    """Decodes, moves and normalises in one pass. `_Lane` supplies its buffers."""

    def declare_state_and_memory(self, previous_state: Any) -> tuple[Any, None]:
        return replace(previous_state, jit_mode=True), None

    def generate_code(self) -> Callable[..., Any]:
        read, decode_jpeg = self.memory_read, Compiler.compile(_decode_jpeg)

        def decode(indices: Any, buffers: Any, metadata: Any, storage: Any) -> Any:
            out, programs, tables, status = buffers
            for row in range(len(indices)):
                field = metadata[indices[row]]
                data = read(field["data_ptr"], storage)
                height, width = np.int64(field["height"]), np.int64(field["width"])
                if field["mode"] == JPEG:
                    image = np.empty((height, width, 3), np.uint8)
                    status[row] = decode_jpeg(data, image)
                    render(image, programs[row], tables[0], out[row])
                else:
                    render(data.reshape(height, width, out.shape[1]), programs[row], tables[0], out[row])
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
    def __init__(self, job: Job, config: Config, folder: Path) -> None:
        self.loader = copy.copy(_loader(folder / FILE, (folder / FILE).stat().st_mtime_ns))
        self.loader.batch_size = config.batch_size
        self.loader.batches_ahead = config.prefetch
        self._workers = config.num_workers
        self.image_node, self.label_node = (self.loader.graph.leaf_nodes[name].id for name in ("image", "label"))
        self._job = job
        self._stage = job.pipeline_for(config.layout).first
        self._sizes = job.sizes_in(config.layout)
        self._shape = (job.images.channels, *job.output_sizes[0])
        to_float = self._stage.to_float if job.device == "cpu" else None
        self._still_to_do = None if to_float else self._stage.to_float
        table = np.tile(np.arange(256, dtype=np.uint8), (1, job.images.channels, 1))
        if to_float:
            scale, bias = np.reshape(to_float.scale, (-1, 1)), np.reshape(to_float.bias, (-1, 1))
            table = np.broadcast_to(table * scale + bias, table.shape).astype(np.float32)
        self._table = table

    def buffers(self, task: Task) -> tuple[np.ndarray, ...]:
        count = len(task.indices)
        programs = encode_program(self._stage.program(self._sizes[task.indices], task.seed), count)
        return np.empty((count, *self._shape), self._table.dtype), programs, self._table, np.zeros(count, np.int64)

    def batch(self, task: Task, images: np.ndarray, labels: np.ndarray, status: np.ndarray) -> Images:
        # FFCV goes on after a JPEG that it cannot decode. Pillow either reads the file or names it.
        for row in np.flatnonzero(status).tolist():
            pixels = self._job.images.pixels(task.indices[row : row + 1])[0]
            render(np.ascontiguousarray(pixels), self.buffers(task)[1][row], self._table[0], images[row])
        return Images(torch.from_numpy(images), labels[:, 0].copy(), self._still_to_do)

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


class _Lane(EpochIterator):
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
        buffers = self._reader.buffers(task)
        self.memory_allocations["operation"][self._reader.image_node] = tuple({slot: each} for each in buffers)
        images, labels = super().run_pipeline(number, indices, slot, event)
        return self._reader.batch(task, images, labels, buffers[-1])

    def stop(self) -> None:
        self.close()
        while self.is_alive():
            with suppress(queue.Empty):
                self.output_queue.get_nowait()
            self.join(0.002)


def compile_now(job: Job, layout: str, folder: Path) -> None:
    """Run one sample through the pipeline without FFCV's iterator, which would start CUDA where there is a GPU."""
    reader = BetonReader(job, Config(library="ffcv", layout=layout, batch_size=1, num_workers=1), folder)
    loader, task = reader.loader, Task(np.zeros(1, np.int64), 0)
    stage = loader.code[0][0][0]
    context = loader.memory_manager.schedule_epoch([])
    context.__enter__()
    given = {
        "batch_indices": task.indices.astype(np.uint64),
        "metadata": loader.reader.metadata,
        "storage_state": context.state,
        f"memory_{reader.image_node}": reader.buffers(task),
        f"memory_{reader.label_node}": np.empty((1, 1), np.int64),
    }
    stage(**{name: given.get(name) for name in inspect.signature(stage).parameters})
