"""Train ResNet-18 and ResNet-50 on three recipes, each with its stock loader and with the tuned one.

It makes its own photos, and needs no network. "Busy" is the share of the time that the steps would take by themselves,
as timed on one batch that is already on the device. Before that, two unedited scripts run with Python and with
`speedtune run`: their batches must be equal, and speedtune's waiting is set against the GPU's own idle time.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gpu_recipes import CLASSES, RECIPES, training_step
from PIL import Image
from torch.utils.data import DataLoader

import speedtune
from speedtune.system.children import in_order
from speedtune.system.machine import usable_cores

ROUNDS = 2
JOB = Path(__file__).with_name("gpu_job.py")


def write_photo(root: Path, side: int, number: int) -> None:
    """Smooth colours with grain, which gives a JPEG of a photo's size."""
    rng, size = np.random.default_rng(number), (side * 20 // 9, side * 5 // 3)
    scene = np.asarray(
        Image.fromarray(rng.integers(0, 256, (12, 16, 3), np.uint8)).resize(size, Image.Resampling.BICUBIC)
    )
    (folder := root / str(number % CLASSES)).mkdir(parents=True, exist_ok=True)
    pixels = (scene + rng.integers(-20, 20, (*scene.shape[:2], 1), np.int16)).clip(0, 255).astype(np.uint8)
    Image.fromarray(pixels).save(folder / f"{number}.jpg", quality=92)


def rate(epoch: Iterable[Any], step: Callable[[Any], None], device: str, seconds: float) -> float:
    """Over whole epochs, so that starting workers counts as it does in a job."""
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    began, samples = time.perf_counter(), 0
    while not samples or time.perf_counter() - began < seconds:
        for batch in epoch:
            step(batch)
            samples += len(batch[0])
        wait()
    return samples / (time.perf_counter() - began)


def check(recipe: Callable[..., Any], root: Path, steps: dict[str, Any], given: argparse.Namespace) -> None:
    dataset, collate = recipe(root, given.side)
    options = {
        "num_workers": min(given.workers, usable_cores()),
        "collate_fn": collate,
        "pin_memory": given.device == "cuda",
    }
    stock = DataLoader(dataset, given.batch_size, shuffle=True, drop_last=True, **options)
    search = {"libraries": "torch", "trials": given.trials, "cutoff": given.seconds / 6, "timeout": given.timeout}
    best = speedtune.tune(stock, device=given.device, **search)
    print(f"{recipe.__name__}: {best.config}", flush=True)
    with best.loader() as tuned:
        resident = [[part.clone() for part in deque(tuned, 1)[0]]] * min(8, len(stock))  # after one whole epoch
        for name, step in steps.items():
            rate(resident[:2], step, given.device, 0)
            alone = rate(resident, step, given.device, given.seconds / 3)
            rounds = [
                [rate(each, step, given.device, given.seconds) for each in (stock, tuned)] for _ in range(given.rounds)
            ]
            before, after = np.mean(rounds, axis=0)
            print(
                f"  {name}: stock {before:,.0f} samples/s, busy {min(1, before / alone):.0%}; "
                f"tuned {after:,.0f} samples/s, busy {min(1, after / alone):.0%}; {after / before:.2f}x",
                flush=True,
            )


def unedited(name: str, root: Path, given: argparse.Namespace) -> bool:
    """Run a script both ways, and return whether its batches were the same."""
    sizes = [given.side, given.batch_size, max(1, min(given.workers, usable_cores())), given.rounds]
    job = list(map(str, [JOB, name, root, given.device, *sizes]))
    stock, ours = (
        json.loads(subprocess.check_output([sys.executable, *prefix, *job]))
        for prefix in ([], ["-m", "speedtune", "run"])
    )
    is_same, idle = stock["digest"] == ours["digest"], "unknown" if ours["idle"] is None else f"{ours['idle']:.0%}"
    print(
        f"{name}, unedited: batches {'identical' if is_same else 'DIFFER'}, {stock['seconds'] / ours['seconds']:.2f}x; "
        f"speedtune says waiting {ours['waiting']:.0%}, and the GPU says idle {idle}",
        flush=True,
    )
    return is_same


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with sizes too small to mean anything")
    given = parser.parse_args()
    real = {"device": "cuda", "count": 4096, "side": 224, "batch_size": 128, "trials": 8, "timeout": 60, "seconds": 2}
    small = {"device": "cpu", "count": 12, "side": 33, "batch_size": 12, "trials": 1, "timeout": 200, "seconds": 0.01}
    vars(given).update(
        small if given.rehearse else real, rounds=1 if given.rehearse else ROUNDS, workers=0 if given.rehearse else 8
    )
    if given.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device. To try it on the CPU, add --rehearse.")
    torch.backends.cudnn.benchmark = given.device == "cuda"
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(SPEEDTUNE_HOME=home, SPEEDTUNE_OFFLINE="1")
        root = Path(home, "photos")
        list(in_order(partial(write_photo, root, given.side), range(given.count), worth_it=not given.rehearse))
        steps = {name: training_step(name, given.device) for name in ("resnet18", "resnet50")}
        where = torch.cuda.get_device_name() if given.device == "cuda" else "A rehearsal on the CPU"
        print(f"{where}, {usable_cores()} cores, torch {torch.__version__}, batch {given.batch_size}", flush=True)
        subprocess.run([sys.executable, "-m", "speedtune.adapters.make_kit"], check=True)
        are_same = [unedited(name, root, given) for name in ("imagenet_basic", "own_dataset")]
        for recipe in RECIPES.values():
            check(recipe, root, steps, given)
    if not all(are_same):
        sys.exit("A script's batches differed under speedtune run.")


if __name__ == "__main__":
    main()
