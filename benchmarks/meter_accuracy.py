"""The rate that tune() reports for a dataset that sleeps a known time per sample, against the arithmetic."""

import sys
import tempfile
import time

import torch
from common import row

import speedtune

SLEEP = 0.01
TARGET = 0.10


class Sleeping(torch.utils.data.Dataset):
    def __len__(self) -> int:
        return 20_000

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        time.sleep(SLEEP)
        return torch.zeros(8), index


def main() -> int:
    worst = 0.0
    row("Workers", "Prefetch", "Arithmetic", "Reported", "Error")
    for workers, prefetch in [(0, 1), (0, 8), (2, 1), (2, 8), (4, 1), (4, 8)]:
        with tempfile.TemporaryDirectory() as home:
            pins = {"libraries": "torch", "batch_size": 8, "num_workers": workers, "prefetch": prefetch}
            best = speedtune.tune(Sleeping(), **pins, trials=2, storage=f"{home}/store.db", cache_dir=home)
        expected = max(1, workers) / SLEEP
        error = best.samples_per_second / expected - 1
        worst = max(worst, abs(error))
        row(workers, prefetch, f"{expected:.0f}", f"{best.samples_per_second:.1f}", f"{error:+.1%}")
    print(f"Worst error {worst:.1%}; the target is {TARGET:.0%}.")
    return int(worst > TARGET)


if __name__ == "__main__":
    sys.exit(main())
