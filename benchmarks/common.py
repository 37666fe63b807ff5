"""The benchmarks' workloads, and a way to time loaders that owes nothing to speedtune's own meter."""

import argparse
import itertools
import os
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchvision import transforms as T
from torchvision.datasets import ImageFolder

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

Step = Callable[[Any], object]


@dataclass(frozen=True)
class Workload:
    name: str
    root: Path
    batch_size: int

    def transform(self) -> T.Compose:
        crop = T.RandomCrop(32, padding=4) if self.name == "cifar10" else T.RandomResizedCrop(224)
        return T.Compose([crop, T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize(MEAN, STD)])

    def dataset(self) -> ImageFolder:
        return ImageFolder(self.root, self.transform())


def parse_workloads(description: str | None) -> tuple[list[Workload], argparse.Namespace]:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--cifar10", type=Path, help="CIFAR-10's training images in class folders")
    parser.add_argument("--photos", type=Path, help="photos of mixed sizes in class folders")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=3.0, help="the length of each run")
    arguments = parser.parse_args()
    given = [("cifar10", arguments.cifar10, 128), ("photos", arguments.photos, 32)]
    workloads = [Workload(*parts) for parts in given if parts[1]]
    if not workloads:
        parser.error("give --cifar10, --photos or both")
    return workloads, arguments


def read_through(folder: Path) -> None:
    for parent, _, names in os.walk(folder):
        for name in names:
            with open(os.path.join(parent, name), "rb", buffering=0) as file:
                while len(file.read(1 << 20)) == 1 << 20:
                    pass


def files_of(loader: Any, workload: Workload) -> Path:
    """The folder that a speedtune loader reads."""
    return loader.readers.folder or workload.root


def rate(loader: Iterable[Any], files: Path, seconds: float, step: Step | None = None) -> float:
    """Samples per second across epoch ends, with `files` in the page cache and the start's queued batches gone."""
    read_through(files)
    batches = (batch for _ in itertools.count() for batch in loader)
    try:
        for _ in range(12):
            next(batches)
        # A loader that outruns the step now refills its queue, and that one-off work is not to be timed.
        settled = time.perf_counter() + 1
        while step and time.perf_counter() < settled:
            step(next(batches))
        samples, began = 0, time.perf_counter()
        for number, batch in enumerate(batches, 1):
            if step:
                step(batch)
            samples += len(batch[1])
            # Four batches are whole cycles of one, two or four workers.
            if number % 4 == 0 and time.perf_counter() - began >= seconds:
                break
        return samples / (time.perf_counter() - began)
    finally:
        batches.close()


def alternate(runs: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Each run once a round, in turn forwards and backwards, so that drift falls on all alike."""
    rates: dict[str, list[float]] = {name: [] for name in runs}
    for number in range(rounds):
        for name in list(runs)[:: -1 if number % 2 else 1]:
            rates[name].append(runs[name]())
    return rates


def ratio(these: list[float], those: list[float]) -> tuple[float, str]:
    """The median of the rounds' ratios, and that with their range as text."""
    ratios = [one / other for one, other in zip(these, those, strict=True)]
    middle = statistics.median(ratios)
    digits = 0 if middle >= 20 else 1 if middle >= 3 else 2
    return middle, f"{middle:.{digits}f}x ({min(ratios):.{digits}f} to {max(ratios):.{digits}f})"


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
