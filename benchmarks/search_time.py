"""How long a search of 16 trials takes on each recipe, with the base libraries and all else at its default."""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

from common import row
from recipe_data import write_all
from recipe_loaders import RECIPES, Data
from recipes import BASE

import speedtune

TRIALS, MEDIAN_SECONDS = 16, 75.0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="RECIPE", help=f"by default all: {', '.join(RECIPES)}")
    parser.add_argument("--photos", type=Path, required=True, help="a folder of JPEG photos")
    parser.add_argument("--cifar10", type=Path, required=True, help="CIFAR-10's test images in class folders")
    parser.add_argument("--work", type=Path, required=True, help="where the recipes' data is made, once")
    arguments, times = parser.parse_args(), []
    write_all(arguments.work, arguments.photos)
    row("Recipe", "Seconds", "Of which loading", "Conversion and first starts", "Reported gain")
    for name in arguments.names or RECIPES:
        with tempfile.TemporaryDirectory() as home:
            mine, began = RECIPES[name](Data(arguments.work, arguments.cifar10)), time.perf_counter()
            best = speedtune.tune(mine, libraries=BASE, trials=TRIALS, seed=0, storage=f"{home}/db", cache_dir=home)
            times.append(time.perf_counter() - began)
        parts = (f"{best._record.timing[part]:.0f}" for part in ("loading", "setup"))
        row(name, f"{times[-1]:.0f}", *parts, f"{best.speedup:.1f}x")
    print(f"The median is {statistics.median(times):.0f} s; the target is {MEDIAN_SECONDS:.0f} s.")
    return int(statistics.median(times) > MEDIAN_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
