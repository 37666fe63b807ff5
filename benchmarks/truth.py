"""The reported samples/s against a long run of best.loader() across epoch ends."""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from common import Workload, files_of, rate, row

import speedtune

TARGET = 0.10
STEP = 0.01
BASE = "torch,torchdata"


def error(workload: Workload, best: speedtune.Best, step_time: float | None, seconds: float) -> float:
    with best.loader() as loader:
        step = step_time and (lambda batch: time.sleep(step_time))
        long_run = rate(loader, files_of(loader, workload), seconds, step)
        epochs = long_run * seconds / len(loader.dataset)
    off = best.samples_per_second / long_run - 1
    figures = f"{best.samples_per_second:,.0f}", f"{long_run:,.0f}", f"{epochs:.0f}", f"{off:+.1%}"
    row(workload.name, step_time or "none", best.config, *figures)
    return off


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar10", type=Path, required=True, help="CIFAR-10's training images in class folders")
    parser.add_argument("--photos", type=Path, required=True, help="photos of mixed sizes in class folders")
    parser.add_argument("--seconds", type=float, default=60.0)
    arguments = parser.parse_args()
    cifar10, photos = Workload("cifar10", arguments.cifar10, 128), Workload("photos", arguments.photos, 32)
    row("Workload", "Step", "Winner", "Reported", "Long run", "Epochs", "Error")
    cases = [(cifar10, None, "ffcv"), (cifar10, STEP, BASE), (photos, None, BASE), (photos, STEP, BASE)]
    errors = []
    with tempfile.TemporaryDirectory() as home:
        os.environ["SPEEDTUNE_HOME"] = home
        for workload, step, libraries in cases:
            search = {"batch_size": workload.batch_size, "libraries": libraries, "trials": 4}
            best = speedtune.tune(workload.dataset(), step_time=step, **search)
            errors.append(error(workload, best, step, arguments.seconds))
    middle = statistics.median(map(abs, errors))
    print(f"The median error is {middle:.1%}; the target is {TARGET:.0%}.")
    return int(middle > TARGET)


if __name__ == "__main__":
    sys.exit(main())
