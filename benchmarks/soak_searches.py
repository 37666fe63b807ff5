"""SIGKILL speedtune, or a process of its, at seeded moments of conversion, search and storing, and check what is left.

After each run: every announced trial is in the store, the store passes SQLite's integrity check, and every copy that
counts as whole gives the source's samples.
"""

import hashlib
import itertools
import multiprocessing
import os
import random
import re
import sqlite3
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import psutil
from PIL import Image
from soak_leftovers import check_nothing_is_left
from torchvision.transforms import PILToTensor

import speedtune
import speedtune.report.dashboard_note
import speedtune.search.tuning
from speedtune.cache.store import Cache
from speedtune.search.history import read_history
from speedtune.store.database import Store

COUNT = 1500
PHASES = ("conversion", "search", "storing")
_forks = multiprocessing.get_context("fork")


class SearchSoak:
    def __init__(self, home: Path, libraries: list[str], seed: int) -> None:
        self.home, self.libraries, self.chance = home, libraries, random.Random(seed)
        self.data, self.store, self.log = home / "data", home / "speedtune.db", home / "log"
        self.kills: Counter[tuple[str, str]] = Counter()
        self.study, self.finished, self.stored, self.checked = 0, 0, 0, set[str]()
        self.shared = set(os.listdir("/dev/shm"))
        for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (COUNT, 32, 32, 3), np.uint8)):
            (self.data / str(number % 5)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(self.data / str(number % 5) / f"{number}.png")

    def tune(self) -> None:
        os.dup2(os.open(self.log, os.O_WRONLY | os.O_APPEND), 2)
        search = {"batch_size": [16, 32], "num_workers": [0, 2], "trials": 12, "cutoff": 0.05, "hang_timeout": 10}
        search["fresh"] = True  # Otherwise each study would only confirm the one before it.
        try:
            speedtune.tune(self.data, transform=PILToTensor(), libraries=self.libraries, name=f"{self.study}", **search)
        except speedtune.SpeedtuneError as error:
            print(f"Error: {error}", file=sys.stderr)
            sys.exit(3)

    def life(self, most_kills: int) -> None:
        """One run of speedtune, until it ends or is killed."""
        self.log.write_text("")
        phases = [self.chance.choice(PHASES) for _ in range(most_kills)]
        if "conversion" in phases[:3]:
            for copy in (cache := Cache()).entries():
                cache.remove(copy.name)
        (run := _forks.Process(target=self.tune)).start()
        for phase in phases:
            if self.reaches(phase, run) and self.kill(phase, psutil.Process(run.pid)):
                break
        run.join(300)
        assert run.exitcode in (0, 3, -9), f"It hung or crashed ({run.exitcode}):\n{self.log.read_text()}"
        self.check()
        self.finished += run.exitcode == 0
        self.study += run.exitcode in (0, 3)

    def reaches(self, phase: str, run: multiprocessing.process.BaseProcess) -> bool:
        size, began = self.log.stat().st_size, time.monotonic()
        signs: dict[str, Callable[[], bool]] = {
            "conversion": lambda: b"Converting" in self.log.read_bytes()[size:],
            "search": lambda: re.search(rb"Trial|Heats|Finals", self.log.read_bytes()[size:]) is not None,
            "storing": Path(f"{self.store}-journal").exists,
        }
        passed = self.chance.randrange(40) if phase == "storing" else 0  # so that not only the first commit is hit
        while run.is_alive() and time.monotonic() - began < (8 if not size or phase != "conversion" else 2):
            if signs[phase]() and (passed := passed - 1) < 0:
                time.sleep(self.chance.uniform(0, {"conversion": 0.15, "search": 0.4, "storing": 0}[phase]))
                return run.is_alive()
            time.sleep(0.0005 if phase == "storing" else 0.01)
        return False

    def kill(self, phase: str, main: psutil.Process) -> bool:
        """Whether the victim was speedtune itself."""
        with suppress(psutil.Error):
            others = [each for each in main.children(recursive=True) if each.status() != psutil.STATUS_ZOMBIE]
            itself = not others or self.chance.random() < (0.7 if phase == "storing" else 0.25)
            (main if itself else self.chance.choice(others)).kill()
            self.kills[phase, "speedtune" if itself else "one of its processes"] += 1
            return itself
        return False

    def check(self) -> None:
        check_nothing_is_left(self.shared, self.log)
        announced = set(re.findall(r"^Trial \d+/\d+: (.*?): ", self.log.read_text(), re.MULTILINE))
        if self.store.exists():
            with closing(sqlite3.connect(self.store)) as connection:
                assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
                with suppress(sqlite3.OperationalError):  # killed before there were tables
                    (stored,) = connection.execute("SELECT count(*) FROM trial_values").fetchone()
                    assert stored >= self.stored, "Earlier trials are gone"
                    self.stored = stored
        if announced:
            kept = {str(entry.trial.config) for entry in read_history(Store(None), str(self.study)).entries}
            assert announced <= kept, f"Lost: {announced - kept}"
        copies = {f"{path}{path.stat().st_mtime_ns}" for path in (self.home / "cache").glob("*.speedtune-copy")}
        if copies - self.checked:
            (reader := _forks.Process(target=self.read_the_copies)).start()
            reader.join()
            assert reader.exitcode == 0, "A copy differs from the source"
            self.checked |= copies

    def read_the_copies(self) -> None:
        def digest(library: str, layout: str) -> list[str]:
            config = speedtune.Config(library=library, layout=layout, batch_size=250)
            with speedtune.make_loader(self.data, config, transform=PILToTensor(), prepare=False) as loader:
                samples = (pair for batch in loader for pair in zip(*batch, strict=True))
                return sorted(f"{label} {hashlib.md5(image.numpy().tobytes()).hexdigest()}" for image, label in samples)

        expected = digest("torch", "source")
        for library, layout in itertools.product(self.libraries, ("encoded", "decoded")):
            try:
                assert digest(library, layout) == expected
            except speedtune.SpeedtuneError as error:
                assert "There is no" in str(error), error
