"""Train with Hugging Face Accelerate from a tuned loader."""

import argparse

import torch
from accelerate import Accelerator
from torch import nn
from torchvision import transforms as T

import speedtune

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", help="an image folder")
parser.add_argument("--trials", type=int, default=20)
parser.add_argument("--cutoff", type=float, default=1.0)
arguments = parser.parse_args()

accelerator = Accelerator()
transform = T.Compose([T.Resize((32, 32)), T.ToTensor()])
best = speedtune.tune(
    arguments.data,
    transform=transform,
    device=accelerator.device,
    batch_size=16,
    trials=arguments.trials,
    cutoff=arguments.cutoff,
)

# The loader splits itself among ranks and delivers to the device, so `prepare` hands it back as it is.
loader = best.loader()
model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, len(loader.dataset.classes)))
model, optimizer, loader = accelerator.prepare(model, torch.optim.Adam(model.parameters(), lr=0.002), loader)
accelerator.register_for_checkpointing(loader)

steps = 0
for _ in range(5):
    hits = []
    for images, labels in loader:
        optimizer.zero_grad()
        accelerator.backward(nn.functional.cross_entropy(scores := model(images), labels))
        optimizer.step()
        hits.append(accelerator.gather(scores.argmax(1) == labels))
        steps += 1
accelerator.print(f"{steps} steps, accuracy on the training data {torch.cat(hits).float().mean():.0%}")
