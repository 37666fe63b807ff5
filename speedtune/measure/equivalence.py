"""Whether a library and layout deliver what the user's own pipeline does."""

import copy
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import default_collate
from torchvision.transforms.v2.functional import get_size, pil_to_tensor

from speedtune.config import Config
from speedtune.engines.boxes import as_lists, make_target
from speedtune.engines.reference import run_reference, run_reference_with_boxes
from speedtune.errors import UnsupportedError
from speedtune.libraries.job import Job
from speedtune.libraries.protocol import Folder, Library, Task
from speedtune.libraries.shared.batches import per_sample
from speedtune.loading.device import deliver, pending_batch
from speedtune.pipeline.stages import Stage
from speedtune.samples.codecs import pack_sample
from speedtune.samples.tree import leaves, map_leaves
from speedtune.sources.coco import CocoSource
from speedtune.sources.dataset.frozen import FrozenSamples

_SAMPLES = 32
_WORST_IMAGE = 3
"""One image may differ by this many times the tolerance."""
_BOX_PIXELS = 1.01
"""torchvision itself rounds a centre crop's padding one way for an image, and another for its boxes."""


def telling_sample(job: Job) -> np.ndarray:
    """The extremes of size and shape, a few files that are not plain JPEGs, and others at random."""
    chosen = []
    if not isinstance(job.source, FrozenSamples):
        heights, widths = job.survey.sizes.T
        measures = (heights, widths, heights * widths, heights / widths)
        chosen = [int(pick(values)) for values in measures for pick in (np.argmin, np.argmax)]
        chosen += np.flatnonzero(~job.survey.plain)[:8].tolist()
    chosen += np.random.default_rng(0).permutation(len(job.source))[:_SAMPLES].tolist()
    return np.array(list(dict.fromkeys(chosen))[:_SAMPLES])


def pixel_difference(library: Library, job: Job, config: Config, folder: Folder | None, tolerance: float) -> float:
    """The mean absolute difference, of 255, with the same random choices on both sides. Raises if it is too large."""
    job, indices, size = _bare(job), telling_sample(job), config.batch_size
    tasks = [Task(indices[start : start + size], seed=start) for start in range(0, len(indices), size)]
    differences: list[float] = []
    with closing(library.open(job, config, folder)) as reader, closing(reader.epoch(tasks)) as batches:
        pending = (pending_batch(batch, task, job) for task, batch in zip(tasks, batches, strict=True))
        for task, batch in zip(tasks, deliver(pending, job.device if job.collate is None else "cpu"), strict=True):
            differences += _compare(job, task, batch)
    mean, worst = float(np.mean(differences)), float(np.max(differences))
    if not (mean <= tolerance + 1e-3 and worst <= _WORST_IMAGE * tolerance + 1e-3):  # written so that NaN fails
        raise UnsupportedError(
            f"its pixels differ from your pipeline's by {mean:.3g} of 255, and by {worst:.3g} in the worst image; "
            f"tolerance={tolerance:g} allows {tolerance:g} and {_WORST_IMAGE * tolerance:g}"
        )
    return mean


def _bare(job: Job) -> Job:
    """Without the user's code that comes after a library's part, and would hide what that delivered."""
    bare = copy.copy(job)
    bare.source = copy.copy(job.source)
    bare.source.target_transform = None
    if isinstance(job.source, FrozenSamples):
        bare.transform, bare.collate = None, list
    elif job.collate:
        bare.collate = as_lists
    return bare


def _compare(job: Job, task: Task, batch: Any) -> Iterator[float]:
    source = job.source
    if isinstance(source, FrozenSamples):
        if list(map(pack_sample, batch)) != source.read(task.indices):
            raise UnsupportedError("its samples differ from the Dataset's")
        yield 0.0
        return
    images, labels = batch
    originals = [job.images.load(index) for index in task.indices.tolist()]
    if isinstance(source, CocoSource):
        pairs = zip(task.indices.tolist(), originals, strict=True)
        samples = [(image, make_target(*source.target(index), get_size(image))) for index, image in pairs]
        if job.transforms_pairs:
            expected, targets = per_sample(job)(task)
        else:
            expected, targets = as_lists(run_reference_with_boxes(job.pipeline.first, samples, task.seed))
        if not all(map(_same_boxes, labels, targets)):
            raise UnsupportedError("its boxes differ from your pipeline's")
    else:
        labels = torch.as_tensor(labels)
        if labels.dtype != torch.int64 or labels.tolist() != job.images.labels[task.indices].tolist():
            raise UnsupportedError("its labels differ from the source's")
        expected = run_reference(job.pipeline, originals, task.seed)
    if job.collate or job.has_boxes:
        for one, other in zip(images, expected, strict=True):
            yield from _differences(map_leaves(_alone, one), map_leaves(_alone, other), job)
    else:
        yield from _differences(images, default_collate(expected), job)


def _same_boxes(given: Any, expected: Any) -> bool:
    if not (isinstance(expected, dict) and "boxes" in expected):
        return True  # the user's code has made something else of them, on both sides alike
    if given["labels"].tolist() != expected["labels"].tolist():
        return False
    return torch.allclose(given["boxes"].cpu(), expected["boxes"], rtol=0, atol=_BOX_PIXELS)


def _alone(image: Any) -> Any:
    """As a batch of one."""
    if isinstance(image, Image.Image):
        return pil_to_tensor(image)[None]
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
    last = job.pipeline.last
    if isinstance(last, Stage) and last.to_float and expected.ndim == 4:
        return torch.tensor(last.to_float.scale).abs().reshape(-1, 1, 1)
    if not expected.is_floating_point():
        return 1.0
    # The user's own code has set the scale, so it is taken from the range of the values.
    return max(float(expected.max() - expected.min()), 1e-12) / 255
