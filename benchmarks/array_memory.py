"""The memory that tuning adds, over the whole process tree, for a Dataset that holds a large array."""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import psutil
from common import row

LARGE, SMALL, TARGET = 1_000_000_000, 1_000_000, 1.3

JOB = """
import random, sys, numpy as np, torch, speedtune
class Rows(torch.utils.data.Dataset):
    def __init__(self, size):
        self.rows = np.ones((size // 16_000, 4000), np.float32)
    def __len__(self):
        return len(self.rows)
    def __getitem__(self, index):
        return np.fft.rfft(self.rows[index]).real[:100] + random.random()
loader = torch.utils.data.DataLoader(Rows(int(sys.argv[1])), 64, shuffle=True, num_workers=2)
speedtune.tune(loader, libraries="torch", trials=4, cutoff=0.5, storage=sys.argv[2] + "/db", cache_dir=sys.argv[2])
"""


def peak(size: int) -> int:
    """Proportional set size, in which a page that processes share counts once. Mapped files count."""
    with tempfile.TemporaryDirectory() as home, subprocess.Popen([sys.executable, "-c", JOB, str(size), home]) as job:
        most, caller = 0, psutil.Process(job.pid)
        while job.poll() is None:
            with suppress(psutil.Error):
                most = max(most, sum(each.memory_full_info().pss for each in [caller, *caller.children(True)]))
            time.sleep(0.1)
    if job.returncode:
        raise SystemExit("The job failed.")
    return most


def main() -> int:
    small, large = peak(SMALL), peak(LARGE)
    added = (large - small - LARGE) / LARGE
    row("With 1 MB", "With 1 GB", "Added beyond the array itself")
    row(f"{small / 1e9:.2f} GB", f"{large / 1e9:.2f} GB", f"{added:.2f} times the array")
    return int(added > TARGET)


if __name__ == "__main__":
    sys.exit(main())
