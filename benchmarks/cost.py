"""A whole study on CIFAR-10: its overhead, and its cost against timing the same settings for one epoch each.

The epochs are not run: each is the samples over that trial's rate, and its first batch. Indexing, conversion and each
library's first start are needed either way, and count on both sides.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

from common import row

import speedtune
from speedtune.search.history import read_history
from speedtune.store.database import Store

CHEAPER, OVERHEAD = 10.0, 0.15


def meets_the_targets(model: str | None, arguments: argparse.Namespace) -> bool:
    with tempfile.TemporaryDirectory() as home:
        os.environ["SPEEDTUNE_HOME"] = home
        search, began = {"trials": arguments.trials, "storage": arguments.storage, "fresh": True}, time.perf_counter()
        record = speedtune.tune("cifar10", data_dir=arguments.folder, model=model, **search)._record
        seconds = time.perf_counter() - began
        trials = [entry.trial for entry in read_history(Store(arguments.storage)).entries]
    searching = record.timing["search"] - record.timing["setup"]
    overhead = 1 - record.timing["loading"] / searching
    epochs = seconds - searching + sum(record.epoch_samples / each.rate + each.startup for each in trials if each.rate)
    times = f"{seconds:,.0f} s", f"{epochs:,.0f} s"
    row(model or "none", len(trials), *times, f"{epochs / seconds:.1f}x", f"{overhead:.1%}")
    return overhead <= OVERHEAD and (model is None or epochs / seconds >= CHEAPER)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="CIFAR-10's training images in class folders")
    parser.add_argument("--trials", type=int, default=50)
    parser.add_argument("--models", default="resnet18,none")
    parser.add_argument("--storage", help="to keep the studies")
    arguments = parser.parse_args()
    row("Model", "Trials", "The study", "An epoch of each", "Cheaper by", "Overhead")
    met = [meets_the_targets(None if name == "none" else name, arguments) for name in arguments.models.split(",")]
    print("All targets met." if all(met) else f"Missed {CHEAPER:g} times cheaper, or {OVERHEAD:.0%} overhead.")
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
