"""What `speedtune run` gains over a whole first run of each recipe, from an empty cache and store."""

import argparse
import json
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from common import row
from recipe_data import write_all
from recipe_loaders import RECIPES, Data

STEP = 0.01
IMAGE_RECIPES = (
    *("hugging_face_images", "csv_pillow", "imagenet_basic", "trivial_augment_mixup", "timm_rand_augment"),
    *("two_views", "cifar_auto_augment"),
)
LEAST_WHOLE, LEAST_LATE = 3.5, 5.5
"""These are targets for the geometric means over the image recipes."""
LEAST_GAIN = 0.97
MOST_ERRORS = {"Before": 0.05, "After": 0.05, "Saved": 0.15}
SLOW_STEP, SLOW_SECONDS, MOST_COST = 0.25, 120, 1.01
JOB = Path(__file__).with_name("recipe_job.py")


class Run(NamedTuple):
    seconds: float
    """The time of the whole process, with its imports and its exit."""
    epochs: list[float]
    hashes: list[str]
    said: str

    def claimed(self, row: str) -> float | None:
        """Return the figure in a row of the summary, in samples a second or in seconds."""
        found = re.search(rf"^  {row} +(?:about )?([\d,.]+) (min|h)?", self.said, re.MULTILINE)
        return float(found[1].replace(",", "")) * {"min": 60, "h": 3600, None: 1}[found[2]] if found else None

    def epochs_a_second(self) -> float:
        """Return the rate by the job's own clock in the stretch that "After" names, or 0 if that is not its end."""
        if not (found := re.search(r"in the last ([\d.]+) (s|min)", self.said)):
            return 0.0
        seconds = float(found[1]) * {"s": 1, "min": 60}[found[2]]
        ends = np.cumsum([0, *reversed(self.epochs)])
        return float(np.interp(seconds, ends, range(len(ends))) / min(seconds, ends[-1]))

    def stretched(self, epochs: int) -> float:
        """Return the seconds that it would take with this many epochs."""
        return self.seconds + (epochs - len(self.epochs)) * statistics.fmean(self.epochs[1:])


class Result(NamedTuple):
    name: str
    epochs: int
    stock: float
    ours: float
    late: float
    is_identical: bool
    first: float
    errors: list[float | None]
    """These compare the summary's Before, After and Saved with the job's own clock."""
    drift: float
    """The stock epochs after the run differ by this share from those before it, so smaller errors are not resolved."""

    @property
    def whole(self) -> float:
        return self.stock / self.ours


def run(name: str, epochs: int, arguments: argparse.Namespace, *, ours: bool, step: float = STEP) -> Run:
    job = [JOB, name, "--cifar10", arguments.cifar10, "--work", arguments.work, "--epochs", epochs, "--step", step]
    job += ["--pin-memory"] * arguments.pin_memory
    command = [sys.executable, *(["-m", "speedtune", "run"] if ours else []), *map(str, job)]
    with tempfile.TemporaryDirectory() as home:
        began = time.perf_counter()
        done = subprocess.run(command, env={**os.environ, "SPEEDTUNE_HOME": home}, text=True, capture_output=True)
        seconds, words = time.perf_counter() - began, done.stdout.split()
    if done.returncode:
        sys.exit(done.stderr)
    return Run(seconds, list(map(float, words[::2])), words[1::2], done.stderr)


def errors_of(ours: Run, stock: list[Run]) -> list[float | None]:
    """Return by how much the summary's figures differ from what the epochs took.

    The first stock epoch counts once, since it may hold the start of workers that then stay.
    """
    first = statistics.fmean(each.epochs[0] for each in stock)
    later = statistics.fmean(seconds for each in stock for seconds in each.epochs[1:])
    found = re.search(r": ([\d,]+) samples in", ours.said)
    samples = int(found[1].replace(",", "")) / len(ours.epochs) if found else 0
    true = samples / later, samples * ours.epochs_a_second(), first + later * (len(ours.epochs) - 1) - sum(ours.epochs)
    claimed = (
        ours.claimed("Before"),
        ours.claimed("After"),
        ours.claimed("Saved") or -(ours.claimed("Lost") or 0) or None,
    )
    return [each / right - 1 if each and right else None for each, right in zip(claimed, true, strict=True)]


