"""Train on one recipe with a simulated step. It knows nothing of speedtune, and prints a line for each epoch.

The line holds the epoch's seconds, and a hash of every eighth batch and of the generators.
"""

import argparse
import random
import time
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from framework_loaders import FRAMEWORKS
from recipe_loaders import RECIPES, Data
from video_loaders import VIDEOS_AND_VOLUMES

HASHED = 8
JOBS = RECIPES | FRAMEWORKS | VIDEOS_AND_VOLUMES


def feed(digest: Any, value: Any) -> None:
    if isinstance(value, torch.Tensor):
        digest.update(repr((type(value), value.dtype, value.shape, value.stride())).encode())
        digest.update(value.contiguous().numpy().data)
    elif isinstance(value, Mapping | list | tuple):
        for part in value.items() if isinstance(value, Mapping) else value:
            feed(digest, part)
    else:
        digest.update(repr(value).encode())


def pin_without_a_gpu() -> None:
    """Run torch's pinning thread on a machine with no GPU. Pinning is then a copy into memory that is used again."""
    spare: dict[int, list[np.ndarray]] = {}
    pinned: set[int] = set()
    empty_strided = torch.empty_strided

    def allocate(size: Any, stride: Any, *, pin_memory: bool = False, **options: Any) -> torch.Tensor:
        layout = empty_strided(size, stride, **options)
        if not pin_memory or not layout.numel():
            return layout
        pool = spare.setdefault(length := layout.untyped_storage().nbytes(), [])
        memory = pool.pop() if pool else np.empty(length, np.uint8)
        weakref.finalize(lease := memory[:], pool.append, memory)
        pinned.add(memory.ctypes.data)
        return torch.frombuffer(lease, dtype=layout.dtype).as_strided(size, stride)

    def pin(tensor: torch.Tensor, device: Any = None) -> torch.Tensor:
        if tensor.data_ptr() in pinned:
            return tensor
        return allocate(tensor.shape, tensor.stride(), dtype=tensor.dtype, pin_memory=True).copy_(tensor)

    torch.empty_strided, torch.Tensor.pin_memory = allocate, pin
    torch.accelerator.is_available = lambda: True
    torch.accelerator.current_device_index = lambda: 0
    torch.accelerator.set_device_index = lambda index: None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=JOBS)
    parser.add_argument("--cifar10", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--epochs", type=int, required=True)
    parser.add_argument("--step", type=float, default=0.01, help="seconds")
    parser.add_argument("--pin-memory", action="store_true", help="with a stand-in, where there is no GPU")
    arguments = parser.parse_args()

    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    loader = JOBS[arguments.name](Data(arguments.work, arguments.cifar10))
    loader.pin_memory = arguments.pin_memory
    if arguments.pin_memory and not torch.cuda.is_available():
        pin_without_a_gpu()
    for _ in range(arguments.epochs):
        began, digest = time.perf_counter(), xxhash.xxh3_64()
        for number, batch in enumerate(loader):
            due = time.perf_counter() + arguments.step
            if number % HASHED == 0:
                feed(digest, [batch, random.random(), np.random.rand(), torch.rand(1)])
            time.sleep(max(0, due - time.perf_counter()))
        print(f"{time.perf_counter() - began:.4f} {digest.hexdigest()}", flush=True)


if __name__ == "__main__":
    main()
