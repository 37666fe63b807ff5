"""A batcher for each route. Every library that runs Python makes its batches through one of these."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from speedtune.adapters import patches
from speedtune.batches.collation import collation_of, transformed
from speedtune.batches.plan import PendingBatch, Plan, Route, Task
from speedtune.engines import kit
from speedtune.engines.draws import Draws
from speedtune.fastpath.images import image_from
from speedtune.fetching.fetcher import FastFetcher, ScopedCollate
from speedtune.pipeline.boxes import moved
from speedtune.pipeline.program import Program
from speedtune.pipeline.rendering import render, sizes_of
from speedtune.pipeline.undecoded import Undecoded
from speedtune.samples.collate import collate_with_images
from speedtune.samples.records import unpack, unpack_stacked
from speedtune.samples.schema import LABELLED, Columns
from speedtune.samples.transfer import new_tensor
from speedtune.sources.arrays import as_form
from speedtune.system import vision
from speedtune.system.seeding import torch_generator
from speedtune.system.torch_internals import map_fetcher


class Batcher:
    """The base class for making a plan's batches, in whichever process or thread calls it."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self._collate = plan, collation_of(plan.source)
        self._fetchers: dict[int, FastFetcher] = {}

    def __call__(self, task: Task, items: Any, labels: np.ndarray) -> PendingBatch:
        """Make a batch from a task's stored samples. `items` and `labels` are as in a `Chunk`."""
        raise NotImplementedError

    def from_source(self, task: Task) -> PendingBatch:
        """Read a task's samples in place, and make their batch."""
        source = self.plan.source
        items = source.pixels(task.indices) if self.plan.reads_pixels else source.read(task.indices)
        return self(task, items, source.labels[task.indices])

    @property
    def fetcher(self) -> FastFetcher | None:
        """Return this process's `FastFetcher`, or None if the plan does not use the fast path."""
        if (link := self.plan.link) and (pid := os.getpid()) not in self._fetchers:
            self._fetchers[pid] = FastFetcher(link, self.plan.source.own_dataset, in_worker=pid != link.pid)
            if link.cache and not patches.rewrites.has_looked:  # A forked worker has inherited the regions.
                patches.adopt(self.plan.source.own_dataset, self.plan.transform, self.plan.options.collate)
        return self._fetchers.get(os.getpid())

    def run(
        self, seed: int, fetch: Callable[[Any], Any], argument: Any, *, may_defer: bool = False, carried: Any = None
    ) -> PendingBatch:
        """Call `fetch`, which may run user code, with the generators seeded and, in a fast plan, on the fast path."""
        with self.plan.seeder.seeded(seed, carried):
            fetcher = self.fetcher
            try:
                return PendingBatch(fetcher.fetch(fetch, argument, may_defer=may_defer) if fetcher else fetch(argument))
            except StopIteration as error:  # A library would take it for the end of the epoch.
                raise RuntimeError(f"Your code raised {error!r} while it made a batch.") from error

    def collated(self, samples: Any) -> Any:
        return self._collate(transformed(self.plan.source.image_schema, self.plan.transform, samples))

    def _handed_over(self, box: list[Any]) -> Any:
        return fetcher.pack(box) if (fetcher := self.fetcher) else box.pop()


class DatasetBatcher(Batcher):
    """A batcher that reads the user's `Dataset` through torch's own fetcher."""

    def from_source(self, task: Task) -> PendingBatch:
        plan, indices = self.plan, task.indices.tolist()
        collate = self._collate if plan.transform is None else self.collated
        if plan.options.batched:
            fetcher = map_fetcher(plan.source.own_dataset, True, ScopedCollate(collate))
        else:
            fetcher = map_fetcher(plan.source.own_dataset, False, ScopedCollate(lambda sample: collate([sample])))
        return self.run(task.seed, fetcher.fetch, indices if plan.options.batched else indices[0], may_defer=True)


class TensorBatcher(DatasetBatcher):
    """A batcher that indexes each tensor once per batch. A plan that is not fast reads sample by sample instead."""

    def from_source(self, task: Task) -> PendingBatch:
        if not self.plan.is_fast:
            return super().from_source(task)
        return PendingBatch(self._handed_over([self.plan.source.batch(task.indices)]))


class RecordBatcher(Batcher):
    """A batcher that unpacks stored samples. Samples of a fixed shape are unpacked straight into the batch."""

    def __call__(self, task: Task, items: Any, labels: np.ndarray) -> PendingBatch:
        plan, source = self.plan, self.plan.source
        is_plain = plan.is_fast and plan.transform is None and plan.options.collate is None and source.stacks
        if is_plain and source.schema.is_fixed and (box := [unpack_stacked(items, source.containers)])[0] is not None:
            return PendingBatch(self._handed_over(box))
        return self.run(task.seed, self.collated, [unpack(record, source.containers) for record in items])


class ImageBatcher(Batcher):
    """The base class for batchers that take images, as files or pixels, and join them with the other fields."""

    def __call__(self, task: Task, items: Any, labels: np.ndarray) -> PendingBatch:
        if self.plan.reads_pixels:
            return self.from_pixels(task, items, labels)
        source, indices = self.plan.source, task.indices
        return self._from_files(task, items, lambda at: source.decode(indices[at : at + 1], [items[at]])[0], labels)

    def from_pixels(self, task: Task, pixels: Any, labels: np.ndarray) -> PendingBatch:
        raise NotImplementedError

    def _from_files(self, task: Task, files: Any, decode: Callable[[int], Any], labels: np.ndarray) -> PendingBatch:
        raise NotImplementedError

    def _others(self, task: Task, labels: np.ndarray) -> Columns:
        """Return every field except the image. Boxes are moved by the steps already applied to the stored pixels."""
        source, stored = self.plan.source, self.plan.stored
        others = source.targets(source.labels_now(task.indices, labels))
        if not (source.schema.has_boxes and stored and stored.fixed.ops):
            return others
        sizes = stored.survey.sizes[task.indices]
        return moved(others, sizes, stored.fixed.program(sizes))


