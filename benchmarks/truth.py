"""The reported samples/s against a long run of best.loader() across epoch ends, and the search's overhead."""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from common import Workload, files_of, rate, row

import speedtune

ERROR, OVERHEAD = 0.10, 0.15
STEP = 0.01
SHORT = {"libraries": "torch,torchdata", "trials": 6}


def overhead(best: speedtune.Best) -> float:
    timing = best._record.timing
    return 1 - timing["loading"] / (timing["search"] - timing["setup"])


def error(workload: Workload, best: speedtune.Best, step_time: float | None, seconds: float) -> float:
    with best.loader() as loader:
        step = step_time and (lambda batch: time.sleep(step_time))
        long_run = rate(loader, files_of(loader, workload), seconds, step)
        epochs = long_run * seconds / len(loader.dataset)
    off = best.samples_per_second / long_run - 1
    figures = f"{best.samples_per_second:,.0f}", f"{long_run:,.0f}", f"{epochs:.0f}", f"{off:+.1%}"
    row(workload.name, step_time or "none", best.config, *figures, f"{overhead(best):.1%}")
    return off


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar10", type=Path, required=True, help="CIFAR-10's training images in class folders")
    parser.add_argument("--photos", type=Path, required=True, help="photos of mixed sizes in class folders")
    parser.add_argument("--seconds", type=float, default=60.0)
    arguments = parser.parse_args()
    cifar10, photos = Workload("cifar10", arguments.cifar10, 128), Workload("photos", arguments.photos, 32)
    row("Workload", "Step", "Winner", "Reported", "Long run", "Epochs", "Error", "Overhead")
    with tempfile.TemporaryDirectory() as home:
        os.environ.setdefault("SPEEDTUNE_HOME", home)
        default = speedtune.tune(cifar10.dataset(), fresh=True)
        errors = [error(cifar10, default, None, arguments.seconds)]
        for workload, step in [(cifar10, None), (cifar10, STEP), (photos, None), (photos, STEP)]:
            best = speedtune.tune(
                workload.dataset(), batch_size=workload.batch_size, step_time=step, fresh=True, **SHORT
            )
            errors.append(error(workload, best, step, arguments.seconds))
    middle = statistics.median(map(abs, errors))
    print(f"The median error is {middle:.1%}; the target is {ERROR:.0%}.")
    print(f"The default search's overhead is {overhead(default):.1%}; the target is {OVERHEAD:.0%}.")
    return int(middle > ERROR or overhead(default) > OVERHEAD)


if __name__ == "__main__":
    sys.exit(main())
