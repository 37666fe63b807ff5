"""Whether a library and layout deliver what the user's own pipeline does."""

from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import default_collate

from speedtune.config import Config
from speedtune.errors import UnsupportedError
from speedtune.libraries.job import Job
from speedtune.libraries.protocol import Library, Task
from speedtune.loading.device import deliver, parcel
from speedtune.transforms.recipe import Stage
from speedtune.transforms.reference import run_reference

_SAMPLES = 32
_WORST_IMAGE = 3
"""One image may differ by this many times the tolerance."""


def telling_sample(job: Job) -> np.ndarray:
    """The extremes of size and shape, a few files that are not plain JPEGs, and others at random."""
    heights, widths = job.survey.sizes.T
    measures = (heights, widths, heights * widths, heights / widths)
    chosen = [int(pick(values)) for values in measures for pick in (np.argmin, np.argmax)]
    chosen += np.flatnonzero(~job.survey.plain)[:8].tolist()
    chosen += np.random.default_rng(0).permutation(len(heights))[:_SAMPLES].tolist()
    return np.array(list(dict.fromkeys(chosen))[:_SAMPLES])


def pixel_difference(library: Library, job: Job, config: Config, copy: Path | None, tolerance: float) -> float:
    """The mean absolute difference, of 255, with the same random choices on both sides. Raises if it is too large."""
    indices = telling_sample(job)
    size = config.batch_size
    tasks = [Task(indices[start : start + size], seed=start) for start in range(0, len(indices), size)]
    differences = []
    with closing(library.open(job, config, copy)) as reader, closing(reader.epoch(tasks)) as batches:
        parcels = (parcel(batch, task, None) for task, batch in zip(tasks, batches, strict=True))
        for task, (images, labels) in zip(tasks, deliver(parcels, job.device), strict=True):
            if labels.dtype != torch.int64 or labels.tolist() != job.images.labels[task.indices].tolist():
                raise UnsupportedError("its labels differ from the source's")
            originals = [job.images.load(index) for index in task.indices.tolist()]
            expected = default_collate(run_reference(job.recipe, originals, task.seed))
            differences += _differences(images, expected, job)
    mean, worst = float(np.mean(differences)), float(np.max(differences))
    if not (mean <= tolerance + 1e-3 and worst <= _WORST_IMAGE * tolerance + 1e-3):  # written so that NaN fails
        raise UnsupportedError(
            f"its pixels differ from your pipeline's by {mean:.3g} of 255, and by {worst:.3g} in the worst image; "
            f"tolerance={tolerance:g} allows {tolerance:g} and {_WORST_IMAGE * tolerance:g}"
        )
    return mean


def _differences(given: object, expected: object, job: Job) -> list[float]:
    """One for each image, or for each view of it where the transform gives several."""
    if isinstance(expected, dict) and isinstance(given, dict) and expected.keys() == given.keys():
        given, expected = [given[name] for name in expected], list(expected.values())
    if isinstance(expected, list | tuple) and isinstance(given, list | tuple) and len(given) == len(expected):
        return [each for pair in zip(given, expected, strict=True) for each in _differences(*pair, job)]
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
    last = job.recipe.last
    if isinstance(last, Stage) and last.to_float and expected.ndim == 4:
        return torch.tensor(last.to_float.scale).abs().reshape(-1, 1, 1)
    if not expected.is_floating_point():
        return 1.0
    # The user's own code has set the scale, so it is taken from the range of the values.
    return max(float(expected.max() - expected.min()), 1e-12) / 255
