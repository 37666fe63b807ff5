"""What `tune(my_dataloader).loader()` gains on each recipe with the base install, over its fastest plain DataLoader."""

import argparse
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from common import alternate, ratio, row
from recipe_data import write_all
from recipe_loaders import RECIPES, Data, caption_transform
from torch.utils.data import DataLoader, IterableDataset

import speedtune
from speedtune.cache.store import Cache
from speedtune.samples.tree import leaves

BASE = ["torch", "torchdata", "webdataset"]
TARGETS = {
    "hugging_face_images": 8,
    "tokenised_text": 5,
    "audio_features": 5,
    "volume_patches": 10,
    "open_hdf5": 5,
    "csv_pillow": 7,
    "albumentations_masks": 5,
    "imagenet_basic": 9,
    "trivial_augment_mixup": 4,
    "timm_rand_augment": 3,
    "two_views": 5,
    "cifar_auto_augment": 20,
    "caption_shards": 4,
}
WITH_NO_DECODED_COPY = {"imagenet_basic": 2.5}
MOST_FOR_THE_FIRST_EPOCH = 1.15
WORKERS = (3, 2, 0)
"""None comes last: a worker that is forked just after OpenCV's threads have run can hang."""


def rate(loader: Iterable[Any], seconds: float) -> float:
    """Samples a second over whole epochs, with their starts."""
    samples, began = 0, time.perf_counter()
    while not samples or time.perf_counter() - began < seconds:
        samples += sum(len(next(leaves(batch))[1]) for batch in loader)
    return samples / (time.perf_counter() - began)


def with_workers(mine: DataLoader, workers: int, *, persistent: bool) -> DataLoader:
    return DataLoader(
        mine.dataset,
        mine.batch_size,
        shuffle=not isinstance(mine.dataset, IterableDataset),
        num_workers=workers,
        collate_fn=mine.collate_fn,
        drop_last=mine.drop_last,
        persistent_workers=persistent and workers > 0,
    )


def first_epoch_rate(best: speedtune.Best, cache: Cache) -> float:
    """The call cache outlives a loader, so it is emptied first."""
    if held := [each.name for each in cache.entries() if not cache.remove(each.name)]:
        sys.exit(f"The cache cannot be emptied, since {', '.join(held)} is in use.")
    with best.loader() as loader:
        return rate(loader, 0)


def by_path(mine: DataLoader, root: Path) -> tuple[Path, dict[str, Any]]:
    return root / "shards", {"transform": caption_transform(), "batch_size": mine.batch_size}


def compare(name: str, mine: DataLoader, home: Path, arguments: argparse.Namespace) -> list[str]:
    """Prints its row, and gives the targets that it missed."""
    search = {"libraries": BASE, "trials": arguments.trials, "cutoff": 1, "seed": 0}
    targets = WITH_NO_DECODED_COPY if arguments.no_decoded else TARGETS
    if arguments.no_decoded:
        (space := home / "space.toml").write_text('layouts = ["source", "encoded"]')
        search["space"] = space
    began = time.perf_counter()
    data, keywords = by_path(mine, arguments.work) if arguments.by_path else (mine, {})
    best = speedtune.tune(data, **keywords, **search, storage=home / "db", cache_dir=home)
    tuning, began = time.perf_counter() - began, time.perf_counter()
    with best.loader() as ours:
        opening = time.perf_counter() - began
        rate(ours, 0)
        plain = max((with_workers(mine, count, persistent=True) for count in WORKERS), key=partial(rate, seconds=1))
        runs = {"ours": partial(rate, ours, arguments.seconds), "plain": partial(rate, plain, arguments.seconds)}
        rates = alternate(runs, arguments.rounds)
        disk = best._record.copy_bytes + sum(each.size for each in Cache(home).entries() if "calls-" in each.name)
    gain, shown = ratio(rates["ours"], rates["plain"])
    missed = [f"{name}: {shown}, under {targets[name]}x"] if gain < targets.get(name, 0) else []
    if all(one < other for one, other in zip(rates["ours"], rates["plain"], strict=True)):
        missed.append(f"{name}: slower than the plain loader in every round")
    first = f"a copy, made in {best._record.copy_seconds:.1f} s" if best._record.copy else "nothing is kept"
    if "reuse" in best.config.options:
        fresh = partial(with_workers, mine, plain.num_workers, persistent=False)
        firsts = alternate(
            {"ours": partial(first_epoch_rate, best, Cache(home)), "plain": lambda: rate(fresh(), 0)}, arguments.rounds
        )
        cost, first = ratio(firsts["plain"], firsts["ours"])
        missed += [f"{name}: its first epoch took {first}"] * (cost > MOST_FOR_THE_FIRST_EPOCH)
    figures = f"{statistics.median(rates['plain']):,.0f}", shown, f"{best.speedup:.1f}x", first, f"{opening:.1f} s"
    row(name, best.config, *figures, f"{disk / 1e6:,.0f} MB", f"{tuning:.0f} s")
    return missed


def main() -> int:
    warnings.filterwarnings("ignore", "This DataLoader will create")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="RECIPE", help=f"by default all: {', '.join(RECIPES)}")
    parser.add_argument("--photos", type=Path, required=True, help="a folder of JPEG photos")
    parser.add_argument("--cifar10", type=Path, required=True, help="CIFAR-10's test images in class folders")
    parser.add_argument("--work", type=Path, required=True, help="where the recipes' data is made, once")
    parser.add_argument("--no-decoded", action="store_true", help="allow no decoded copy")
    parser.add_argument("--by-path", action="store_true", help="only caption_shards, given as a folder of shards")
    parser.add_argument("--trials", type=int, default=6)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2.0, help="the least length of each run")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - RECIPES.keys():
        parser.error(f"there is no recipe named {', '.join(unknown)}")
    write_all(arguments.work, arguments.photos)
    row("Recipe", "Winner", "Plain, samples/s", "Gain", "Reported", "First epoch", "Opening", "Disk", "Tuning")
    missed = []
    for name in ["caption_shards"] if arguments.by_path else arguments.names or RECIPES:
        with tempfile.TemporaryDirectory() as home:
            missed += compare(name, RECIPES[name](Data(arguments.work, arguments.cifar10)), Path(home), arguments)
    print("\n".join(f"Missed: {line}" for line in missed) or "All targets met.")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
