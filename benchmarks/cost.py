"""A whole study on CIFAR-10, against timing the same settings for one epoch each.

The epochs are not run: each is the samples over that trial's rate, and its first batch. Conversion and each library's
first start are needed either way, and count on both sides.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

from common import Workload, row

import speedtune
from speedtune.search.history import read_history
from speedtune.store.database import Store

TARGET = 10.0


def cheaper(folder: Path, model: str | None, trials: int) -> float:
    with tempfile.TemporaryDirectory() as home:
        os.environ["SPEEDTUNE_HOME"] = home
        dataset, began = Workload("cifar10", folder, 0).dataset(), time.perf_counter()
        record = speedtune.tune(dataset, model=model, trials=trials)._record
        seconds = time.perf_counter() - began
        measured = [entry.trial for entry in read_history(Store(None)).entries]
    shared = seconds - record.timing["search"] + record.timing["setup"]
    epochs = shared + sum(len(dataset) / trial.rate + trial.startup for trial in measured if trial.rate)
    row(model or "none", len(measured), f"{seconds:,.0f} s", f"{epochs:,.0f} s", f"{epochs / seconds:.1f}x")
    return epochs / seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="CIFAR-10's training images in class folders")
    parser.add_argument("--trials", type=int, default=50)
    parser.add_argument("--models", default="resnet18,none")
    arguments = parser.parse_args()
    row("Model", "Trials", "The study", "An epoch of each", "Cheaper by")
    ratios = {
        name: cheaper(arguments.folder, None if name == "none" else name, arguments.trials)
        for name in arguments.models.split(",")
    }
    return int(any(ratio < TARGET for name, ratio in ratios.items() if name != "none"))


if __name__ == "__main__":
    sys.exit(main())
