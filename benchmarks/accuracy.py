"""A small CNN's CIFAR-10 test accuracy after the same steps through each library, and through a plain DataLoader."""

import argparse
import itertools
import statistics
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from common import MEAN, STD, Workload, row
from torch import nn
from torch.utils.data import DataLoader
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import speedtune

# Each library's fastest layout, and the two in which a library decodes JPEG with its own code.
SETTINGS = [(name, "decoded") for name in ("torch", "torchdata", "webdataset", "deeplake", "squirrel", "ffcv", "dali")]
SETTINGS += [("ffcv", "encoded"), ("dali", "source")]


def train_and_test(loader: Iterable[Any], steps: int, test: list[Any]) -> float:
    def block(inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU())

    model = nn.Sequential(block(3, 16), block(16, 32), block(32, 64), nn.Flatten(), nn.Linear(64 * 4 * 4, 10))
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)
    for images, labels in itertools.islice((batch for _ in itertools.count() for batch in loader), steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        schedule.step()
    model.eval()
    with torch.no_grad():
        return 100 * torch.cat([model(images).argmax(1) == labels for images, labels in test]).float().mean().item()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="CIFAR-10 in class folders under train/ and test/")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--augment", action="store_true", help="add AutoAugment and erasing, on the compiled engine")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    dataset = Workload("cifar10", arguments.root / "train", 128).dataset()
    settings, options = (SETTINGS[:1], {"engine": "compiled"}) if arguments.augment else (SETTINGS, {})
    if arguments.augment:
        dataset.transform.transforms.insert(2, T.AutoAugment(T.AutoAugmentPolicy.CIFAR10))
        dataset.transform.transforms.append(T.RandomErasing())
    test = list(
        DataLoader(ImageFolder(arguments.root / "test", T.Compose([T.ToTensor(), T.Normalize(MEAN, STD)])), 500)
    )

    def accuracies(config: speedtune.Config | None, seeds: int) -> list[float]:
        results = []
        for seed in range(seeds):
            torch.manual_seed(seed)
            loader = speedtune.make_loader(dataset, config) if config else DataLoader(dataset, 128, True, num_workers=2)
            results.append(train_and_test(loader, arguments.steps, test))
        shown = f"{statistics.fmean(results):.1f}%", f"{min(results):.1f} to {max(results):.1f}"
        row(f"{config.library} ({config.layout})" if config else "plain DataLoader", seeds, *shown)
        return results

    row("Loader", "Seeds", "Mean accuracy", "Range")
    plain = accuracies(None, arguments.seeds)
    outside = []
    for library, layout in settings:
        config = speedtune.Config(library=library, layout=layout, batch_size=128, num_workers=1, options=options)
        results = accuracies(config, arguments.seeds if arguments.augment else 3)
        if not min(plain) <= statistics.fmean(results) <= max(plain):
            outside.append(f"{library} ({layout})")
    print(f"Means outside the plain DataLoader's range over seeds: {', '.join(outside) or 'none'}.")
    return int(bool(outside))


if __name__ == "__main__":
    sys.exit(main())
