"""The Deep Lake paper's experiment: write raw 1024x1024x3 arrays into each format. There is no target.

It runs `speedtune compare` on this file's `arrays`, once a round with an empty cache.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from PIL import Image

SIDE, PHOTOS = 1024, "RAW_ARRAYS_PHOTOS"


def enlarged(folder: str) -> torch.utils.data.TensorDataset:
    paths = sorted(path for path in Path(folder).rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))[:100]
    pixels = np.stack([Image.open(path).convert("RGB").resize((SIDE, SIDE)) for path in paths])
    return torch.utils.data.TensorDataset(torch.from_numpy(pixels).permute(0, 3, 1, 2), torch.arange(len(paths)))


arrays = enlarged(os.environ[PHOTOS]) if PHOTOS in os.environ else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", help="a folder of JPEG photos, of which 100 are used")
    parser.add_argument("--rounds", type=int, default=3)
    arguments, formats = parser.parse_args(), defaultdict(list)
    for _ in range(arguments.rounds):
        with tempfile.TemporaryDirectory() as home:
            (space := Path(home, "space.toml")).write_text('layouts = ["decoded"]')
            flags = ["--space", space, "--batch-size", "4", "--num-workers", "2", "--prefetch", "2", "--repeats", "1"]
            flags += ["--libraries", "torch,webdataset,deeplake,ffcv,squirrel,litdata,tensorstore", "--cutoff", "0.2"]
            command = [sys.executable, "-m", "speedtune", "compare", "--dataset", f"{__file__}:arrays", "--json"]
            variables = os.environ | {PHOTOS: arguments.photos, "SPEEDTUNE_HOME": home}
            for each in json.loads(subprocess.check_output([*command, *flags], env=variables))["formats"]:
                formats[each["name"]].append(each)
                print(each, file=sys.stderr, flush=True)
    print("| Format | Size | Arrays written a second | Range |")
    for name, rounds in formats.items():
        rates = [each["samples"] / each["seconds"] for each in rounds]
        size, middle = rounds[0]["bytes"] / 1e6, statistics.median(rates)
        print(f"| {name} | {size:.1f} MB | {middle:.0f} | {min(rates):.0f} to {max(rates):.0f} |")


if __name__ == "__main__":
    main()
