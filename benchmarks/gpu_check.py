"""Train ResNet-18 and ResNet-50 on three recipes, each with its stock loader and with the tuned one.

It makes its own photos, and needs no network. "Busy" is the share of the time that the steps would take by themselves,
as timed on one batch that is already on the device.
"""

import argparse
import os
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, default_collate
from torchvision import models
from torchvision import transforms as T
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import speedtune
from speedtune.system.children import in_order
from speedtune.system.machine import usable_cores

CLASSES = 10
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
ROUNDS = 2


def write_photo(root: Path, side: int, number: int) -> None:
    """Smooth colours with grain, which gives a JPEG of a photo's size."""
    rng, size = np.random.default_rng(number), (side * 20 // 9, side * 5 // 3)
    scene = np.asarray(
        Image.fromarray(rng.integers(0, 256, (12, 16, 3), np.uint8)).resize(size, Image.Resampling.BICUBIC)
    )
    (folder := root / str(number % CLASSES)).mkdir(parents=True, exist_ok=True)
    pixels = (scene + rng.integers(-20, 20, (*scene.shape[:2], 1), np.int16)).clip(0, 255).astype(np.uint8)
    Image.fromarray(pixels).save(folder / f"{number}.jpg", quality=92)


def imagenet_basic(root: Path, side: int) -> tuple[Dataset[Any], Any]:
    steps = [T.RandomResizedCrop(side), T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize(MEAN, STD)]
    return ImageFolder(root, T.Compose(steps)), None


def trivial_augment_mixup(root: Path, side: int) -> tuple[Dataset[Any], Any]:
    on_pictures = [v2.RandomResizedCrop(side), v2.RandomHorizontalFlip(), v2.TrivialAugmentWide(), v2.PILToTensor()]
    on_tensors = [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD), v2.RandomErasing(0.1)]
    mixing = v2.RandomChoice([v2.MixUp(alpha=0.2, num_classes=CLASSES), v2.CutMix(num_classes=CLASSES)])
    return ImageFolder(root, v2.Compose(on_pictures + on_tensors)), lambda samples: mixing(*default_collate(samples))


class Listed(Dataset[Any]):
    def __init__(self, root: Path, transform: Any) -> None:
        self.rows, self.transform = [(path, int(path.parent.name)) for path in sorted(root.glob("*/*.jpg"))], transform

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Any:
        path, label = self.rows[index]
        return self.transform(Image.open(path).convert("RGB")), label


def own_dataset(root: Path, side: int) -> tuple[Dataset[Any], Any]:
    steps = [T.Resize((side, side)), T.RandomHorizontalFlip(), T.RandomRotation(15), T.ColorJitter(0.2, 0.2, 0.2)]
    return Listed(root, T.Compose([*steps, T.ToTensor(), T.Normalize(MEAN, STD)])), None


def training_step(name: str, device: str) -> Callable[[Any], None]:
    model = models.get_model(name, num_classes=CLASSES).to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)

    def step(batch: Any) -> None:
        images, labels = (part.to(device, non_blocking=True) for part in batch)
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = torch.nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


def rate(epoch: Iterable[Any], step: Callable[[Any], None], device: str, seconds: float) -> float:
    """Over whole epochs, so that starting workers counts as it does in a job."""
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    began, samples = time.perf_counter(), 0
    while not samples or time.perf_counter() - began < seconds:
        for batch in epoch:
            step(batch)
            samples += len(batch[0])
        wait()
    return samples / (time.perf_counter() - began)


def check(recipe: Callable[..., Any], root: Path, steps: dict[str, Any], given: argparse.Namespace) -> None:
    dataset, collate = recipe(root, given.side)
    options = {
        "num_workers": min(given.workers, usable_cores()),
        "collate_fn": collate,
        "pin_memory": given.device == "cuda",
    }
    stock = DataLoader(dataset, given.batch_size, shuffle=True, drop_last=True, **options)
    search = {"libraries": "torch", "trials": given.trials, "cutoff": given.seconds / 6, "timeout": given.timeout}
    best = speedtune.tune(stock, device=given.device, **search)
    print(f"{recipe.__name__}: {best.config}", flush=True)
    with best.loader() as tuned:
        resident = [[part.clone() for part in deque(tuned, 1)[0]]] * min(8, len(stock))  # after one whole epoch
        for name, step in steps.items():
            rate(resident[:2], step, given.device, 0)
            alone = rate(resident, step, given.device, given.seconds / 3)
            rounds = [
                [rate(each, step, given.device, given.seconds) for each in (stock, tuned)] for _ in range(given.rounds)
            ]
            before, after = np.mean(rounds, axis=0)
            print(
                f"  {name}: stock {before:,.0f} samples/s, busy {min(1, before / alone):.0%}; "
                f"tuned {after:,.0f} samples/s, busy {min(1, after / alone):.0%}; {after / before:.2f}x",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with sizes too small to mean anything")
    given = parser.parse_args()
    real = {"device": "cuda", "count": 4096, "side": 224, "batch_size": 128, "trials": 8, "timeout": 60, "seconds": 2}
    small = {"device": "cpu", "count": 12, "side": 33, "batch_size": 12, "trials": 1, "timeout": 200, "seconds": 0.01}
    vars(given).update(
        small if given.rehearse else real, rounds=1 if given.rehearse else ROUNDS, workers=0 if given.rehearse else 8
    )
    if given.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device. To try it on the CPU, add --rehearse.")
    torch.backends.cudnn.benchmark = given.device == "cuda"
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(SPEEDTUNE_HOME=home, SPEEDTUNE_OFFLINE="1")
        root = Path(home, "photos")
        list(in_order(partial(write_photo, root, given.side), range(given.count), worth_it=not given.rehearse))
        steps = {name: training_step(name, given.device) for name in ("resnet18", "resnet50")}
        where = torch.cuda.get_device_name() if given.device == "cuda" else "A rehearsal on the CPU"
        print(f"{where}, {usable_cores()} cores, torch {torch.__version__}, batch {given.batch_size}", flush=True)
        for recipe in (imagenet_basic, trivial_augment_mixup, own_dataset):
            check(recipe, root, steps, given)


if __name__ == "__main__":
    main()
