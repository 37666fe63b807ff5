"""Train on one recipe with a simulated step. It knows nothing of speedtune, and prints each epoch's seconds."""

import argparse
import time
from pathlib import Path

from recipe_loaders import RECIPES, Data

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("name", choices=RECIPES)
parser.add_argument("--cifar10", type=Path, required=True)
parser.add_argument("--work", type=Path, required=True)
parser.add_argument("--epochs", type=int, required=True)
parser.add_argument("--step", type=float, default=0.01, help="seconds")
arguments = parser.parse_args()

loader = RECIPES[arguments.name](Data(arguments.work, arguments.cifar10))
for _ in range(arguments.epochs):
    began = time.perf_counter()
    for _ in loader:
        time.sleep(arguments.step)
    print(f"{time.perf_counter() - began:.4f}", flush=True)
