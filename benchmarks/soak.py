"""Seeded faults to jobs, searches and loaders: kills, a full disk, failing writes, flipped bytes and lost files.

No sample may be wrong, no trial lost, and no process, shared memory or unfinished copy left behind. It needs Linux, and
the right to mount a small disk: run it as root, or under `unshare -rm`.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from soak_jobs import JobSoak
from soak_leftovers import adopt_orphans, orphans
from soak_loaders import LoaderSoak
from soak_searches import PHASES, SearchSoak

from speedtune.libraries.registry import library_names, usable_versions


def soak_searches(home: Path, libraries: list[str], seed: int, kills: int) -> None:
    soak = SearchSoak(home, libraries, seed)
    while left := kills - soak.kills.total():
        soak.life(min(left, 8))
        print(f"{soak.kills.total()} kills, {soak.stored} trials, {soak.finished} results", file=sys.stderr)
    soak.life(0)
    assert "Error:" not in soak.log.read_text(), f"An undisturbed run fails:\n{soak.log.read_text()}"
    for (phase, victim), count in sorted(soak.kills.items()):
        print(f"{count} kills of {victim} in {phase}")
    for phase in PHASES:
        hit = sum(count for (each, _), count in soak.kills.items() if each == phase)
        assert hit >= kills // 10, f"Too few kills fell in {phase} to say anything of it."
    print(f"All checks held, over {soak.stored} trials, {len(soak.checked)} copies and {soak.finished} results.")


def soak_loaders(home: Path, libraries: list[str], seed: int, numbers: range) -> int:
    """Gives how many failed."""
    soak, failed = LoaderSoak(home, libraries, seed), 0
    for number in numbers:
        try:
            soak.fault(number)
        except AssertionError as failure:
            print(f"FAILED: {failure}", flush=True)
            failed += 1
            for orphan in orphans():
                orphan.kill()
        if not (number + 1) % 50:
            print(f"{number + 1} faults, {failed} failed", file=sys.stderr)
    for fault, count in sorted(soak.faults.items()):
        print(f"{count} times {fault}")
    print(f"{failed} of {len(numbers)} failed.", end=" ")
    print(f"{soak.samples.value:,} samples were right, and damage was named {soak.named} times.")
    return failed


def soak_jobs(home: Path, seed: int, faults: int) -> None:
    (soak := JobSoak(home, seed)).run(faults)
    for fault, count in sorted(soak.faults.items()):
        print(f"{count} times {fault}")
    print(f"{sum(soak.wrong)} of {sum(soak.batches):,} batches differed, with {sum(soak.hits):,} hits.")
    assert sum(soak.hits) and not sum(soak.wrong)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100, help="in searches")
    parser.add_argument("--faults", type=int, default=900, help="to loaders")
    parser.add_argument("--shared", type=int, default=1000, help="faults to a call cache that three jobs share")
    parser.add_argument("--first", type=int, default=0, help="the number of the first of those, to repeat one")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--libraries", default=",".join(usable_versions(library_names())))
    parser.add_argument("--searched", default="torch,torchdata,webdataset", help="the libraries of the searches")
    arguments = parser.parse_args()
    adopt_orphans()
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(SPEEDTUNE_HOME=home, TMPDIR=home)
        tempfile.tempdir = None
        try:
            if arguments.shared:
                soak_jobs(Path(home, "jobs"), arguments.seed, arguments.shared)
            if arguments.kills:
                soak_searches(Path(home), arguments.searched.split(","), arguments.seed, arguments.kills)
            numbers = range(arguments.first, arguments.first + arguments.faults)
            return bool(
                numbers and soak_loaders(Path(home, "loaders"), arguments.libraries.split(","), arguments.seed, numbers)
            )
        finally:
            for orphan in orphans():
                orphan.kill()


if __name__ == "__main__":
    sys.exit(main())
