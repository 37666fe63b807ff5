"""Train a small CNN on CIFAR-10 with the loader that tune_cifar10.py or `speedtune optimize` stored."""

import argparse
import sys
import time

import torch
from torch import nn
from torchvision import transforms

import speedtune

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data-dir", help="where CIFAR-10 is")
parser.add_argument("--epochs", type=int, default=3)
arguments = parser.parse_args()
torch.manual_seed(0)

# cifar10's usual pipeline, less its random crop and flip.
plain = transforms.Compose(
    [transforms.ToTensor(), transforms.Normalize((0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616))]
)
try:
    best = speedtune.load_best("cifar10", data_dir=arguments.data_dir)
    train = best.loader(device="cpu")
    test = speedtune.make_loader(
        "cifar10", best.config, data_dir=arguments.data_dir, split="test", transform=plain, shuffle=False
    )
except speedtune.SpeedtuneError as error:
    sys.exit(str(error))
print(f"Loading with {best.config}")


def block(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU())


model = nn.Sequential(block(3, 16), block(16, 32), block(32, 64), nn.Flatten(), nn.Linear(64 * 4 * 4, 10))
optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)


@torch.no_grad()
def accuracy() -> float:
    model.eval()
    return sum((model(images).argmax(1) == labels).sum().item() for images, labels in test) / len(test.dataset)


print(f"Before training: test accuracy {accuracy():.1%}")
for epoch in range(1, arguments.epochs + 1):
    began = time.perf_counter()
    model.train()
    for images, labels in train:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    print(f"Epoch {epoch}: {time.perf_counter() - began:.1f} s, test accuracy {accuracy():.1%}")