def compare(name: str, arguments: argparse.Namespace) -> Result:
    before = run(name, 3, arguments, ours=False)
    epochs = max(4, round(arguments.seconds / statistics.fmean(before.epochs)))
    ours = run(name, epochs, arguments, ours=True)
    after = run(name, 3 if arguments.short_stock else epochs, arguments, ours=False)
    stock = statistics.fmean(each.stretched(epochs) for each in ((before, after) if arguments.short_stock else [after]))
    usual, last = (
        statistics.median(before.epochs + after.epochs),
        statistics.median(ours.epochs[-max(3, epochs // 4) :]),
    )
    first, late = statistics.fmean([before.epochs[0], after.epochs[0]]) / ours.epochs[0], usual / last
    is_identical = ours.hashes[: len(after.hashes)] == after.hashes
    result = Result(
        name,
        epochs,
        stock,
        ours.seconds,
        late,
        is_identical,
        first,
        errors_of(ours, [before, after]),
        statistics.fmean(after.epochs) / statistics.fmean(before.epochs) - 1,
    )
    errors = ", ".join("none" if each is None else f"{each:+.0%}" for each in result.errors)
    gains = f"{result.whole:.2f}x", f"{first:.1f}x", f"{late:.1f}x", errors, f"{result.drift:+.0%}"
    row(name, epochs, f"{stock:.0f} s", f"{ours.seconds:.0f} s", *gains, "yes" if result.is_identical else "NO")
    with (arguments.work / "unedited.jsonl").open("a") as saved:
        print(json.dumps({**result._asdict(), "pin_memory": arguments.pin_memory, "said": ours.said}), file=saved)
    return result


def missed_means(results: list[Result]) -> list[str]:
    images = [result for result in results if result.name in IMAGE_RECIPES]
    if len(images) < len(IMAGE_RECIPES):
        return []
    whole, late = (statistics.geometric_mean(getattr(each, name) for each in images) for name in ("whole", "late"))
    print(f"Geometric means of the image recipes: {whole:.2f}x over the whole run, {late:.2f}x in the last epochs.")
    return [f"{LEAST_WHOLE}x over the whole run"] * (whole < LEAST_WHOLE) + [f"{LEAST_LATE}x late"] * (
        late < LEAST_LATE
    )


def with_a_slow_step(arguments: argparse.Namespace) -> list[str]:
    name = "imagenet_basic"
    epochs = math.ceil(SLOW_SECONDS / SLOW_STEP / len(RECIPES[name](Data(arguments.work, arguments.cifar10))))
    stock, ours = (run(name, epochs, arguments, ours=ours, step=SLOW_STEP) for ours in (False, True))
    whole, training = ours.seconds / stock.seconds, sum(ours.epochs) / sum(stock.epochs)
    print(f"With a step of {SLOW_STEP} s, {stock.seconds:.0f} s take {whole:.3f}x, and their epochs {training:.3f}x.")
    return ["the cost to a job that does not wait"] * (whole > MOST_COST)


def prepare(description: str, names: list[str]) -> argparse.Namespace:
    """Parse the command line, make the data and the kernels, and print the table's head."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", metavar="JOB", default=names, help=f"by default all: {', '.join(names)}")
    parser.add_argument("--photos", type=Path, required=True, help="a folder of JPEG photos")
    if has_cifar10 := "cifar_auto_augment" in names:
        parser.add_argument("--cifar10", type=Path, required=True, help="CIFAR-10's test images in class folders")
    parser.add_argument("--work", type=Path, required=True, help="where the data is made once, and results are added")
    parser.add_argument("--seconds", type=float, default=180.0, help="of each job's epochs without speedtune")
    parser.add_argument("--short-stock", action="store_true", help="time three stock epochs before and after, not all")
    parser.add_argument("--pin-memory", action="store_true", help="with a stand-in, where there is no GPU")
    arguments = parser.parse_args(namespace=argparse.Namespace() if has_cifar10 else argparse.Namespace(cifar10="."))
    if unknown := set(arguments.names) - set(names):
        parser.error(f"there is no job named {', '.join(unknown)}")
    write_all(arguments.work, arguments.photos)
    subprocess.run([sys.executable, "-m", "speedtune.adapters.make_kit"], check=True)
    row("Job", "Epochs", "Stock", "speedtune run", "Gain", "First epoch", "Last epochs", "Errors", "Drift", "Identical")
    return arguments


def missed_in(results: list[Result]) -> list[str]:
    missed = [f"{result.name} differs" for result in results if not result.is_identical]
    for result in results:
        pairs = zip(MOST_ERRORS.items(), result.errors, strict=True)
        missed += [f"{result.name}'s {row}" for (row, most), error in pairs if abs(error or 0) > most]
    return missed + [f"{result.name} is slower" for result in results if result.whole < LEAST_GAIN]


def report(missed: list[str]) -> int:
    print("\n".join(f"Missed: {line}" for line in missed) or "All targets met.")
    return int(bool(missed))


def main() -> int:
    arguments = prepare(__doc__, [*RECIPES, "slow_step"])
    results = [compare(name, arguments) for name in arguments.names if name in RECIPES]
    costs = with_a_slow_step(arguments) if "slow_step" in arguments.names else []
    return report(missed_in(results) + missed_means(results) + costs)


if __name__ == "__main__":
    sys.exit(main())
