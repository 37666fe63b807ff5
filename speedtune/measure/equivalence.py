"""Whether a library and layout deliver what the user's own pipeline does."""

import math
import uuid
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from speedtune.config import REUSE, Config
from speedtune.engines.batchwise import run_python
from speedtune.engines.boxes import on_canvas
from speedtune.engines.deferred.batches import settle
from speedtune.engines.deferred.recording import RecordingEngine
from speedtune.engines.python import run_reference, run_reference_with_boxes
from speedtune.engines.verification import verify
from speedtune.errors import DamagedCopy, UnsupportedError
from speedtune.libraries.job import Job
from speedtune.libraries.protocol import Folder, Library, Task
from speedtune.libraries.registry import engine_of
from speedtune.libraries.shared.batches import collate_samples, collated, per_sample
from speedtune.libraries.shared.reusing import Reuse, ReusingReader
from speedtune.loading.copies import CheckedCopy
from speedtune.loading.device import deliver, pending_batch
from speedtune.loading.probing import first_tasks
from speedtune.pipeline.readers import with_augmentations
from speedtune.pipeline.readers.torchvision import flatten
from speedtune.pipeline.stages import Python, Stage
from speedtune.reuse.findings import READS, TrialTable
from speedtune.reuse.inputs import user_namespaces
from speedtune.reuse.stream import first_samples
from speedtune.samples.records import pack
from speedtune.samples.tree import leaves, map_leaves, part_at, with_part
from speedtune.system import vision

_SAMPLES = 32
_DRAWS = 96
"""Where the user's code chooses among many kinds of work."""
_WORST_IMAGE = 3
"""One image may differ by this many times the tolerance."""
_BOX_PIXELS = 1.01
"""torchvision itself rounds a centre crop's padding one way for an image, and another for its boxes."""


class OfTheSteps(NamedTuple):
    """How an engine's work differs from that of the user's steps, whichever library reads the images."""

    difference: float = 0.0
    magnifies: bool = False
    """Whether a step makes much of a small difference, so that single images may differ by more."""


def telling_sample(job: Job) -> np.ndarray:
    """The extremes of size and shape, a few files that are not plain JPEGs, and others at random."""
    chosen = []
    if job.source.images:
        heights, widths = job.survey.sizes.T
        measures = (heights, widths, heights * widths, heights / widths)
        chosen = [int(pick(values)) for values in measures for pick in (np.argmin, np.argmax)]
        chosen += np.flatnonzero(~job.survey.plain)[:8].tolist()
    chosen += np.random.default_rng(0).permutation(len(job.source))[:_SAMPLES].tolist()
    return np.array(list(dict.fromkeys(chosen))[:_SAMPLES])


def pixel_difference(
    library: Library, job: Job, config: Config, folder: Folder | None, tolerance: float, steps: OfTheSteps | None = None
) -> float:
    """The mean absolute difference, of 255, with the same random choices on both sides. Raises if it is too large."""
    job, indices, size = _bare(job).updated(engine_name=engine_of(config)), telling_sample(job), config.batch_size
    tasks = [Task(indices[start : start + size], seed=start) for start in range(0, len(indices), size)]
    differences: list[float] = []
    of_the_steps, magnifies = steps or steps_difference(job, config, tolerance)
    with closing(library.open(job, config, folder)) as reader, closing(reader.epoch(tasks)) as batches:
        pending = (pending_batch(batch, task, job) for task, batch in zip(tasks, batches, strict=True))
        delivered = deliver(pending, job.device if job.collate is None else "cpu", job.engine)
        for task, batch in zip(tasks, delivered, strict=True):
            differences += _compare(job, task, batch)
    return max(of_the_steps, _within(tolerance, differences, only_the_mean=magnifies))


def checked_difference(
    library: Library, copy: CheckedCopy, config: Config, tolerance: float, steps: OfTheSteps | None = None
) -> float:
    """The same for a copy, whose damage is not to be taken for the library's doing."""
    try:
        return pixel_difference(library, copy.job, config, copy.held.path if copy.held else None, tolerance, steps)
    except DamagedCopy as error:
        copy.bypass(str(error))
        raise


