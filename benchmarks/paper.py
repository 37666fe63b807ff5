"""`speedtune compare --preset paper`, scaled down for two cores, and its figures as tables.

The remote run reads from a MinIO server behind 17 ms of round trip. There is no target.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from operator import itemgetter
from pathlib import Path
from typing import Any

from common import row
from remote import BUCKET, places, servers

from speedtune.report.grid_results import PLAIN

Row = dict[str, Any]

COMPARE = [sys.executable, "-m", "speedtune", "compare", "--preset", "paper", "--remote", BUCKET, "--json"]
LIBRARIES = "torch,torchdata,webdataset,deeplake,ffcv,dali,squirrel"
"""LitData, SPDL and TensorStore are not in the paper, and would add half to the trials."""
CHANGES: dict[str, tuple[str, Any, Any]] = {
    "Largest batch": ("batch_size", max, min),
    "2 workers over 1": ("num_workers", 2, 1),
    "2 workers over 0": ("num_workers", 2, 0),
    "Filtered": ("run", "filtered", "plain"),
    "Two ranks": ("run", "2-rank", "plain"),
    "Remote": ("run", "remote", "plain"),
}
"""What differs between the two sides of each column."""


def comparisons(arguments: argparse.Namespace) -> dict[str, list[str]]:
    cifar10 = ["--dataset", "cifar10", "--data-dir", arguments.cifar10]
    return {
        "cifar10": [*cifar10, "--model", "none"],
        "random": ["--dataset", "random", "--model", "none", "--batch-size", "16"],
        "coco": ["--dataset", arguments.coco, "--model", "none", "--runs", "plain,filtered"],
        "cifar10-resnet18": [*cifar10, "--batch-size", "16", "--num-workers", "2"],
    }


def change(rows: list[Row], key: str, new: Any, old: Any) -> str:
    """The median ratio over the pairs of settings that differ only in `key`."""
    rows = [each for each in rows if key == "run" or each["run"] == "plain"]
    new, old = (side(each[key] for each in rows) if callable(side) else side for side in (new, old))
    rest = itemgetter(*({"batch_size", "num_workers"} - {key}))
    these, those = (
        {rest(each): each["samples_per_second"] for each in rows if each[key] == side} for side in (new, old)
    )
    ratios = [these[setting] / those[setting] for setting in these.keys() & those.keys()]
    return f"{statistics.median(ratios):.2f}" if ratios and new != old else ""


def table(title: str, rows: list[Row]) -> None:
    libraries: dict[str, list[Row]] = {}
    for each in rows:  # the fastest of the plain run come first
        name = PLAIN if each["options"].get("transform") == "sample" else each["library"]
        if each["run"] == "plain" or name in libraries:  # a filter may leave images of one size, which more can serve
            libraries.setdefault(name, []).append(each)
    print(f"\n{title}\n")
    row("Library", "Best", *CHANGES, "First batch", "Filtered")
    for library, own in libraries.items():
        starts = ([each["first_batch_seconds"] for each in own if each["run"] == run] for run in ("plain", "filtered"))
        row(
            library,
            f"{own[0]['samples_per_second']:,.0f}",
            *(change(own, *sides) for sides in CHANGES.values()),
            *(f"{1000 * statistics.median(seconds):.0f} ms" if seconds else "" for seconds in starts),
        )


def show(name: str, result: dict[str, Any]) -> None:
    parts: dict[str, list[Row]] = {}
    for each in result["rows"]:
        run, _, step = each["run"].partition(", ")
        parts.setdefault(step or "the loader alone", []).append(each | {"run": run})
    for part, rows in parts.items():
        table(f"{name}, {part}", rows)
    spreads = [
        (max(each["repeats"]) - min(each["repeats"])) / 2 / each["samples_per_second"] for each in result["rows"]
    ]
    print(f"\nHalf the range of a setting's repeats: {statistics.median(spreads):.0%} at the median.\n")
    for each in result["formats"]:
        row(
            each["name"], f"{each['bytes'] / 1e6:.1f} MB", f"{each['samples'] / each['seconds']:,.0f} samples/s written"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar10", required=True, help="CIFAR-10's training images in class folders")
    parser.add_argument("--coco", required=True, help="a COCO annotation file")
    parser.add_argument("--output", type=Path, required=True, help="a folder for the store and results; it resumes")
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    with places() as ports:
        environment = os.environ | servers.aws_variables(ports["17 ms"]) | {"SPEEDTUNE_HOME": str(arguments.output)}
        for name, flags in comparisons(arguments).items():
            if not (kept := arguments.output / f"{name}.json").exists():
                kept.write_bytes(subprocess.check_output([*COMPARE, "--libraries", LIBRARIES, *flags], env=environment))
            show(name, json.loads(kept.read_text()))


if __name__ == "__main__":
    main()
