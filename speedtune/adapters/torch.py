"""Speed up the stacking of tensors in torch's `default_collate`."""

from typing import Any

import torch
from torch.utils.data import default_collate

from speedtune.fastpath import stacking
from speedtune.fastpath.patches import Patch
from speedtune.fastpath.scope import Scope
from speedtune.fastpath.tensors import Pending
from speedtune.system.targets import Target
from speedtune.system.torch_internals import COLLATE_MODULE, collate_handlers, torch_is_plain

_stock_stacker = Target(f"{COLLATE_MODULE}:collate_tensor_fn")


def is_stock_collation(collate: Any) -> bool:
    """Return whether a `collate_fn` is torch's own, with no function of the user's registered for a type."""
    handlers = collate_handlers.values()
    return collate is default_collate and all(getattr(each, "__module__", None) == COLLATE_MODULE for each in handlers)


def _collate(scope: Scope, batch: Any, *, collate_fn_map: Any) -> Any:
    if not scope.is_collating:
        scope.settle("tensors")
    if "stack" in scope.off or type(batch) not in (list, tuple) or type(batch[0]) not in (Pending, torch.Tensor):
        return NotImplemented
    is_stock = collate_fn_map.get(torch.Tensor) is _stock_stacker.stock() and torch_is_plain()
    if is_stock and (stacked := stacking.stack(scope, batch)) is not NotImplemented:
        scope.counts["stack"] += Pending in map(type, batch)
        return stacked
    scope.settle("tensors")
    return NotImplemented


PATCHES = [Patch(f"{COLLATE_MODULE}:collate", _collate, None, ["torch:stack"])]
