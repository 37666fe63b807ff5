"""Which samplers may be asked for indices earlier than a `DataLoader` asks them."""

from typing import Any

_TORCH = "torch.utils.data.sampler"
_DRAW_AT_ONCE = {
    *(f"{_TORCH}.{name}Sampler" for name in ("Sequential", "Random", "SubsetRandom", "WeightedRandom")),
    "torch.utils.data.distributed.DistributedSampler",
    "accelerate.data_loader.SeedableRandomSampler",
    "transformers.trainer_pt_utils.LengthGroupedSampler",
    "lightning.fabric.utilities.distributed.DistributedSamplerWrapper",
    "lightning_fabric.utilities.distributed.DistributedSamplerWrapper",
    "timm.data.distributed_sampler.OrderedDistributedSampler",
    "timm.data.distributed_sampler.RepeatAugSampler",
    "builtins.range",
    "builtins.tuple",
}
"""Their order is settled with the first index, and nothing that a script can see changes until the last."""
_WRAPPERS = {
    f"{_TORCH}.BatchSampler": "sampler",
    "accelerate.data_loader.BatchSamplerShard": "batch_sampler",
    "accelerate.data_loader.SkipBatchSampler": "batch_sampler",
}
HELD_BACK = 2
"""Reaching its end may move a sampler's generator or epoch on, so the last batches are drawn at the usual time."""


def settled_length(sampler: Any) -> int | None:
    """Its batches, if all but the last few may be drawn early. Another sampler may follow the training loop."""
    inner = sampler
    while name := _WRAPPERS.get(_name_of(inner)):
        inner = getattr(inner, name)
    is_random = _name_of(inner).endswith((".RandomSampler", ".SeedableRandomSampler"))
    draws_as_it_goes = is_random and inner.generator is not None and inner.num_samples > len(inner.data_source)
    if _name_of(inner) not in _DRAW_AT_ONCE or draws_as_it_goes or (is_random and inner.replacement):
        return None
    return len(sampler)


def _name_of(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"
