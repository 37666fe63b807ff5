"""The names of the devices that batches can be delivered to."""

from typing import Any

import torch

from speedtune.errors import InputError
from speedtune.system.launch import rank_and_world, ranks_on_this_node


def device_name(device: object, ranks: int = 1) -> str:
    try:
        parsed = torch.device(device)  # type: ignore[call-overload]
    except (RuntimeError, TypeError):
        raise InputError(f"device must be 'cpu', 'mps' or a CUDA device such as 'cuda:0', not {device!r}.") from None
    if parsed.type not in ("cpu", "cuda", "mps"):
        raise InputError(f"device must be 'cpu', 'mps' or a CUDA device, not {device!r}.")
    if parsed.type == "mps" and (ranks > 1 or not torch.backends.mps.is_available()):
        raise InputError("device is 'mps', which needs a Mac's GPU, and serves one rank.")
    if parsed.type == "cuda" and (parsed.index or 0) >= torch.cuda.device_count():
        raise InputError(f"device is {device!r}, but torch finds {torch.cuda.device_count()} CUDA devices here.")
    # A launcher may show each rank only its own GPU.
    if parsed.type == "cuda" and ranks > torch.cuda.device_count() and ranks > ranks_on_this_node():
        raise InputError(f"{ranks} ranks need a GPU each, and torch finds {torch.cuda.device_count()} here.")
    return str(parsed) if parsed.type == "cuda" else parsed.type


def stored_device(name: Any) -> Any:
    """Drop a stored GPU index in a multi-rank job or on a machine with fewer GPUs, so that the current GPU is used."""
    kind, _, number = str(name).partition(":")
    is_elsewhere = number.isdecimal() and (rank_and_world()[1] > 1 or int(number) >= torch.cuda.device_count())
    return kind if is_elsewhere else name
