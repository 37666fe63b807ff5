"""NVIDIA DALI: the pipeline as its native operators, on CPU threads or, with a GPU, there.

With the option `engine`, DALI only reads and decodes, and that engine does the rest.
"""

import io
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import ImageFile

from speedtune.config import Config
from speedtune.libraries.job import Job
from speedtune.libraries.protocol import Knobs, Library, Reader, Task
from speedtune.libraries.shared.batches import Batcher, Images
from speedtune.libraries.shared.pack import JoinedPack, Pack, PackFormat, open_pack
from speedtune.pipeline.program import Instruction, Mirror, Rows, Scale, Window
from speedtune.pipeline.stages import Stage

_BORDERS = {"constant": "pad", "edge": "clamp", "reflect": "reflect_101", "symmetric": "reflect_1001"}


class DALI(Library):
    name = "dali"
    module = "nvidia.dali"
    distributions = ("nvidia-dali-cuda130", "nvidia-dali-cuda120")
    versions = ">=2,<3"
    install = "pip install 'nvidia-dali-cuda130>=2,<3'"
    layouts = ("source", "decoded", "encoded")
    format = PackFormat()
    engines = (None, "compiled")
    knobs: ClassVar[Knobs] = {"run_on": ("gpu", "cpu")}
    cuda_knobs = pixel_knobs = ("run_on",)

    def refusal(self, job: Job, layout: str) -> str | None:
        if reason := job.why_not_native():
            return reason
        if layout != "decoded" and ImageFile.LOAD_TRUNCATED_IMAGES:
            return "it cannot decode the truncated files that Pillow's LOAD_TRUNCATED_IMAGES allows"
        if layout == "source" and not (job.source.format == "files" and job.survey.plain.all()):
            return "in place it reads only RGB and gray JPEG files on a disk the way that Pillow does"
        return None

    def workers(self, wanted: int) -> int:
        return max(1, wanted)

    def uses_engine(self, config: Config) -> bool:
        return config.layout != "decoded" and config.options.get("run_on") != "gpu"

    def uses_processes(self, config: Config) -> bool:
        return False

    def open(self, job: Job, config: Config, copy: Path | None) -> Reader:
        return _Reader(job, config, open_pack(copy, job) if copy else None)


