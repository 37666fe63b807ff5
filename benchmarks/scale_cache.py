"""The cases of `scale.py --cache`."""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from common import row

from speedtune.system.page_cache import evict

JOB, JOBS = Path(__file__).with_name("scale_job.py"), 4
NO_ROOM = "--max-disk=1kB"
Figure = tuple[str, float, float, float]
"""A figure has a name, a value, and the least and the most that its target allows."""


class Jobs:
    """Runs over the same files, with one cache."""

    def __init__(self, root: Path, files: int, folder: str) -> None:
        self._job, self._home = [JOB, root, f"--files={files}"], Path(tempfile.mkdtemp(dir=folder))

    def start(self, *flags: str, epochs: int = 1, seed: int = 0) -> "subprocess.Popen[str]":
        command = [sys.executable, "-m", "speedtune", "run", *flags, *self._job, f"--epochs={epochs}", f"--seed={seed}"]
        variables, pipe = {**os.environ, "SPEEDTUNE_HOME": str(self._home)}, subprocess.PIPE
        return subprocess.Popen(command, env=variables, text=True, stdout=pipe, stderr=pipe)

    def seconds(self, *flags: str, epochs: int) -> list[float]:
        return list(map(float, self.start(*flags, epochs=epochs).communicate()[0].split()[::2]))

    def epoch(self, *flags: str) -> float:
        return self.seconds(*flags, epochs=1)[0]

    def files(self) -> list[Path]:
        return list(self._home.rglob("*.values"))

    def clear(self) -> None:
        for path in self.files():
            path.unlink()


def figures(root: Path, files: int, folder: str) -> Iterator[Figure]:
    whole, empty = Jobs(root, files, folder), Jobs(root, files, folder)
    whole.seconds(epochs=2)
    os.sync()
    size = sum(path.stat().st_size for path in whole.files())
    first, *later = whole.seconds(epochs=5)
    yield "A second run's first epoch, over its later ones", first / median(later), 0, 1.15
    evict(whole.files())
    yield (
        "An epoch with the cache's pages evicted, over one with no cache",
        whole.epoch() / empty.epoch(NO_ROOM),
        0,
        1.1,
    )
    for share in (0.1, 0.5):
        part, flag = Jobs(root, files, folder), f"--max-disk={int(share * size)}"
        part.seconds(flag, epochs=2)
        os.sync()
        rounds = [(part.epoch(flag), empty.epoch(NO_ROOM), whole.epoch()) for _ in range(2)]
        ratio = median(got / (none - share * (none - full)) for got, none, full in rounds)
        yield f"An epoch with room for {share:.0%}, over its proportional time", ratio, 0, 1.15
        part.clear()
    whole.clear()
    for name, seeds in {"different seeds": range(JOBS), "one seed": [0] * JOBS}.items():
        together = Jobs(root, files, folder)
        said = [job.communicate()[1] for job in [together.start(seed=seed) for seed in seeds]]
        decodes = sum(int(count.replace(",", "")) for count in re.findall(r"jpeg ([\d,]+)", "".join(said)))
        yield f"Decodes of each file by {JOBS} jobs at once, with {name}", decodes / files, 0.9, 1.3
        together.clear()


def measure_the_cache(root: Path, files: int) -> int:
    """Print and save each figure, and return how many miss their target. The jobs see only this many files."""
    missed = 0
    row("Figure", "Measured", "Target")
    with tempfile.TemporaryDirectory(dir=root.parent) as folder:
        for path in sorted(root.glob("*/*"))[:files]:
            (link := Path(folder, "files", path.parent.name, path.name)).parent.mkdir(parents=True, exist_ok=True)
            link.hardlink_to(path)
        for name, value, least, most in figures(Path(folder, "files"), files, folder):
            row(name, f"{value:.2f}", f"at most {most}")
            with (root.parent / "scale.jsonl").open("a") as saved:
                print(json.dumps({"name": name, "files": files, "value": value}), file=saved)
            missed += not least <= value <= most
    return missed
