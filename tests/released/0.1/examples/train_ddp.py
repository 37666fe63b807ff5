"""Tune and train under torchrun: torchrun --nproc-per-node 2 train_ddp.py FOLDER"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torchvision import transforms as T

import speedtune

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", help="an image folder, or s3://bucket/prefix")
parser.add_argument("--classes", type=int, default=1000, help="how many the model tells apart")
parser.add_argument("--storage", help="such as postgresql://me@db/speedtune")
parser.add_argument("--trials", type=int, default=30)
parser.add_argument("--cutoff", type=float, default=2.0)
arguments = parser.parse_args()

device = f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu"
if device != "cpu":
    torch.cuda.set_device(device)
dist.init_process_group("gloo" if device == "cpu" else "nccl")
layers = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 8 * 8, arguments.classes))
model = nn.parallel.DistributedDataParallel(layers.to(device))

# Every rank makes this call. Rank 0 measures, unless a result is stored, and all receive it.
best = speedtune.tune(
    arguments.data,
    transform=T.Compose([T.RandomResizedCrop(32), T.RandomHorizontalFlip(), T.ToTensor()]),
    model=model,
    batch_size=32,
    storage=arguments.storage,
    trials=arguments.trials,
    cutoff=arguments.cutoff,
)
loader = best.loader()
optimizer = torch.optim.Adam(model.parameters())
for epoch in range(3):
    samples = torch.zeros((), dtype=torch.int64, device=device)
    for images, labels in loader:
        optimizer.zero_grad()
        (loss := nn.functional.cross_entropy(model(images), labels)).backward()
        optimizer.step()
        samples += len(labels)
    dist.all_reduce(samples)
    if dist.get_rank() == 0:
        print(f"Epoch {epoch}: {samples} samples on {dist.get_world_size()} ranks, loss {loss.item():.3f}")
loader.close()
dist.destroy_process_group()