class _Reader(Reader):
    """Builds a pipeline each epoch, since DALI's file reader takes its order when it is built."""

    def __init__(self, job: Job, config: Config, pack: Pack | JoinedPack | None) -> None:
        self._job, self._config, self._pack = job, config, pack
        self._batcher = Batcher(job, config.layout, in_process=True) if job.engine_name else None
        self._stage = Stage("pil", "pil") if self._batcher else job.pipeline_for(config.layout).first
        self._sizes = job.sizes_in(config.layout)
        self._labels = pack.labels if pack else job.images.labels
        self._depth = config.num_workers * config.prefetch
        self._gpu = config.options.get("run_on") == "gpu"
        # On the CPU for a model on a GPU, the batch leaves as uint8.
        self._to_float = self._stage.to_float if self._gpu or job.device == "cpu" else None

    def epoch(self, tasks: Sequence[Task]) -> Generator[Any, None, None]:
        if not tasks:
            return
        pipeline = self._pipeline(tasks)
        try:
            for place, task in enumerate(tasks):
                try:
                    (output,) = pipeline.run()
                except RuntimeError:
                    # DALI does not say which file it could not decode, and may have been some batches ahead.
                    for near in tasks[place : place + self._depth + 1]:
                        self._job.images.pixels(near.indices)
                    raise
                yield self._batch(task, output)
        finally:
            del pipeline

    def _batch(self, task: Task, output: Any) -> Any:
        labels = self._labels[task.indices]
        if self._batcher:
            return self._batcher.from_pixels(task, [np.asarray(output[row]) for row in range(len(labels))], labels)
        # The dynamic executor does not reuse a buffer that is still referred to, so there is no copy.
        images = torch.from_dlpack(output.as_tensor())[: len(labels)]
        return Images(images, labels, None if self._to_float else self._stage.to_float)

    def _full(self, rows: np.ndarray) -> np.ndarray:
        """The file reader gives only full batches, so a short one is filled up with repeats."""
        size = self._config.batch_size
        return rows if len(rows) == size else np.resize(rows, (size, *rows.shape[1:]))

    def _feed(self, tasks: Sequence[Task]) -> Iterator[list[Any]]:
        for task in tasks:
            program = self._stage.program(self._sizes[task.indices], task.seed)
            stored = [self._stored(self._pack, self._full(task.indices))] if self._pack else []
            yield stored + [self._full(values) for instruction in program for values in _arguments(instruction)]

    def _stored(self, pack: Pack | JoinedPack, indices: np.ndarray) -> Any:
        items = pack.items(indices)
        if self._config.layout == "encoded":
            # DALI has its own idea of CMYK, palettes and 16 bits, so Pillow decodes those.
            for row in np.flatnonzero(~self._job.survey.plain[indices]).tolist():
                bitmap = io.BytesIO()
                self._job.images.load(indices[row]).save(bitmap, "BMP")
                items[row] = np.frombuffer(bitmap.getvalue(), np.uint8)
        return items

    def _pipeline(self, tasks: Sequence[Task]) -> Any:
        from nvidia.dali import Pipeline, fn

        config = self._config
        program = self._stage.program(self._sizes[:1], 0)
        pipeline = Pipeline(
            config.batch_size,
            config.num_workers,
            device_id=self._gpu_number() if self._gpu else None,
            prefetch_queue_depth=self._depth,
            exec_dynamic=True,
        )
        with pipeline:
            count = bool(self._pack) + sum(len(_arguments(instruction)) for instruction in program)
            inputs = iter(fn.external_source(self._feed(tasks), num_outputs=count) if count else [])
            if self._pack:
                data = next(inputs)
            else:
                paths = [self._job.files.path(index) for task in tasks for index in self._full(task.indices).tolist()]
                data, _ = fn.readers.file(files=paths, dont_use_mmap=True)
            steps = [(instruction, [next(inputs) for _ in _arguments(instruction)]) for instruction in program]
            pipeline.set_outputs(self._graph(data, steps))
        pipeline.build()
        return pipeline

    def _gpu_number(self) -> int:
        number = torch.device(self._job.device).index
        return torch.cuda.current_device() if number is None else number

    def _graph(self, data: Any, steps: list[tuple[Instruction, list[Any]]]) -> Any:
        from nvidia.dali import fn, types

        decoding: dict[str, Any] = {"adjust_orientation": False}
        if self._gpu:
            decoding.update(device="mixed", jpeg_fancy_upsampling=True)
        if self._config.layout == "decoded":
            images = fn.reshape(data.gpu() if self._gpu else data, layout="HWC")
        elif steps and isinstance(first := steps[0][0], Window) and first.border is None:
            corner, size = steps.pop(0)[1]
            images = fn.decoders.image_slice(data, start=corner, shape=size, axes=(0, 1), **decoding)
        else:
            images = fn.decoders.image(data, **decoding)
        if self._batcher:
            return images
        last: dict[str, Any] = {}
        if steps and isinstance(final := steps[-1][0], Mirror) and final.axis == 1:
            last["mirror"] = steps.pop()[1][0]
        for instruction, arguments in steps:
            images = _operator(images, instruction, arguments)
        if self._to_float:
            scale, bias = np.broadcast_arrays(self._to_float.scale, self._to_float.bias)
            last.update(mean=(-bias / scale).tolist(), std=(1 / scale).tolist())
        dtype = types.FLOAT if self._to_float else types.UINT8
        return fn.crop_mirror_normalize(images, dtype=dtype, output_layout="CHW", **last)


def _arguments(instruction: Instruction) -> list[np.ndarray]:
    assert not isinstance(instruction, Rows)
    if isinstance(instruction, Window):
        return [instruction.corners.astype(np.int32), instruction.sizes.astype(np.int32)]
    return [
        instruction.sizes.astype(np.float32) if isinstance(instruction, Scale) else instruction.chosen.astype(np.int32)
    ]


def _operator(images: Any, instruction: Instruction, arguments: list[Any]) -> Any:
    from nvidia.dali import fn, types

    if isinstance(instruction, Scale):
        kind = types.INTERP_LINEAR if instruction.filter == "bilinear" else types.INTERP_CUBIC
        return fn.resize(images, size=arguments[0], interp_type=kind, antialias=True)
    if isinstance(instruction, Mirror):
        return fn.flip(
            images, horizontal=arguments[0] if instruction.axis else 0, vertical=0 if instruction.axis else arguments[0]
        )
    assert isinstance(instruction, Window)
    outside = (
        {"out_of_bounds_policy": _BORDERS[instruction.border.mode], "fill_values": instruction.border.fill}
        if instruction.border
        else {}
    )
    return fn.slice(images, start=arguments[0], shape=arguments[1], axes=(0, 1), **outside)
