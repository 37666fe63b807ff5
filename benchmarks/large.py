"""The time and disk that tuning takes at CIFAR-10's count, and at ten times that."""

import argparse
import os
import sys
import tempfile
import threading
import time
from pathlib import Path

from common import Workload, row

import speedtune
from speedtune.cache.store import Cache
from speedtune.sources.resolve import open_source

TARGET = 1.25
"""The machine's own drift."""


def multiplied(root: Path, times: int, folder: Path) -> Path:
    for file in root.glob("*/*"):
        (folder / file.parent.name).mkdir(parents=True, exist_ok=True)
        for number in range(times):
            (folder / file.parent.name / f"{number}-{file.name}").symlink_to(file.resolve())
    return folder


def tune(root: Path, home: Path, trials: int) -> tuple[float, float]:
    """Prints a row, and gives the seconds less indexing, and the most bytes that were in the cache."""
    cache, done, peak = Cache(home), threading.Event(), 0

    def watch() -> None:
        nonlocal peak
        while not done.wait(1):
            peak = max(peak, sum(entry.size for entry in cache.entries()))

    transform = Workload("cifar10", root, 128).transform()
    threading.Thread(target=watch, daemon=True).start()
    began = time.perf_counter()
    places = {"storage": home / "store.db", "cache_dir": home}
    best = speedtune.tune(root, transform=transform, batch_size=128, trials=trials, cutoff=1, seed=0, **places)
    record, seconds = best._record, time.perf_counter() - began
    done.set()
    began = time.perf_counter()
    best.loader().close()
    prepared = time.perf_counter() - began - record.opened_in
    figures = f"{record.opened_in:.1f} s", f"{seconds - record.opened_in:.0f} s", f"{peak / 1e6:,.0f} MB"
    row(f"{len(open_source(root, cache)):,}", *figures, best.config, f"{prepared:.0f} s")
    return seconds - record.opened_in, peak


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="CIFAR-10's training images in class folders")
    parser.add_argument("--trials", type=int, default=9)
    arguments = parser.parse_args()
    row("Samples", "Indexing", "The rest of tuning", "Most disk", "Winner", "Then checking and converting all")
    with tempfile.TemporaryDirectory() as scratch:
        roots = [multiplied(arguments.root, times, Path(scratch, f"data{times}")) for times in (1, 10)]
        os.sync()
        small, large = (tune(root, root.with_suffix(".home"), arguments.trials) for root in roots)
    ratios = [ten / one for one, ten in zip(small, large, strict=True)]
    print(f"Ten times the data took {ratios[0]:.2f} times as long, and {ratios[1]:.2f} times the disk.")
    return int(max(ratios) > TARGET)


if __name__ == "__main__":
    sys.exit(main())
