"""The one test of the fast path: a seeded job gives what it gives without speedtune, and the fast path has run."""

import itertools
import os
import pickle
import re
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import BIN
from observing import observed
from PIL import Image

import speedtune
from speedtune.adapters import fast_path
from speedtune.cache.calls import CallCache
from speedtune.engines import kit
from speedtune.fastpath.scope import Scope
from speedtune.run.session import Session
from speedtune.run.tuner import Tuner

TESTS = Path(__file__).parent
TORCHRUN = [BIN / "torchrun", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
TORCHRUN += ["--local-addr=127.0.0.1"]
EVERY_SETTING = [
    {"handover": "floats", "threads": 1},
    {"handover": "uint8", "threads": 3},
    {"is_fast": False},
    {"handover": "torch", "threads": 2},
]


def scene(rng, width, height):
    """Return smooth colours with grain, so that a resize or a warp that is off by a little shows."""
    smooth = Image.fromarray(rng.integers(0, 256, (4, 5, 3), np.uint8)).resize((width, height), Image.BICUBIC)
    return Image.fromarray((np.array(smooth) + rng.normal(0, 12, (height, width, 3))).clip(0, 255).astype(np.uint8))


def settled(path):
    """Make a file look as if it had not just been written."""
    os.utime(path, (1e9, 1e9))
    return path


def write_photos(root, count=36):
    """Write three classes of mostly RGB JPEG files, in mixed sizes."""
    rng, odd = np.random.default_rng(0), {5: ("L", "jpg"), 11: ("RGB", "png"), 17: ("CMYK", "jpg"), 23: ("P", "png")}
    for number in range(count):
        mode, suffix = odd.get(number, ("RGB", "jpg"))
        (path := root / f"class{number % 3}" / f"{number:02}.{suffix}").parent.mkdir(exist_ok=True)
        scene(rng, *rng.integers(70, 200, 2).tolist()).convert(mode).save(path)
        settled(path)
    return root


def faster_calls(said):
    """Return the calls that a summary lists."""
    rows = " ".join(re.findall(r"(?:Faster|Checked) +(.*?)\n +(?:Cache|Slowest)", said, re.DOTALL))
    return set(re.findall(r"(\w+)\s+[\d,]+", rows)) | ({"hits"} if re.search(r"Cache +[1-9]", said) else set())


def both_ways(folder, script, *arguments, launcher=(sys.executable,), flags=()):
    """Run a script with Python and with `speedtune run`. Return where each ran, and what the second said."""
    variables = {**os.environ, "PYTHONPATH": str(TESTS), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    variables["SPEEDTUNE_HOME"] = str(folder / "home")
    for name, prefix in (("python", []), ("speedtune", ["-m", "speedtune", "run", *flags])):
        (folder / name).mkdir()
        command = list(map(str, [*launcher, *prefix, script, *arguments]))
        done = subprocess.run(command, cwd=folder / name, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    return folder / "python", folder / "speedtune", done.stderr


def assert_same_result(stock, ours, said, features, name="result"):
    wanted, got = (
        [pickle.loads(path.read_bytes()) for path in sorted(folder.glob(f"{name}*.pickle"))] for folder in (stock, ours)
    )
    assert wanted
    assert got == wanted, said
    assert "differed" not in said
    assert set(features) <= faster_calls(said), said
    return wanted


def assert_same_script(folder, source, *arguments, features, **options):
    (script := folder / "train.py").write_text(source)
    return assert_same_result(*both_ways(folder, script, *arguments, **options), features)


@contextmanager
def switching(settings=EVERY_SETTING, **keywords):
    """Enable speedtune with a setting that changes every third batch, whatever the clock says. Give its counts."""
    counts, differences, report = Counter(), [], Session._report
    turns = itertools.cycle([setting for setting in settings for _ in range(3)])

    def switch(tuner, *_):
        own, tuner.setting = tuner.setting, replace(tuner.setting, **next(turns))
        tuner._apply()
        tuner.setting = own

    def note(session, tuner, counted, different):
        counts.update(counted)
        differences.extend(different)
        report(session, tuner, counted, different)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Tuner, "_begin_search", switch)
        patch.setattr(Tuner, "delivered", switch)
        patch.setattr(Session, "_report", note)
        with speedtune.enable(**keywords):
            yield counts
    assert not differences


def assert_same(job, *features, settings=EVERY_SETTING, **keywords):
    """Compare a job in this process with and without `enable`. Return the counts of the faster calls."""
    wanted = observed(job)
    with switching(settings, **keywords) as counts:
        assert observed(job) == wanted
    assert set(features) <= set(+counts), counts
    return +counts


def assert_same_calls(calls, *features, rounds=3):
    """Compare library calls with and without the fast path, as the cache fills. No spot check can hide a difference."""
    wanted, counts = observed(calls), Counter()
    with tempfile.TemporaryDirectory() as folder:
        cache = CallCache(Path(folder), None)
        for _ in range(rounds):
            with fast_path(scope := Scope(cache, kit.available(looks_now=True))):
                assert observed(calls) == wanted
            counts += scope.counts
        cache.close()
    assert set(features) <= set(counts), counts
    return counts
