"""Fuse timm's to-tensor and erasing steps. Its augmentations only draw in Python and call Pillow, so need no patch."""

from typing import Any

import torch

from speedtune.adapters.torchvision.conversions import FUNCTIONAL, READING, to_tensor
from speedtune.fastpath.patches import Patch
from speedtune.fastpath.scope import Scope
from speedtune.fastpath.steps import know
from speedtune.fastpath.tensors import Erasure, Recipe


class _Erasures(list[Erasure]):
    """A stand-in for the tensor, which records the boxes and values that timm's own code writes to it."""

    def __setitem__(self, box: Any, values: Any) -> None:
        self.append((box[1], box[2], values.numpy()))


def _erase(scope: Scope, step: Any, recipe: Any) -> Recipe | None:
    if type(recipe) is not Recipe or recipe.form.dtype is not torch.float32 or str(step.device) != "cpu":
        return None
    step._erase(erasures := _Erasures(recipe.erasures), *recipe.shape, torch.float32)
    return Recipe(recipe.pixels, recipe.form, tuple(erasures))


know("timm.data.transforms:MaybeToTensor", to_tensor, ["__call__"], f"{FUNCTIONAL}:to_tensor", *READING)
know("timm.data.transforms:MaybePILToTensor", to_tensor, ["__call__"], f"{FUNCTIONAL}:pil_to_tensor", *READING)
know("timm.data.random_erasing:RandomErasing", _erase, ["__call__", "_erase"], "timm.data.random_erasing:_get_pixels")

PATCHES: list[Patch] = []
