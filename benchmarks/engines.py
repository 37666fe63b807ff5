"""The kernels alone: their time an image, how they scale in threads, and how soon a new process has its first batch."""

import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
from common import Workload, alternate, parse_workloads, ratio, row
from PIL import Image

from speedtune.engines import kit
from speedtune.engines.draws import Draws
from speedtune.pipeline.reading import read_pipeline
from speedtune.pipeline.rendering import render, sizes_of
from speedtune.samples.transfer import new_tensor
from speedtune.system.seeding import torch_generator

FIRST_BATCH_SECONDS, TWO_THREADS = 2.0, 1.5
BATCHES = 8

FIRST_BATCH = """
import sys, time, torch, torchvision, speedtune
from pathlib import Path
from common import Workload
workload = Workload(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
dataset = workload.dataset()
began = time.perf_counter()
config = speedtune.Config(
    library="torch", layout="decoded", batch_size=workload.batch_size, num_workers=2, options={"engine": sys.argv[4]}
)
with speedtune.make_loader(dataset, config) as loader:
    next(iter(loader))
    print(time.perf_counter() - began)
"""


def decoded_batches(workload: Workload) -> list[np.ndarray | list[np.ndarray]]:
    """As a decoded copy gives them: one array where the images are of one size."""
    dataset = workload.dataset()
    chosen = np.random.default_rng(0).permutation(len(dataset))[: BATCHES * workload.batch_size]
    batches = [[np.array(dataset.loader(dataset.imgs[i][0])) for i in part] for part in np.split(chosen, BATCHES)]
    return [np.stack(batch) if len({image.shape for image in batch}) == 1 else batch for batch in batches]


def rate(name: str, workload: Workload, batches: list, threads: int, seconds: float) -> float:
    """Images a second, from decoded pixels to a normalised batch."""
    loaded, stage = kit.load(), read_pipeline(transform := workload.transform(), "pil").first
    table = stage.table(3)

    def make(images: list[np.ndarray], seed: int) -> object:
        if name == "python":
            return torch.stack([transform(Image.fromarray(image)) for image in images])
        program = stage.program(sizes_of(images), Draws(loaded, torch_generator(seed)))
        return render(loaded, images, program, table, new_tensor, True)

    def work(_: int) -> float:
        done, began = 0, time.perf_counter()
        while time.perf_counter() - began < seconds:
            make(batches[done % BATCHES], done)
            done += 1
        return done * workload.batch_size / (time.perf_counter() - began)

    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(work, range(threads)))


def first_batch(name: str, workload: Workload) -> float:
    arguments = workload.name, workload.root.resolve(), workload.batch_size, name
    command = [sys.executable, "-c", FIRST_BATCH, *map(str, arguments)]
    return float(subprocess.run(command, cwd=sys.path[0], stdout=subprocess.PIPE, check=True).stdout)


def main() -> int:
    torch.set_num_threads(1)  # as in a worker
    workloads, arguments = parse_workloads(__doc__)
    names, missed = ("compiled",), []
    row("Workload", "Engine", "Time an image", "Against the user's objects", "Two threads", "First batch")
    for workload in workloads:
        batches = decoded_batches(workload)
        sides = [("python", 1), *((name, threads) for name in names for threads in (1, 2))]
        runs = {f"{name} {n}": partial(rate, name, workload, batches, n, arguments.seconds / 2) for name, n in sides}
        rates = alternate(runs, arguments.rounds)
        first_batch("compiled", workload)  # writes the copy, and compiles
        starts = alternate({name: partial(first_batch, name, workload) for name in names}, arguments.rounds)
        for name in names:
            one, start = rates[f"{name} 1"], statistics.median(starts[name])
            scaling = ratio(rates[f"{name} 2"], one)
            each = f"{1e6 / statistics.median(one):.1f} µs"
            row(workload.name, name, each, ratio(one, rates["python 1"])[1], scaling[1], f"{start:.2f} s")
            if name == "compiled" and start > FIRST_BATCH_SECONDS:
                missed.append(f"{workload.name}: the first batch took over {FIRST_BATCH_SECONDS:g} s")
            if name == "compiled" and scaling[0] < TWO_THREADS:
                missed.append(f"{workload.name}: two threads gave under {TWO_THREADS:g}x")
    print("\n".join(f"Missed: {line}" for line in missed) or "All targets met.")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
