"""Load with NVIDIA DALI, which runs the pipeline as its own operators, on CPU threads or on a GPU.

With the option `engine`, DALI only reads and decodes, and that engine does the rest.
"""

import io
from collections.abc import Generator, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import ImageFile

from speedtune.batches.batchers import batcher_for
from speedtune.batches.plan import PendingBatch, Plan, Route, Task
from speedtune.config import COMPILED, Config
from speedtune.libraries.protocol import Knobs, Library, Reader
from speedtune.libraries.shared.pack import JoinedPack, Pack, PackFormat, open_pack
from speedtune.pipeline.program import Crop, Instruction, Mirror, Program, Scale

_BORDERS = {"constant": "pad", "edge": "clamp", "reflect": "reflect_101", "symmetric": "reflect_1001"}


class DALI(Library):
    """The DALI library, which reads JPEG files in place or a pack, and always runs in threads."""

    name = "dali"
    module = "nvidia.dali"
    distributions = ("nvidia-dali-cuda130", "nvidia-dali-cuda120")
    versions = ">=2,<3"
    install = "pip install 'nvidia-dali-cuda130>=2,<3'"
    layouts = ("source", "decoded", "encoded")
    format = PackFormat()
    engines = (None, COMPILED)
    knobs: ClassVar[Knobs] = {"run_on": ("gpu", "cpu")}
    cuda_knobs = pixel_knobs = ("run_on",)

    def refusal(self, plan: Plan) -> str | None:
        if plan.why_not_native:
            return plan.why_not_native
        if plan.config.layout != "decoded" and ImageFile.LOAD_TRUNCATED_IMAGES:
            return "it cannot decode the truncated files that Pillow's LOAD_TRUNCATED_IMAGES allows"
        if plan.config.layout == "source" and not (plan.source.has_local_files and plan.contents.survey.plain.all()):
            return "in place it reads only RGB and gray JPEG files on a disk the way that Pillow does"
        return None

    def workers(self, wanted: int) -> int:
        return max(1, wanted)

    def uses_engine(self, config: Config) -> bool:
        return config.layout != "decoded" and config.options.get("run_on") != "gpu"

    def uses_processes(self, config: Config) -> bool:
        return False

    def open(self, plan: Plan, copy: Path | None) -> Reader:
        return _DaliReader(plan, open_pack(copy, plan) if copy else None)


class _DaliReader(Reader):
    """A reader that builds a pipeline for each epoch, since DALI's file reader fixes its order when it is built."""

    def __init__(self, plan: Plan, pack: Pack | JoinedPack | None) -> None:
        self._plan, self._config, self._pack, self._batcher = plan, plan.config, pack, batcher_for(plan)
        self._is_native, self._sizes = plan.route is Route.NATIVE, plan.contents.sizes
        self._depth = plan.config.num_workers * plan.config.prefetch
        self._gpu = plan.config.options.get("run_on") == "gpu"
        # If DALI runs on the CPU for a model on a GPU, batches stay uint8, which is a quarter of the bytes to move.
        self._to_float = plan.stage.to_float if self._gpu or plan.device == "cpu" else None

    def _program(self, task: Task) -> Program:
        return self._batcher.program(task, self._sizes[task.indices]) if self._is_native else []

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
                        self._plan.source.pixels(near.indices)
                    raise
                yield self._batch(task, output)
        finally:
            del pipeline

    def _batch(self, task: Task, output: Any) -> PendingBatch:
        plan, labels = self._plan, self._plan.contents.labels[task.indices]
        if not self._is_native:
            return self._batcher.from_pixels(task, [np.asarray(output[row]) for row in range(len(labels))], labels)
        # The dynamic executor does not reuse a buffer that is still referred to, so there is no copy.
        images = torch.from_dlpack(output.as_tensor())[: len(labels)]
        program = self._program(task) if plan.source.schema.has_boxes else []
        with plan.seeder.seeded(task.seed ^ 1) if plan.own_code else nullcontext():
            return self._batcher.joined(task, images, labels, self._sizes[task.indices], program)

    def _full(self, rows: np.ndarray) -> np.ndarray:
        """Pad a short batch with repeats, since DALI's file reader gives only full batches."""
        size = self._config.batch_size
        return rows if len(rows) == size else np.resize(rows, (size, *rows.shape[1:]))

    def _feed(self, tasks: Sequence[Task]) -> Iterator[list[Any]]:
        for task in tasks:
            program = self._program(task)
            stored = [self._stored(self._pack, self._full(task.indices))] if self._pack else []
            yield stored + [self._full(values) for instruction in program for values in _arguments(instruction)]

    def _stored(self, pack: Pack | JoinedPack, indices: np.ndarray) -> Any:
        items = pack.items(indices)
        if self._config.layout == "encoded":
            # DALI decodes CMYK, palette and 16-bit images differently, so Pillow decodes those.
            for row in np.flatnonzero(~self._plan.contents.survey.plain[indices]).tolist():
                bitmap = io.BytesIO()
                self._plan.source.load(indices[row]).save(bitmap, "BMP")
                items[row] = np.frombuffer(bitmap.getvalue(), np.uint8)
        return items

    def _pipeline(self, tasks: Sequence[Task]) -> Any:
        from nvidia.dali import Pipeline, fn

        config = self._config
        program = self._program(tasks[0])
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
                paths = [self._plan.source.path(index) for task in tasks for index in self._full(task.indices).tolist()]
                data, _ = fn.readers.file(files=paths, dont_use_mmap=True)
            steps = [(instruction, [next(inputs) for _ in _arguments(instruction)]) for instruction in program]
            pipeline.set_outputs(self._graph(data, steps))
        pipeline.build()
        return pipeline

    def _gpu_number(self) -> int:
        number = torch.device(self._plan.device).index
        return torch.cuda.current_device() if number is None else number

    def _graph(self, data: Any, steps: list[tuple[Instruction, list[Any]]]) -> Any:
        from nvidia.dali import fn, types

        decoding: dict[str, Any] = {"adjust_orientation": False}
        if self._gpu:
            decoding.update(device="mixed", jpeg_fancy_upsampling=True)
        if self._config.layout == "decoded":
            images = fn.reshape(data.gpu() if self._gpu else data, layout="HWC")
        elif steps and isinstance(first := steps[0][0], Crop) and first.border is None:
            corner, size = steps.pop(0)[1]
            images = fn.decoders.image_slice(data, start=corner, shape=size, axes=(0, 1), **decoding)
        else:
            images = fn.decoders.image(data, **decoding)
        if not self._is_native:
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
    if isinstance(instruction, Crop):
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
    assert isinstance(instruction, Crop)
    outside = (
        {"out_of_bounds_policy": _BORDERS[instruction.border.mode], "fill_values": instruction.border.fill}
        if instruction.border
        else {}
    )
    return fn.slice(images, start=arguments[0], shape=arguments[1], axes=(0, 1), **outside)
