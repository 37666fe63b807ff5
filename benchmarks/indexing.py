"""The time and memory that indexing a folder takes, at 50,000 files and at 500,000."""

import io
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

COUNTS = (50_000, 500_000)
MOST_RATIO, MOST_GROWTH = 12.0, 200.0
ROUNDS = 3

# In a process of its own, since the peak of memory cannot be reset.
MEASURE = """
import resource, sys, time
from speedtune.cache.store import Cache
from speedtune.sources.resolve import open_source
began = time.perf_counter()
source = open_source(sys.argv[1], Cache(sys.argv[2]))
source.survey(Cache(sys.argv[2])), source.identity(), source.digest()
print(time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3)
"""


def write(root: Path, count: int) -> None:
    """Links to one small JPEG a class, with names as long as ImageNet's."""
    Image.new("RGB", (8, 8)).save(image := io.BytesIO(), "JPEG")
    for label in range(100):
        (folder := root / f"n{label:08}").mkdir(parents=True)
        (first := folder / f"n{label:08}_0.JPEG").write_bytes(image.getvalue())
        for number in range(1, count // 100):
            os.link(first, folder / f"n{label:08}_{number}.JPEG")


def measure(root: Path) -> list[float]:
    run = subprocess.run([sys.executable, "-c", MEASURE, root, f"{root}-cache"], capture_output=True, check=True)
    return [float(word) for word in run.stdout.split()]


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        roots = [Path(folder, str(count)) for count in COUNTS]
        for root, count in zip(roots, COUNTS, strict=True):
            write(root, count)
        first, *later = ([measure(root) for root in roots] for _ in range(1 + ROUNDS))
    missed = False
    print("| Run | 50,000 files | 500,000 files | Ratio of times | More memory |")
    for name, rounds in [("First, decoding every image", [first]), ("Later", later)]:
        ratio = statistics.median(large[0] / small[0] for small, large in rounds)
        growth = max(large[1] - small[1] for small, large in rounds)
        seconds = [statistics.median(each[place][0] for each in rounds) for place in (0, 1)]
        print(f"| {name} | {seconds[0]:.2f} s | {seconds[1]:.1f} s | {ratio:.1f} | {growth:.0f} MB |")
        missed |= ratio > MOST_RATIO or growth > MOST_GROWTH
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
