"""torch: stacking in `default_collate`."""

from typing import Any

import torch

from speedtune.fastpath import stacking
from speedtune.fastpath.draws import torch_is_plain
from speedtune.fastpath.patches import Patch
from speedtune.fastpath.scope import Scope
from speedtune.fastpath.targets import Target
from speedtune.fastpath.tensors import Pending

_MODULE = "torch.utils.data._utils.collate"
_stock_stacker = Target(f"{_MODULE}:collate_tensor_fn")


def _collate(scope: Scope, batch: Any, *, collate_fn_map: Any) -> Any:
    if "stack" in scope.off or type(batch) not in (list, tuple) or type(batch[0]) not in (Pending, torch.Tensor):
        return NotImplemented
    is_stock = collate_fn_map.get(torch.Tensor) is _stock_stacker.stock() and torch_is_plain()
    if is_stock and (stacked := stacking.stack(scope, batch)) is not NotImplemented:
        scope.counts["stack"] += Pending in map(type, batch)
        return stacked
    scope.settle("tensors")
    return NotImplemented


PATCHES = [Patch(f"{_MODULE}:collate", _collate, None, ["torch:stack"])]