def _is_translated(job: Job) -> bool:
    return job.engine.augments and bool(job.source.images and job.pipeline.rest) and not job.transforms_pairs


def steps_difference(job: Job, config: Config, tolerance: float) -> OfTheSteps:
    """The user's steps with the setting's engine doing their work, against the same steps left alone."""
    job, indices = _bare(job).updated(engine_name=engine_of(config)), telling_sample(job)
    if not _is_translated(job):
        return OfTheSteps()
    verify(job.engine.translate(job.pipeline))
    source, engine, differences = job.images, RecordingEngine(user_namespaces([])), list[float]()
    engine.renderer.check.share, steps = math.inf, Python(tuple(flatten(job.transform)))
    for seed, index in enumerate(np.resize(indices, _DRAWS if job.runs_user_code else _SAMPLES).tolist()):
        (theirs,) = run_python(steps, [source.load(index)], seed)
        with engine.recording():
            (ours,) = run_python(steps, engine.as_objects(source.pixels(np.array([index])), source.form), seed)
            ours = map_leaves(settle, ours)
        if engine.renderer.alarm:
            raise UnsupportedError(str(engine.renderer.alarm))
        differences += _differences(map_leaves(_alone, ours), map_leaves(_alone, theirs), job)
    magnifies = engine.renderer.magnifies
    return OfTheSteps(_within(tolerance, differences, only_the_mean=magnifies), magnifies)


