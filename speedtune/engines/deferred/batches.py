"""From deferred tensors to batches, and torchvision's MixUp and CutMix on those."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from speedtune.engines.deferred.calls import here
from speedtune.engines.deferred.images import settled
from speedtune.engines.deferred.tensors import DeferredTensor, alike, may_be_masks, stack
from speedtune.pipeline.stages import ToFloat
from speedtune.samples.codecs import is_plain_tensor
from speedtune.samples.tree import leaves, map_leaves
from speedtune.system.patches import Hooks

Stacker = Callable[[Sequence[torch.Tensor]], torch.Tensor | None]


class Unconverted:
    """A batch of images as uint8, and the conversion that its receiver is to do."""

    def __init__(self, images: torch.Tensor, to_float: ToFloat) -> None:
        self.images, self.to_float = images, to_float


def settle_tensors(batch: Any) -> Any:
    is_deferred = any(isinstance(leaf, DeferredTensor) for _, leaf in leaves(batch))
    return map_leaves(DeferredTensor.settled, batch, DeferredTensor) if is_deferred else batch


def settle(value: Any) -> Any:
    return value.settled() if isinstance(value, DeferredTensor) else settled(value)


def collate_deferred(samples: Sequence[Any], *, finish: bool, stacker: Stacker | None = None) -> Any:
    """As `default_collate`, but `stacker` is tried first. Without `finish`, there may be `Unconverted` leaves."""

    def tensors(batch: Any, *, collate_fn_map: Any = None) -> Any:
        if owed := alike(batch):
            to_float, renderer = owed[0].to_float, here.renderer
            if finish or not (to_float and renderer) or may_be_masks(owed) or any(each.is_erased for each in owed):
                return stack(owed)
            return Unconverted(renderer.tensors(owed, finish=False), to_float)
        batch = [each.settled() if isinstance(each, DeferredTensor) else each for each in batch]
        stacked = stacker(batch) if stacker else None
        return usual[torch.Tensor](batch, collate_fn_map=collate_fn_map) if stacked is None else stacked

    usual = default_collate_fn_map
    return collate(samples, collate_fn_map={**usual, torch.Tensor: tensors})


def _in_private_memory(tensors: Sequence[torch.Tensor]) -> torch.Tensor | None:
    """A worker's `default_collate` asks for new shared memory, which is slow, and wasted if the batch is then mixed."""
    return torch.stack(list(tensors)) if all(map(is_plain_tensor, tensors)) else None


def _collate(original: Callable[..., Any], batch: Any, *, collate_fn_map: Any = None) -> Any:
    if collate_fn_map is default_collate_fn_map and here.renderer:
        return collate_deferred(batch, finish=True, stacker=_in_private_memory)
    return original(batch, collate_fn_map=collate_fn_map)


def _mixing(mix: Callable[[torch.Tensor, dict[str, Any]], torch.Tensor]) -> Callable[..., Any]:
    def hook(original: Callable[..., Any], step: Any, batch: Any, params: dict[str, Any]) -> Any:
        is_images = is_plain_tensor(batch) and batch.dtype == torch.float32 and batch.ndim == 4
        if not (is_images and (renderer := here.renderer) and len(batch) == params["batch_size"]):
            return original(step, batch, params)
        mixed = mix(batch, params)
        if renderer.mixing.is_due:
            with renderer.mixing.running():
                if not torch.allclose(mixed, original(step, batch, params), atol=1e-4, equal_nan=True):
                    renderer.alarm.ring(f"the engine's {type(step).__name__} differs from your library's")
        return mixed

    return hook


def _mix_up(batch: torch.Tensor, params: dict[str, Any]) -> torch.Tensor:
    """In one pass, where torchvision makes four."""
    mixed = torch.empty_like(batch)
    torch.lerp(batch[:-1], batch[1:], params["lam"], out=mixed[1:])
    torch.lerp(batch[-1], batch[0], params["lam"], out=mixed[0])
    return mixed


def _cut_mix(batch: torch.Tensor, params: dict[str, Any]) -> torch.Tensor:
    left, top, right, bottom = params["box"]
    mixed, boxes = batch.clone(), batch[..., top:bottom, left:right]
    mixed[1:, :, top:bottom, left:right], mixed[0, :, top:bottom, left:right] = boxes[:-1], boxes[-1]
    return mixed


HOOKS: Hooks = {
    "torch.utils.data._utils.collate:collate": _collate,
    "torchvision.transforms.v2._augment:MixUp.transform": _mixing(_mix_up),
    "torchvision.transforms.v2._augment:CutMix.transform": _mixing(_cut_mix),
}
