"""What `speedtune run` gains where a cache cannot help: in one pass, with few workers, and on slow storage.

With --cache, it measures the call cache instead: a second run, too little room, a cold disk, and several jobs at once.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

from common import row
from scale_cache import measure_the_cache

JOB, CLASSES = Path(__file__).with_name("scale_job.py"), 10
SLOW_OPEN = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>
#include <unistd.h>
int open64(const char *path, int flags, int mode) {
    if (strstr(path, ".jpg")) usleep(5000);
    return ((int (*)(const char *, int, int))dlsym(RTLD_NEXT, "open64"))(path, flags, mode);
}
"""


class Case(NamedTuple):
    options: str
    least: float
    share: float = 1
    """It reads this share of the files."""
    is_slow: bool = False


CASES = {
    "one_pass": Case("", 2.2),
    "imagenet_rows": Case("--rows 1300000", 2.2),
    "coco_annotations": Case("--annotations 860000", 2.2),
    "one_worker": Case("--workers 1", 2.2, 0.25),
    "no_workers": Case("--workers 0", 2.2, 0.25),
    "slow_stock_dataset": Case("", 3, 0.25, is_slow=True),
    "slow_own_dataset": Case("--annotations 1", 3, 0.25, is_slow=True),
}


def write_files(root: Path, photos: Path, count: int) -> None:
    """Copy the photos until there are enough. A comment makes each file's bytes its own."""
    if not (paths := sorted(path for path in photos.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))):
        sys.exit(f"There is no JPEG file in {photos}.")
    contents = cycle(path.read_bytes() for path in paths)
    for number, content in zip(range(count), contents, strict=False):
        if not (path := root / str(number % CLASSES) / f"{number}.jpg").exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content[:2] + b"\xff\xfe\x00\x0c" + b"%010d" % number + content[2:])


def run(case: Case, root: Path, files: int, *, ours: bool) -> tuple[float, str]:
    """Return the seconds and the hash of one pass, from an empty cache, or with none on slow storage."""
    launcher = ["-m", "speedtune", "run", *["--no-reuse"] * case.is_slow] if ours else []
    command = [sys.executable, *launcher, JOB, root, f"--files={int(files * case.share)}", *case.options.split()]
    with tempfile.TemporaryDirectory(dir=root.parent) as home:
        variables = {**os.environ, "SPEEDTUNE_HOME": home}
        if case.is_slow:
            variables["LD_PRELOAD"] = library = f"{home}/slow_open.so"
            subprocess.run(["cc", "-xc", "-shared", "-fPIC", "-o", library, "-"], input=SLOW_OPEN.encode(), check=True)
        seconds, digest = subprocess.check_output(command, env=variables, text=True).split()
    return float(seconds), digest


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CASE", default=list(CASES), help=f"of {', '.join(CASES)}")
    parser.add_argument("--photos", type=Path, required=True, help="a folder of JPEG photos")
    parser.add_argument("--work", type=Path, required=True, help="where the files are made once, and results are added")
    parser.add_argument("--files", type=int, default=20_000)
    parser.add_argument("--cache", action="store_true", help="measure the call cache, on an eighth of the files")
    arguments, missed = parser.parse_args(), []
    if unknown := set(arguments.names) - set(CASES):
        parser.error(f"there is no case named {', '.join(unknown)}")
    write_files(root := arguments.work.resolve() / f"distinct-{arguments.files}", arguments.photos, arguments.files)
    subprocess.run([sys.executable, "-m", "speedtune.adapters.make_kit"], check=True)
    if arguments.cache:
        return measure_the_cache(root, arguments.files // 8)
    row("Case", "Stock", "speedtune run", "Gain", "Target", "Identical")
    for name in arguments.names:
        (stock, wanted), (ours, got) = (run(CASES[name], root, arguments.files, ours=ours) for ours in (False, True))
        row(name, f"{stock:.1f} s", f"{ours:.1f} s", f"{stock / ours:.2f}x", f"{CASES[name].least}x", got == wanted)
        with (arguments.work / "scale.jsonl").open("a") as saved:
            print(json.dumps({"name": name, "files": arguments.files, "stock": stock, "ours": ours}), file=saved)
        missed += [name] * (got != wanted or stock / ours < CASES[name].least)
    print(f"Missed: {', '.join(missed)}" if missed else "All targets met.")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
