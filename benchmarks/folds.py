"""What five folds of a folder cost in searches, seconds and disk, and how soon `speedtune profile` answers."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import Workload, row
from torch.utils.data import Subset

import speedtune
from speedtune.cache.store import Cache

FOLDS, CHECK_SECONDS, PROFILE_SECONDS = 5, 20.0, 15.0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="photos of mixed sizes in class folders")
    parser.add_argument("--trials", type=int, default=12)
    arguments, times = parser.parse_args(), []
    parent = Workload("photos", arguments.photos, 32).dataset()
    with tempfile.TemporaryDirectory() as home:
        os.environ["SPEEDTUNE_HOME"], began = home, time.perf_counter()
        subprocess.run([sys.executable, "-m", "speedtune", "profile", "--dataset", arguments.photos], check=True)
        print(f"The profile took {(profiling := time.perf_counter() - began):.1f} s.")
        row("Fold", "By", "Seconds", "Winner", "Gain", "Copies", "Disk")
        for number in range(FOLDS):
            fold, began = Subset(parent, [at for at in range(len(parent)) if at % FOLDS != number]), time.perf_counter()
            best = speedtune.tune(fold, batch_size=32, trials=arguments.trials, seed=0)
            times.append(time.perf_counter() - began)
            best.loader().close()
            copies, way = Cache().entries(), "a check" if best._record.near else "a search"
            disk = f"{sum(each.size for each in copies) / 1e6:,.0f} MB"
            row(number, way, f"{times[-1]:.0f}", best.config, f"{best.speedup:.1f}x", len(copies), disk)
    return int(len(copies) > 1 or max(times[1:]) > CHECK_SECONDS or profiling > PROFILE_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
