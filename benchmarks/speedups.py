"""What tune(ImageFolder(root, transform)) gains over the fastest per-sample DataLoader at the same batch size."""

import argparse
import statistics
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import torch
import torchvision
from common import Step, Workload, alternate, files_of, parse_workloads, rate, ratio, row
from torch.utils.data import DataLoader

import speedtune

BASE = ["torch", "torchdata", "webdataset"]
TARGETS = {
    ("cifar10", "torch alone"): 25.0,
    ("cifar10", "Base install"): 28.0,
    ("cifar10", "All libraries"): 50.0,
    ("photos", "Base install"): 5.8,
    ("photos", "All libraries"): 14.0,
}
BASE_SHARE = 0.9
"""Of the gain of all libraries together, what the base install must reach."""
WORKERS = (0, 1, 2, 4)


def resnet18_step() -> Step:
    model = torchvision.models.resnet18(num_classes=10)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)

    def step(batch: list[torch.Tensor]) -> None:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(batch[0]), batch[1]).backward()
        optimizer.step()

    return step


def tune_all(workload: Workload, home: Path) -> dict[str, speedtune.Best]:
    (home / "no-decoded.toml").write_text('layouts = ["source", "encoded"]')
    searches = {
        "torch alone": {"libraries": ["torch"], "trials": 10},
        "Base install": {"libraries": BASE, "trials": 14},
        "All libraries": {"trials": 24},
        "No decoded copy": {"space": home / "no-decoded.toml", "trials": 16},
    }
    common = {"batch_size": workload.batch_size, "cutoff": 1, "seed": 0, "storage": home / "store.db"}
    return {name: speedtune.tune(workload.dataset(), **common, **search) for name, search in searches.items()}


def compare(workload: Workload, arguments: argparse.Namespace) -> list[str]:
    """Prints the table, and gives the targets that were missed."""
    with tempfile.TemporaryDirectory() as home:
        winners = tune_all(workload, Path(home))
    ours = {name: best.loader() for name, best in winners.items()}
    dataset = workload.dataset()
    plain = {
        f"DataLoader({count})": DataLoader(dataset, workload.batch_size, True, num_workers=count) for count in WORKERS
    }

    files = dict.fromkeys(plain, workload.root) | {name: files_of(loader, workload) for name, loader in ours.items()}

    def run(loaders: dict[str, object], step: Step | None, rounds: int) -> dict[str, list[float]]:
        runs = {name: partial(rate, loader, files[name], arguments.seconds, step) for name, loader in loaders.items()}
        return alternate(runs, rounds)

    def against_fastest(rates: dict[str, list[float]]) -> dict[str, tuple[float, str]]:
        fastest = max(plain.keys() & rates.keys(), key=lambda name: statistics.median(rates[name]))
        print(f"{workload.name}: the fastest is {fastest}, {statistics.median(rates[fastest]):,.0f} samples/s")
        return {name: ratio(rates[name], rates[fastest]) for name in ours}

    alone = run(plain | ours, None, arguments.rounds)
    # ResNet-18 is slow and wants the cores itself, so it gets only two worker counts.
    frugal = {name: loader for name, loader in plain.items() if loader.num_workers in (0, 2)}
    columns = [
        against_fastest(alone),
        against_fastest(run(plain | ours, lambda batch: time.sleep(0.01), 3)),
        against_fastest(run(frugal | ours, resnet18_step(), 3)),
    ]
    row(workload.name, "Winner", "Disk", "samples/s", "Reported", "Loader alone", "10 ms step", "ResNet-18")
    for name, best in winners.items():
        figures = f"{statistics.median(alone[name]):,.0f}", f"{best.samples_per_second:,.0f}"
        row(
            name,
            best.config,
            f"{best._record.copy_bytes / 1e6:,.0f} MB",
            *figures,
            *(each[name][1] for each in columns),
        )
        ours[name].close()
    share, shown = ratio(alone["Base install"], alone["All libraries"])
    print("The base install against all libraries:", shown, flush=True)
    missed = [
        f"{workload.name}, {name}: {columns[0][name][1]}, under {target:g}x"
        for (which, name), target in TARGETS.items()
        if which == workload.name and columns[0][name][0] < target
    ]
    if share < BASE_SHARE:
        missed.append(f"{workload.name}: the base install reached {share:.0%} of all libraries, under {BASE_SHARE:.0%}")
    if all(full < base for full, base in zip(alone["All libraries"], alone["Base install"], strict=True)):
        missed.append(f"{workload.name}: all libraries did worse than the base install in every round")
    return missed


def main() -> int:
    warnings.filterwarnings("ignore", "This DataLoader will create")
    workloads, arguments = parse_workloads(__doc__)
    missed = [line for workload in workloads for line in compare(workload, arguments)]
    print("\n".join(f"Missed: {line}" for line in missed) or "All targets met.")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
