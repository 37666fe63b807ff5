"""Check that a library and layout deliver what the user's own pipeline does with the same random numbers."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from speedtune.batches.batchers import batcher_for
from speedtune.batches.plan import Plan, Route, Task
from speedtune.copies.checked import CheckedCopy
from speedtune.errors import DamagedCopy, UnsupportedError
from speedtune.libraries.registry import get_library
from speedtune.loading.device import deliver
from speedtune.pipeline.stages import ToFloat
from speedtune.samples.records import pack
from speedtune.samples.tree import leaves
from speedtune.system import vision

_SAMPLES = 32
_WORST_IMAGE = 3  # A single image may differ by this many times the tolerance.
_BOX_PIXELS = 1.01
"""Boxes may be off by a pixel, as torchvision itself rounds a centre crop's padding differently for them."""


def has_pixels_to_check(plan: Plan) -> bool:
    """Return whether the plan needs a pixel check. One that only runs the user's code, or indexes tensors, does not."""
    is_the_users = not plan.is_fast and plan.config.layout == "source"
    return not is_the_users and plan.route not in (Route.DATASET, Route.STREAM, Route.TENSORS)


def pixel_difference(plan: Plan, copy: CheckedCopy | None, tolerance: float) -> float:
    """Return the mean absolute pixel difference on a 0-255 scale, or raise `UnsupportedError` if it is too large."""
    ours, theirs = _both_ways(copy.serving(plan) if copy else plan)
    indices, size, gaps = _telling_sample(ours), plan.config.batch_size, list[float]()
    tasks = [Task(indices[start : start + size], seed=start) for start in range(0, len(indices), size)]
    library, reference = get_library(plan.config.library), batcher_for(theirs)
    try:
        folder = copy.held.path if copy and copy.held else None
        with closing(library.open(ours, folder)) as reader, closing(reader.epoch(tasks)) as batches:
            for task, batch in zip(tasks, deliver(batches, ours), strict=True):
                gaps += image_gaps(batch, reference.from_source(task).batch, ours.stage.to_float)
    except DamagedCopy as error:  # The fault is the copy's, not the library's.
        if copy:
            copy.bypass(str(error))
        raise
    mean, worst = float(np.mean(gaps or [0])), float(np.max(gaps or [0]))
    if not (mean <= tolerance + 1e-3 and worst <= _WORST_IMAGE * tolerance + 1e-3):  # NaN fails too.
        raise UnsupportedError(
            f"its pixels differ from your pipeline's by {mean:.3g} of 255, and by {worst:.3g} in the worst image; "
            f"tolerance={tolerance:g} allows {tolerance:g} and {_WORST_IMAGE * tolerance:g}"
        )
    return mean


def _both_ways(plan: Plan) -> tuple[Plan, Plan]:
    """Return the plan and its reference, both without the later user code that would hide a library's differences."""
    runs_steps = plan.route in (Route.KERNELS, Route.NATIVE)
    options, steps = plan.options, [*plan.contents.fixed.steps, *(plan.stage.steps if runs_steps else ())]
    options = replace(options, collate=list) if options.collate or not runs_steps else options
    ours = replace(plan, source=plan.source.updated(target_transform=None, loader_options=options))
    ours = replace(ours, device="cpu") if options.collate else ours
    route, transform = Route.STEPS if runs_steps else plan.route, vision.v1.Compose(steps) if steps else None
    theirs = replace(ours, route=route, is_fast=False, transform=transform, stored=None)
    return ours if runs_steps else replace(ours, transform=None), theirs


def _telling_sample(plan: Plan) -> np.ndarray:
    """Pick indices to check: extremes of size and shape, a few files that are not plain JPEGs, and random ones."""
    chosen, contents = [], plan.contents
    if not contents.holds_records:
        heights, widths = contents.survey.sizes.T
        measures = (heights, widths, heights * widths, heights / widths)
        chosen = [int(pick(values)) for values in measures for pick in (np.argmin, np.argmax)]
        chosen += np.flatnonzero(~contents.survey.plain)[:8].tolist()
    chosen += np.random.default_rng(0).permutation(len(contents))[:_SAMPLES].tolist()
    return np.array(list(dict.fromkeys(chosen))[:_SAMPLES])


def image_gaps(given: Any, expected: Any, to_float: ToFloat | None = None) -> Iterator[float]:
    """Compare two batches, and yield each image's mean absolute difference in pixel levels.

    Raises:
        UnsupportedError: The batches differ in anything but pixels. Boxes may differ by one pixel.
    """
    ours, theirs = dict(leaves(given)), dict(leaves(expected))
    if ours.keys() != theirs.keys():
        raise UnsupportedError("its batches have other parts than your pipeline's")
    for path, wanted in theirs.items():
        found = ours[path]
        if not (isinstance(found, torch.Tensor) and isinstance(wanted, torch.Tensor)):
            is_equal = type(found) is type(wanted) and pack(found) == pack(wanted)
        elif (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
            shown = (f"{each.dtype} {list(each.shape)}" for each in (found, wanted))
            raise UnsupportedError("it gives {}, and your pipeline {}".format(*shown))
        elif is_equal := pack(found := found.cpu().as_subclass(torch.Tensor)) == pack(
            wanted := wanted.as_subclass(torch.Tensor)
        ):
            yield from [0.0] * (len(wanted) if wanted.ndim == 4 else wanted.ndim == 3)
        elif path[-1:] == ("boxes",):
            is_equal = torch.allclose(found, wanted, rtol=0, atol=_BOX_PIXELS)
        elif is_equal := wanted.ndim >= 3:
            level = torch.tensor(to_float.scale).abs().reshape(-1, 1, 1) if to_float else 1
            yield from ((found.double() - wanted.double()).abs() / level).mean((-3, -2, -1)).reshape(-1).tolist()
        if not is_equal:
            is_a_label = isinstance(wanted, int) or getattr(wanted, "dtype", None) is torch.int64
            part = "boxes" if "boxes" in path else "labels" if is_a_label else "samples"
            raise UnsupportedError(f"its {part} differ from your pipeline's")
