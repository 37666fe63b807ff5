"""The compiled engine against other engines, on one core each, from the same decoded and resized pixels.

speedtune's side is its whole loader on the unedited recipe. The peers get their pixels from a list in memory.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from common import alternate, ratio, row
from peer_pipelines import PEERS
from PIL import Image
from recipe_data import write_all
from recipe_loaders import RECIPES, Data
from recipes import rate
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

import speedtune

NAMES = (
    *("imagenet_basic", "trivial_augment_mixup", "timm_rand_augment", "two_views", "cifar_auto_augment"),
    *("csv_pillow", "albumentations_masks"),
)


def decoded(name: str, dataset: Any, root: Path) -> tuple[list[np.ndarray], list[np.ndarray] | None]:
    if isinstance(dataset, ImageFolder):
        return [np.array(dataset.loader(path)) for path, _ in dataset.samples], None
    side = 224 if name == "csv_pillow" else 256

    def read(folder: str, mode: str, filter: int) -> list[np.ndarray]:
        paths = sorted((root / folder).iterdir())
        return [np.array(Image.open(path).convert(mode).resize((side, side), filter)) for path in paths]

    return read("images", "RGB", Image.BILINEAR), None if name == "csv_pillow" else read("masks", "L", Image.NEAREST)


def peer_rate(batch: Callable[..., Any], images: list, masks: list | None, size: int, seconds: float) -> float:
    rng, done, began = np.random.default_rng(0), 0, time.perf_counter()
    while time.perf_counter() - began < seconds:
        chosen = rng.integers(len(images), size=size)
        batch([images[index] for index in chosen], masks and [masks[index] for index in chosen])
        done += size
    return done / (time.perf_counter() - began)


def loader_of(dataset: Any, size: int, home: str) -> Any:
    layout, options = ("decoded", {}) if isinstance(dataset, ImageFolder) else ("source", {"reuse": "reads"})
    config = speedtune.Config(library="torch", layout=layout, batch_size=size, num_workers=0, options=options)
    rate(loader := speedtune.make_loader(DataLoader(dataset, size, True), config, cache_dir=home), 0)
    return loader


def compare(name: str, arguments: argparse.Namespace, home: str) -> list[str]:
    """Prints its row, and gives the peers that were ahead."""
    mine, hidden = (RECIPES[name](Data(arguments.work, arguments.cifar10)) for _ in range(2))
    size, (images, masks) = mine.batch_size, decoded(name, mine.dataset, arguments.work)
    runs = {"ours": partial(rate, loader_of(mine.dataset, size, home), arguments.seconds)}
    if name in ("imagenet_basic", "trivial_augment_mixup", "cifar_auto_augment"):  # which are read into ops
        transform = hidden.dataset.transform
        hidden.dataset.transform = lambda image: transform(image)
        runs["recorded"] = partial(rate, loader_of(hidden.dataset, size, home), arguments.seconds)
    for peer, make in PEERS.items():
        runs[peer] = partial(peer_rate, make(name, size), images, masks, size)
        runs[peer](0.2)
        runs[peer] = partial(runs[peer], arguments.seconds)
    rates = alternate(runs, arguments.rounds)
    leads = {side: ratio(rates["ours"], rates[side]) for side in rates}
    shown = [leads[side][1] if side in leads else "" for side in (*PEERS, "recorded")]
    row(name, f"{1e6 / statistics.median(rates['ours']):,.0f} µs", *shown)
    return [f"{name}: {peer}" for peer in PEERS if leads[peer][0] < 1]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="RECIPE", help=f"by default: {', '.join(NAMES)}")
    parser.add_argument("--photos", type=Path, required=True, help="a folder of JPEG photos")
    parser.add_argument("--cifar10", type=Path, required=True, help="CIFAR-10's test images in class folders")
    parser.add_argument("--work", type=Path, required=True, help="where the recipes' data is made, once")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.0, help="the least length of each run")
    arguments = parser.parse_args()
    write_all(arguments.work, arguments.photos)
    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    row("Recipe", "A sample", *PEERS, "The same steps, recorded")
    with tempfile.TemporaryDirectory() as home:
        behind = [line for name in arguments.names or NAMES for line in compare(name, arguments, home)]
    print("\n".join(f"Behind: {line}" for line in behind) or "Ahead of every peer.")
    return int(bool(behind))


if __name__ == "__main__":
    sys.exit(main())
