"""What `speedtune run` gains over a whole first run of each recipe, from an empty cache and store."""

import argparse
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from common import row
from recipe_data import write_all
from recipe_loaders import RECIPES, Data
from recipes import BASE

import speedtune
from speedtune.engines.registry import load_engine

STEP = 0.01
LEAST_MEAN, LEAST_GAIN, MOST_BEHIND_TUNE = 2.5, 0.97, 1.15
SLOW_STEP, BOUND_SECONDS, MOST_AT_FIRST, MOST_SETTLED = 0.25, 120, 1.03, 1.01
JOB = Path(__file__).with_name("recipe_job.py")


class Run(NamedTuple):
    seconds: float
    """Of the whole process, with its imports and its exit."""
    epochs: list[float]

    def stretched(self, epochs: int) -> float:
        """The seconds that it would take with this many epochs."""
        return self.seconds + (epochs - len(self.epochs)) * statistics.fmean(self.epochs[1:])


def run(name: str, epochs: int, arguments: argparse.Namespace, *, tuned: bool, step: float = STEP) -> Run:
    job = [JOB, name, "--cifar10", arguments.cifar10, "--work", arguments.work, "--epochs", epochs, "--step", step]
    command = [sys.executable, *(["-m", "speedtune", "run"] if tuned else []), *map(str, job)]
    with tempfile.TemporaryDirectory() as home:
        began = time.perf_counter()
        printed = subprocess.check_output(command, env={**os.environ, "SPEEDTUNE_HOME": home})
        return Run(time.perf_counter() - began, list(map(float, printed.split())))


def epoch_with_tune(name: str, arguments: argparse.Namespace) -> float:
    with tempfile.TemporaryDirectory() as home:
        mine = RECIPES[name](Data(arguments.work, arguments.cifar10))
        places = {"storage": f"{home}/db", "cache_dir": home}
        epochs = []
        with speedtune.tune(mine, step_time=STEP, libraries=BASE, trials=6, cutoff=1, **places).loader() as loader:
            for _ in range(4):
                began = time.perf_counter()
                for _ in loader:
                    time.sleep(STEP)
                epochs.append(time.perf_counter() - began)
    return statistics.median(epochs[1:])


def compare(name: str, arguments: argparse.Namespace) -> tuple[float, list[str]]:
    """Prints its row, and gives its gain and the targets that it missed."""
    before = run(name, 3, arguments, tuned=False)
    epochs = round(arguments.seconds / statistics.fmean(before.epochs))
    ours = run(name, epochs, arguments, tuned=True)
    after = run(name, 3 if arguments.short_stock else epochs, arguments, tuned=False)
    stock = (
        statistics.fmean(each.stretched(epochs) for each in (before, after)) if arguments.short_stock else after.seconds
    )
    gain, last = stock / ours.seconds, statistics.median(ours.epochs[-3:])
    missed = [f"{name}: {gain:.2f}x"] * (gain < LEAST_GAIN)
    reached = "not run"
    if not arguments.no_tune:
        behind = last / epoch_with_tune(name, arguments)
        reached = f"{behind:.2f}x"
        missed += [f"{name}: its last epochs take {reached} those of tune()"] * (behind > MOST_BEHIND_TUNE)
    each = statistics.median(before.epochs + after.epochs)
    row(name, epochs, f"{stock:.0f} s", f"{ours.seconds:.0f} s", f"{gain:.2f}x", f"{each / last:.1f}x", reached)
    return gain, missed


def with_a_slow_step(arguments: argparse.Namespace) -> list[str]:
    name = "imagenet_basic"
    epochs = math.ceil(BOUND_SECONDS / SLOW_STEP / len(RECIPES[name](Data(arguments.work, arguments.cifar10))))
    stock, ours = (run(name, epochs, arguments, tuned=tuned, step=SLOW_STEP) for tuned in (False, True))
    whole, settled = ours.seconds / stock.seconds, sum(ours.epochs[epochs // 2 :]) / sum(stock.epochs[epochs // 2 :])
    print(
        f"With a step of {SLOW_STEP} s, {stock.seconds:.0f} s take {whole:.3f}x, and their second half {settled:.3f}x."
    )
    return ["the cost to a job that does not wait"] * (whole > MOST_AT_FIRST or settled > MOST_SETTLED)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="RECIPE", help="or slow_step; by default all")
    parser.add_argument("--photos", type=Path, required=True, help="a folder of JPEG photos")
    parser.add_argument("--cifar10", type=Path, required=True, help="CIFAR-10's test images in class folders")
    parser.add_argument("--work", type=Path, required=True, help="where the recipes' data is made, once")
    parser.add_argument("--seconds", type=float, default=180.0, help="of each recipe's epochs without speedtune")
    parser.add_argument("--short-stock", action="store_true", help="time three stock epochs before and after, not all")
    parser.add_argument("--no-tune", action="store_true", help="leave out the comparison with tune()")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - {*RECIPES, "slow_step"}:
        parser.error(f"there is no recipe named {', '.join(unknown)}")
    write_all(arguments.work, arguments.photos)
    load_engine("compiled")  # once after an install
    row("Recipe", "Epochs", "Stock", "speedtune run", "Gain", "Last epochs", "Their time over tune()'s")
    names = arguments.names or [*RECIPES, "slow_step"]
    results = [compare(name, arguments) for name in names if name in RECIPES]
    missed = [line for _, lines in results for line in lines]
    if results:
        print(f"Geometric mean: {(mean := statistics.geometric_mean(gain for gain, _ in results)):.2f}x")
        missed += [f"the mean is under {LEAST_MEAN}x"] * (mean < LEAST_MEAN)
    missed += with_a_slow_step(arguments) if "slow_step" in names else []
    print("\n".join(f"Missed: {line}" for line in missed) or "All targets met.")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
