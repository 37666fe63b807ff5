"""The time to a stored result, in a new process that has imported torch and nothing else."""

import argparse
import os
import sqlite3
import statistics
import subprocess
import sys
import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from common import alternate, row

import speedtune
from speedtune.store.database import Store

TARGET = 1.0
SEARCH = {"libraries": "torch", "batch_size": 128, "trials": 2, "cutoff": 0.1}


def seconds(call: str) -> float:
    script = f"import time, torch\nt = time.perf_counter()\nimport speedtune\n{call}\nprint(time.perf_counter() - t)"
    return float(subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout)


def add_studies(store: Store, count: int, trials: int = 50) -> None:
    """Newer ones for the same data, with another transform: the worst case, since each is read and passed over."""
    record = store.results()[0]
    for number in range(count):
        workload = replace(record.workload, transform=[f"step {number}"])
        store.add(replace(record, workload=workload, request_key=str(number), study=f"other #{number}"))
    with closing(sqlite3.connect(store.name)) as connection, connection:
        for number in range(count):
            study = connection.execute("INSERT INTO studies (study_name) VALUES (?)", [f"other #{number}"]).lastrowid
            rows = [(trial, study) for trial in range(trials)]
            connection.executemany("INSERT INTO trials (number, study_id, state) VALUES (?, ?, 'FAIL')", rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="CIFAR-10's training images in class folders")
    parser.add_argument("--rounds", type=int, default=5)
    arguments, slowest = parser.parse_args(), 0.0
    with tempfile.TemporaryDirectory() as home:
        os.environ["SPEEDTUNE_HOME"] = home
        job = {"data": "cifar10", "data_dir": str(arguments.folder)}
        speedtune.tune(**job, **SEARCH)
        calls = {"load_best": f"speedtune.load_best(**{job})", "tune": f"speedtune.tune(**{job | SEARCH})"}
        row("Stored studies", *calls)
        for count in (1, 1000):
            add_studies(Store(None), count - 1)
            times = alternate({name: lambda call=call: seconds(call) for name, call in calls.items()}, arguments.rounds)
            row(
                count,
                *(f"{statistics.median(each):.2f} s ({min(each):.2f} to {max(each):.2f})" for each in times.values()),
            )
            slowest = max(slowest, *map(statistics.median, times.values()))
    print(f"The slowest median is {slowest:.2f} s; the target is {TARGET:g} s.")
    return int(slowest > TARGET)


if __name__ == "__main__":
    sys.exit(main())
