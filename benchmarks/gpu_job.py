"""Train ResNet-18 on one of gpu_check.py's recipes, with pinned memory. It prints its figures as one line of JSON."""

import json
import subprocess
import sys
import time
from pathlib import Path

import torch
import xxhash
from gpu_recipes import RECIPES, training_step
from torch.utils.data import DataLoader

name, root, device, side, batch_size, workers, epochs = (*sys.argv[1:4], *map(int, sys.argv[4:]))
torch.manual_seed(0)
dataset, collate = RECIPES[name](Path(root), side)
loader = DataLoader(dataset, batch_size, shuffle=True, num_workers=workers, collate_fn=collate, pin_memory=True)
step, digest = training_step("resnet18", device), xxhash.xxh3_64()
for batch in loader:  # The first epoch is hashed. It also pays for cuDNN's search and for the cache.
    for part in batch:
        digest.update(part.contiguous().numpy().data)
    step(batch)

earlier, sampling = getattr(loader, "stats", lambda: None)(), None
if device == "cuda":
    gpu = f"--id=GPU-{torch.cuda.get_device_properties(0).uuid}"
    query = ["nvidia-smi", gpu, "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=100"]
    sampling = subprocess.Popen(query, stdout=subprocess.PIPE, text=True)
began = time.perf_counter()
for _ in range(epochs):
    for batch in loader:
        step(batch)
seconds, idle, waiting = time.perf_counter() - began, None, None
if sampling:
    sampling.terminate()
    busy = [int(word) for word in sampling.communicate()[0].split() if word.isdigit()]
    idle = 1 - sum(busy) / len(busy) / 100 if busy else None
if earlier:
    waiting = (loader.stats().waiting_seconds - earlier.waiting_seconds) / seconds
for part in next(iter(loader)):
    digest.update(part.contiguous().numpy().data)
print(json.dumps({"digest": digest.hexdigest(), "seconds": seconds, "idle": idle, "waiting": waiting}))
