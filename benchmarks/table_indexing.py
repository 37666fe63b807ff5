"""The time and memory that indexing Parquet and shards takes, at one million rows and at ten million."""

import argparse
import io
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow.parquet
import webdataset
from common import row
from PIL import Image

COUNTS = (1_000_000, 10_000_000)
IN_A_FILE = 50_000
MOST_RATIO, MOST_BYTES_A_ROW = 12.0, 100.0

# In a process of its own, since the peak of memory cannot be reset.
MEASURE = """
import resource, sys, time, torch
from speedtune.cache.store import Cache
from speedtune.sources.resolve import open_source
began = time.perf_counter()
source = open_source(sys.argv[1], Cache(sys.argv[2]))
source.identity(), source.digest()
print(len(source), time.perf_counter() - began, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


def write_one(path: Path) -> None:
    """Tiny images with captions."""
    Image.new("RGB", (8, 8)).save(image := io.BytesIO(), "PNG")
    captions = [f"a photo of thing {number}" for number in np.random.default_rng(0).integers(10**9, size=IN_A_FILE)]
    if path.suffix == ".parquet":
        table = pyarrow.table({"image": [image.getvalue()] * IN_A_FILE, "caption": captions})
        return pyarrow.parquet.write_table(table, path, row_group_size=10_000)
    with path.open("wb") as file, webdataset.TarWriter(file, mtime=0) as shard:
        for number, caption in enumerate(captions):
            shard.write({"__key__": f"{number:09}", "png": image.getvalue(), "txt": caption})


def measure(one: Path, count: int) -> tuple[float, float]:
    """Of links to that file."""
    with tempfile.TemporaryDirectory(dir=one.parent) as folder:
        (root := Path(folder, "data")).mkdir()
        for number in range(count // IN_A_FILE):
            os.link(one, root / f"{number:05}{one.suffix}")
        words = subprocess.check_output([sys.executable, "-c", MEASURE, root, f"{folder}/cache"]).split()
    assert int(words[0]) == count
    return float(words[1]), float(words[2])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=["parquet", "tar"])
    missed = False
    row("Format", *(f"{count:,} rows" for count in COUNTS), "Ratio", "More memory for each further row")
    for ending in parser.parse_args().formats:
        with tempfile.TemporaryDirectory() as folder:
            write_one(one := Path(folder, f"one.{ending}"))
            small, large = (measure(one, count) for count in COUNTS)
        ratio, each = large[0] / small[0], (large[1] - small[1]) / (COUNTS[1] - COUNTS[0])
        row(ending, f"{small[0]:.1f} s", f"{large[0]:.0f} s", f"{ratio:.1f}", f"{each:.0f} bytes")
        missed |= ratio > MOST_RATIO or each > MOST_BYTES_A_ROW
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