class StepBatcher(ImageBatcher):
    """A batcher that calls the user's transform on one image at a time, as a torchvision dataset does."""

    def from_source(self, task: Task) -> PendingBatch:
        if self.plan.is_fast:
            return super().from_source(task)
        source, indices = self.plan.source, task.indices.tolist()
        return self._from_images(task, lambda at: source.load(indices[at]), source.labels[task.indices])

    def from_pixels(self, task: Task, pixels: Any, labels: np.ndarray) -> PendingBatch:
        return self._from_files(task, pixels, pixels.__getitem__, labels)

    def _from_files(self, task: Task, files: Any, decode: Callable[[int], Any], labels: np.ndarray) -> PendingBatch:
        form = self.plan.source.form
        return self._from_images(
            task, lambda at: image_from(decode(at)) if form == "pil" else as_form(decode(at), form), labels
        )

    def _from_images(self, task: Task, image_at: Callable[[int], Any], labels: np.ndarray) -> PendingBatch:
        plan, source = self.plan, self.plan.source

        def with_any_fields(places: Sequence[int]) -> Any:
            return self.collated(
                source.schema.samples({source.schema.image: map(image_at, places), **self._others(task, labels)})
            )

        if source.schema != LABELLED or source.other_fields:
            return self.run(task.seed, with_any_fields, range(len(labels)))
        labels = source.labels_now(task.indices, labels)
        dataset = _LabelledImages(image_at, labels.tolist(), plan.transform, source.target_transform)
        fetcher = map_fetcher(dataset, True, ScopedCollate(self._collate))
        return self.run(task.seed, fetcher.fetch, range(len(labels)), may_defer=True)


class _LabelledImages:
    """A dataset that calls the image and label transforms in torchvision's order, since they may share state."""

    def __init__(self, image_at: Callable[[int], Any], labels: list[int], transform: Any, of_labels: Any) -> None:
        self._image_at, self._labels, self._transform, self._of_labels = image_at, labels, transform, of_labels

    def __getitem__(self, place: int) -> tuple[Any, Any]:
        image, label = self._image_at(place), self._labels[place]
        if self._transform is not None:
            image = self._transform(image)
        return image, label if self._of_labels is None else self._of_labels(label)


class KernelBatcher(ImageBatcher):
    """A batcher that draws all of a batch's random choices, and then renders the batch in one kernel call."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.table = plan.stage.table(plan.source.channels)
        """This maps uint8 to float. The kernels apply it, unless the batch must still change process or device."""
        self.writes_floats = bool(plan.options.collate) or (not plan.in_workers and plan.device == "cpu")

    def from_pixels(self, task: Task, pixels: Any, labels: np.ndarray) -> PendingBatch:
        return self._rendered(task, sizes_of(pixels), lambda program: pixels, labels)

    def _from_files(self, task: Task, files: Any, decode: Callable[[int], Any], labels: np.ndarray) -> PendingBatch:
        undecoded = Undecoded(files, decode)
        return self._rendered(task, undecoded.sizes, undecoded.decoded_for, labels)

    def program(self, task: Task, sizes: np.ndarray) -> Program:
        """Draw the program as the user's steps would with this task's seed, from a generator private to this call."""
        return self.plan.stage.program(sizes, Draws(kit.load(), torch_generator(task.seed)))

    def joined(self, task: Task, images: Any, labels: np.ndarray, sizes: np.ndarray, program: Program) -> PendingBatch:
        """Collate the rendered images, which may still be uint8, with the samples' other fields."""
        source, others = self.plan.source, self._others(task, labels)
        others = moved(others, sizes, program) if source.schema.has_boxes else others
        if self.plan.options.collate:
            each = map(vision.tv_tensors.Image, images) if self.plan.stage.gives == "image" else images
            return PendingBatch(self._collate(list(source.schema.samples({source.schema.image: each, **others}))))
        batch = collate_with_images(source.schema, images, others, stack=source.stacks)
        is_pending = self.table is not None and images[0].dtype is torch.uint8
        return PendingBatch(batch, ((source.schema.image.path, self.table),) if is_pending else ())  # type: ignore[arg-type]

    def _rendered(
        self, task: Task, sizes: np.ndarray, read: Callable[[Program], Any], labels: np.ndarray
    ) -> PendingBatch:
        plan, loaded, fetcher = self.plan, kit.load(), self.fetcher
        stacks = plan.source.stacks and not plan.options.collate
        allocate = fetcher.allocate if fetcher and stacks else new_tensor

        def make(program: Program) -> PendingBatch:
            images = render(
                loaded, read(program), program, self.table if self.writes_floats else None, allocate, stacks
            )
            return self.joined(task, images, labels, sizes, program)

        if plan.own_code:  # The user's code continues from the generator state that the steps leave.
            with plan.seeder.seeded(task.seed):
                *box, conversions = make(plan.stage.program(sizes, Draws(loaded)))
        else:
            *box, conversions = make(self.program(task, sizes))
        return PendingBatch(self._handed_over(box), conversions)


_BATCHERS = {
    Route.KERNELS: KernelBatcher,
    Route.NATIVE: KernelBatcher,
    Route.STEPS: StepBatcher,
    Route.RECORDS: RecordBatcher,
    Route.TENSORS: TensorBatcher,
    Route.DATASET: DatasetBatcher,
    Route.STREAM: Batcher,
}


def batcher_for(plan: Plan) -> Any:
    return _BATCHERS[plan.route](plan)
