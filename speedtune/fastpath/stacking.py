"""Stack a batch as `default_collate` does, by rendering each sample straight into its place."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from speedtune.engines import kit
from speedtune.engines.kernels import Destination, address_of
from speedtune.fastpath.scope import Scope
from speedtune.fastpath.tensors import Erasure, Pending, Recipe, Render, erase, render_all


@dataclass
class Levels:
    """A float32 batch sent at a quarter of its size: NHWC uint8 pixels, with the lookup table and erasures to apply."""

    levels: Any
    table: np.ndarray
    erasures: dict[int, tuple[Erasure, ...]]

    def __reduce__(self) -> tuple[Any, ...]:
        return _expand, (self.levels, self.table, self.erasures)


def _expand(levels: Any, table: np.ndarray, erasures: dict[int, tuple[Erasure, ...]]) -> torch.Tensor:
    """Expand uint8 pixels to a pinned float32 batch. This runs on unpickling, which is on torch's pin-memory thread."""
    count, height, width, channels = levels.shape
    shape, strides = (count, channels, height, width), (channels * height * width, height * width, width, 1)
    batch = torch.empty_strided(shape, strides, dtype=torch.float32, device="cpu", pin_memory=True)
    loaded, table = kit.available(), np.array(table)
    assert loaded is not None
    source, target, values = levels.data_ptr(), batch.data_ptr(), address_of(table)
    for start in range(0, count * strides[0], strides[0]):
        place = Destination(target + 4 * start, True, values)
        loaded.kernels.render(source + start, (width, height, channels), (), (0, 0), place)
    for index, boxes in erasures.items():
        erase(batch[index], boxes)
    return batch


def stack(scope: Scope, samples: Sequence[Any]) -> Any:
    """Return the stacked samples, or `NotImplemented`. `Pending` samples are written later, by `finish`."""
    recipes = [sample.recipe if type(sample) is Pending else None for sample in samples]
    first = next(filter(None, recipes), None)
    if first is None and scope.allocate is None:
        return NotImplemented
    shape, dtype = (first.shape, first.form.dtype) if first else (samples[0].shape, samples[0].dtype)
    for sample, recipe in zip(samples, recipes, strict=True):
        is_plain = recipe or (type(sample) in (torch.Tensor, first and first.form.kind) and is_dense(sample))
        if not is_plain or ((recipe.shape, recipe.form.dtype) if recipe else (sample.shape, sample.dtype)) != (
            shape,
            dtype,
        ):
            return NotImplemented
    if first is None:
        assert scope.allocate is not None
        return torch.stack(list(samples), out=scope.allocate((len(samples), *shape), dtype))
    is_uniform = all(recipe and recipe.form is first.form for recipe in recipes)
    if scope.stacks_bytes and is_uniform and first.form.table is not None:
        return _stack_levels(scope, recipes)  # type: ignore[arg-type]
    if scope.allocate:
        batch = scope.allocate((len(samples), *shape), dtype)
    elif is_uniform:
        strides = first.form.stacked_strides(len(samples), *shape[1:])
        batch = torch.empty_strided((len(samples), *shape), strides, dtype=dtype, pin_memory=scope.pins)
    else:
        return NotImplemented
    start, step, is_planar = batch.data_ptr(), batch[0].numel() * batch.element_size(), batch.stride(3) == 1
    for index, recipe in enumerate(recipes):
        if recipe:
            target = Destination(start + index * step, is_planar, recipe.form.table_address)
            scope.renders.append(
                Render(recipe.pixels, target, batch[index] if recipe.erasures else batch, recipe.erasures)
            )
        else:
            batch[index] = samples[index]
    return batch


def is_dense(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is plain strided CPU data, with no gradient, names or other special state."""
    is_special = tensor.requires_grad or tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    return tensor.is_cpu and tensor.layout is torch.strided and not is_special and not any(getattr(tensor, "names", ()))


def _stack_levels(scope: Scope, recipes: list[Recipe]) -> Levels:
    assert scope.allocate is not None and recipes[0].form.table is not None
    channels, height, width = recipes[0].shape
    levels = scope.allocate((len(recipes), height, width, channels), torch.uint8)
    for index, recipe in enumerate(recipes):
        scope.renders.append(Render(recipe.pixels, Destination(levels.data_ptr() + index * levels.stride(0)), levels))
    scope.counts["uint8"] += 1
    erasures = {index: recipe.erasures for index, recipe in enumerate(recipes) if recipe.erasures}
    return Levels(levels, recipes[0].form.table, erasures)


def finish(scope: Scope) -> None:
    """Render every sample that `stack` has assigned a place in a batch."""
    renders, scope.renders = scope.renders, []
    if renders:
        render_all(scope, renders)