def swap_difference(job: Job, config: Config, tolerance: float) -> float:
    """The same for the steps inside an opaque dataset that an engine takes over."""
    config = replace(config, num_workers=0, options={**config.options, REUSE: READS})
    with job.cache.scratch(f"check-{uuid.uuid4().hex}", "a look at a Dataset") as held:
        job = job.updated(engine_name=engine_of(config), trial_table=TrialTable(held.path, job.disk_budget()))
        reuse = Reuse(job, config)
        if (renderer := reuse.reuser.renderer) is None:
            return 0.0
        renderer.check.share = math.inf
        if job.source.is_stream:
            first_samples(job.source.own_dataset, reuse.reuser, partial(collate_samples, job), _DRAWS)
        else:
            tasks = first_tasks(job, min(config.batch_size, _SAMPLES))[: max(1, _DRAWS // config.batch_size)]
            with closing(ReusingReader(job, config, reuse)) as reader:
                deque(reader.epoch(tasks), 0)
    if renderer.alarm:
        raise UnsupportedError(str(renderer.alarm))
    return _within(tolerance, list(renderer.differences) or [0.0], only_the_mean=renderer.magnifies)


def _within(tolerance: float, differences: list[float], *, only_the_mean: bool) -> float:
    mean, worst = float(np.mean(differences)), float(np.max(differences))
    if not (mean <= tolerance + 1e-3 and (only_the_mean or worst <= _WORST_IMAGE * tolerance + 1e-3)):  # NaN fails
        raise UnsupportedError(
            f"its pixels differ from your pipeline's by {mean:.3g} of 255, and by {worst:.3g} in the worst image; "
            f"tolerance={tolerance:g} allows {tolerance:g} and {_WORST_IMAGE * tolerance:g}"
        )
    return mean


def _bare(job: Job) -> Job:
    """Without the user's code that comes after a library's part, and would hide what that delivered."""
    options = replace(job.loader_options, collate=list) if job.collate or job.source.records else job.loader_options
    source = job.source.updated(target_transform=None, loader_options=options)
    return job.updated(source=source, transform=None if source.records else job.transform)


def _compare(job: Job, task: Task, batch: Any) -> Iterator[float]:
    if job.source.records:
        if list(map(pack, batch)) != list(map(pack, job.source.samples(task.indices))):
            raise UnsupportedError("its samples differ from the Dataset's")
        yield 0.0
        return
    (images, rest), (expected, expected_rest) = _apart(job, batch), _apart(job, _reference(job, task))
    slack = _BOX_PIXELS if job.has_boxes else 0.0
    if rest.keys() != expected_rest.keys() or not all(_same(rest[path], expected_rest[path], slack) for path in rest):
        raise UnsupportedError(
            "its boxes differ from your pipeline's" if job.has_boxes else "its labels differ from the source's"
        )
    for one, other in zip(images, expected, strict=True):
        yield from _differences(one, other, job)


def _reference(job: Job, task: Task) -> Any:
    """The batch that the user's own objects give."""
    source = job.images
    if job.transforms_pairs:
        return per_sample(job)(task)
    originals, labels = list(map(source.load, task.indices.tolist())), source.labels[task.indices]
    if _is_translated(job):  # whose ops have been checked, and draw in their own way
        pipeline, pixels = job.engine.translate(job.pipeline), source.pixels(task.indices)
        return collated(job, list(source.join(job.engine.run_each(pipeline, pixels, task.seed), labels)))
    if not job.has_boxes:
        return collated(job, list(source.join(run_reference(job.pipeline, originals, task.seed), labels)))
    samples = [on_canvas(source.schema, sample) for sample in source.join(originals, labels)]
    return collated(job, run_reference_with_boxes(job.pipeline.first, samples, task.seed))


def _apart(job: Job, batch: Any) -> tuple[list[Any], dict[Any, Any]]:
    """Its images as one batch or as batches of one, and its other leaves by their paths."""
    path = job.images.schema.image.path
    if job.source.stacks and not job.collate:
        return [part_at(batch, path)], dict(leaves(with_part(batch, path, None)))
    samples = batch if job.collate else list(zip(*batch, strict=True))
    images = [map_leaves(_alone, part_at(sample, path)) for sample in samples]
    return images, dict(leaves([with_part(sample, path, None) for sample in samples]))


def _same(given: Any, expected: Any, slack: float) -> bool:
    if type(given) is not type(expected):
        return False
    if isinstance(expected, torch.Tensor):
        if (given.shape, given.dtype) != (expected.shape, expected.dtype):
            return False
        slack *= expected.is_floating_point()
        return torch.allclose(given.cpu(), expected, rtol=0, atol=slack, equal_nan=True)
    # Any other object was made by the user's code, on both sides alike.
    return given == expected if isinstance(expected, int | str | bytes) else True


def _alone(image: Any) -> Any:
    """As a batch of one."""
    if isinstance(image, Image.Image):
        return vision.v1.functional.pil_to_tensor(image)[None]
    return torch.as_tensor(image)[None] if isinstance(image, np.ndarray | torch.Tensor) else image


def _differences(given: object, expected: object, job: Job) -> list[float]:
    """One for each image, or for each view of it where the transform gives several."""
    ours, theirs = dict(leaves(given)), dict(leaves(expected))
    if ours.keys() != theirs.keys():
        return [np.inf]
    return [each for path in theirs for each in _leaf_differences(ours[path], theirs[path], job)]


def _leaf_differences(given: object, expected: object, job: Job) -> list[float]:
    if not (isinstance(given, torch.Tensor) and isinstance(expected, torch.Tensor)):
        return [0.0 if type(given) is type(expected) and given == expected else np.inf]
    if (given.shape, given.dtype) != (expected.shape, expected.dtype):
        raise UnsupportedError(
            f"it gives {given.dtype} {list(given.shape)}, and your pipeline {expected.dtype} {list(expected.shape)}"
        )
    gaps = (given.cpu().double() - expected.double()).abs() / _one_level(expected, job)
    return gaps.reshape(len(gaps), -1).mean(dim=1).tolist()


def _one_level(expected: torch.Tensor, job: Job) -> torch.Tensor | float:
    """What one of a pixel's 255 levels comes to in the output."""
    last = with_augmentations(job.pipeline).last
    if isinstance(last, Stage) and last.to_float and expected.ndim == 4:
        return torch.tensor(last.to_float.scale).abs().reshape(-1, 1, 1)
    if not expected.is_floating_point():
        return 1.0
    # The user's own code has set the scale, so it is taken from the range of the values.
    return max(float(expected.max() - expected.min()), 1e-12) / 255
