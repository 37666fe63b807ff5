"""Tune two IterableDatasets. Only the one that splits itself may have several workers."""

import argparse
import time
from collections.abc import Iterator

from torch.utils.data import IterableDataset, get_worker_info

import speedtune

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--trials", type=int, default=4)
parser.add_argument("--cutoff", type=float, default=1.0)
arguments = parser.parse_args()


class Lines(IterableDataset):
    def __init__(self, splits: bool) -> None:
        self.splits = splits

    def __iter__(self) -> Iterator[str]:
        worker = get_worker_info() if self.splits else None
        for number in range(worker.id, 100, worker.num_workers) if worker else range(100):
            time.sleep(0.001)  # as if it came from a server
            yield f"line {number}"


for splits in (True, False):
    best = speedtune.tune(
        Lines(splits), batch_size=10, num_workers=[0, 2], trials=arguments.trials, cutoff=arguments.cutoff
    )
    lines = [line for batch in best.loader() for line in batch]
    print(f"splits={splits}: {len(lines)} lines, {len(set(lines))} different, with {best.config}")
