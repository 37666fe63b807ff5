"""Libraries from outside, missing or broken ones, and those that change the data."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from helpers import EXAMPLES, SMALL, command, config_for, studies

import speedtune
from speedtune.libraries import registry
from speedtune.testing.contract import require

pytestmark = pytest.mark.slow

BROKEN = ("missing", "outdated", "unimportable", "crashing")


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Writes the metadata that installing a package with these entry points would."""

    def install(*folders, **entry_points):
        folder = tmp_path / "site" / "outside-1.0.dist-info"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "METADATA").write_text("Metadata-Version: 2.1\nName: outside\nVersion: 1.0\n")
        lines = [f"{name} = {target or f'outside_libraries:{name.title()}'}" for name, target in entry_points.items()]
        (folder / "entry_points.txt").write_text("\n".join(["[speedtune.libraries]", *lines]))
        monkeypatch.syspath_prepend(folder.parent)
        places = [folder.parent, Path(__file__).parents[1], *folders]
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, places)))
        registry._discover.cache_clear()

    yield install
    registry._discover.cache_clear()


@pytest.mark.usefixtures("no_trials")
def test_broken_or_dishonest_libraries_are_left_out_with_the_reason(install, numbered):
    names = [*BROKEN, "nameless", "darkening", "relabelling"]
    install(**dict.fromkeys(names))
    best = speedtune.tune(numbered, **{**SMALL, "libraries": ["torch", *names], "num_workers": 0, "trials": 6})
    left_out = best._record.left_out.items()
    reasons = {each: " ".join(why for name, why in left_out if name.split()[0] == each) for each in names}
    assert "not installed. Run: pip install the-missing-one" in reasons["missing"]
    assert "<1 is needed. Run: pip install the-old-one" in reasons["outdated"]
    assert "no_such_module'). Run: pip install the-module" in reasons["unimportable"]
    assert "Segmentation fault" in reasons["crashing"]
    assert "does not set format.name" in reasons["nameless"]
    assert "pixels differ" in reasons["darkening"]
    assert "labels differ" in reasons["relabelling"]
    assert {trial.params["library"] for trial in studies()[0].trials} == {"torch"}


def test_doctor_gives_each_librarys_version_or_fix(install):
    install(**dict.fromkeys(BROKEN), unloadable="nowhere:Nothing")
    report = json.loads(command("doctor", "--json").stdout)
    assert report["machine"]["cores"] >= 1
    states = {state[:2] for state in report["video_readers"].values()}
    assert states == (set() if os.environ.get("BASE_INSTALL") else {"ok"})
    assert report["libraries"]["torchdata"] == {"version": "0.11.0", "problem": None}
    assert all("Run: pip install" in report["libraries"][name]["problem"] for name in BROKEN)
    assert "nowhere" in report["libraries"]["unloadable"]["problem"]


def test_compiling_is_paid_once_and_a_vanished_winner_falls_back(install, numbered, tmp_path, monkeypatch, capsys):
    install(compiling=None)
    monkeypatch.setenv("COMPILE_LOG", str(tmp_path / "log"))
    best = speedtune.tune(numbered, **{**SMALL, "libraries": "compiling", "trials": 4})
    assert [trial.state.name for trial in studies()[0].trials[1:3]] == ["COMPLETE"] * 2
    assert (best.library, (tmp_path / "log").read_text()) == ("compiling", "compiled\n")
    install()
    with pytest.warns(UserWarning, match="compiling, cannot be used.*Falling back"):
        assert speedtune.load_best(numbered).loader().config.library == "torch"


@pytest.mark.usefixtures("no_trials")
def test_a_newly_installed_library_brings_a_notice_and_no_new_search(install, numbered, capsys):
    search = {**SMALL, "libraries": None, "trials": 1}
    speedtune.tune(numbered, **search)
    install(compiling=None)
    speedtune.tune(numbered, **search)
    assert "Installed since this result was measured: compiling" in capsys.readouterr().err
    assert len(studies()) == 1


def test_ffcv_compiles_nothing_after_warming(numbered):
    require("ffcv")
    script = f"""
import numba.core.event, speedtune
from speedtune.cache.store import Cache
from speedtune.sources.resolve import open_source
from speedtune.libraries.registry import load_library
from speedtune.planning.preparing import make_job
from speedtune.planning.plans import build_plan
from speedtune.copies.materialize import materialize
from speedtune.planning.preparing import copy_for, surveyed
library, job = load_library("ffcv"), surveyed(make_job(open_source({str(numbered)!r}, Cache()), None, None, Cache()))
def compilations(work):
    with numba.core.event.install_recorder("numba:compile") as recorder:
        work()
    return len(recorder.buffer)
plan = build_plan(job, speedtune.Config(library="ffcv", layout="decoded", batch_size=8, num_workers=1))
print(compilations(lambda: library.warm(plan, materialize(copy_for(job, plan.config)).path)) > 0)
for size, workers, prefetch in [(8, 1, 1), (32, 2, 4)]:
    config = speedtune.Config(library="ffcv", batch_size=size, num_workers=workers, prefetch=prefetch)
    print(compilations(lambda: list(speedtune.make_loader({str(numbered)!r}, config))))
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.stdout.split() == ["True", "0", "0"], run.stderr


def test_the_example_library_passes_the_suite_from_outside(install, tmp_path):
    install(EXAMPLES / "own_library", sqlite="sqlite_library:SQLite")
    pytest_command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        f"--basetemp={tmp_path / 'inner'}",
    ]
    run = subprocess.run([*pytest_command, EXAMPLES / "own_library"], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout
    assert "skipped" not in run.stdout


IDLE_WORKERS = """
import multiprocessing, os, speedtune, torch
config = speedtune.Config(library="torchdata", batch_size=4, num_workers=3, options={"method": "process"})
loader = speedtune.make_loader(list(torch.zeros(4, 2)), config)
batches = iter(loader)
next(batches)
print(*(each.pid for each in multiprocessing.active_children()), flush=True)
os.kill(os.getpid(), 9)
"""


@pytest.mark.slow
def test_torchdatas_workers_end_with_a_killed_job_before_their_first_task():
    with subprocess.Popen([sys.executable, "-c", IDLE_WORKERS], stdout=subprocess.PIPE) as job:
        pids, workers = job.stdout.readline().split(), []
        for pid in pids:
            with suppress(psutil.NoSuchProcess):
                workers.append(psutil.Process(int(pid)))
    left = []
    for worker in psutil.wait_procs(workers, timeout=10)[1]:
        with suppress(psutil.NoSuchProcess):
            left += [worker] * (worker.status() != psutil.STATUS_ZOMBIE)
            worker.kill()
    assert len(pids) == 3 and not left


FORK_AFTER_CLOSING = """
import gc, multiprocessing, speedtune, torch
gc.disable()
config = speedtune.Config(library="torchdata", batch_size=4, num_workers=2, options={"method": "process"})
loader = speedtune.make_loader(list(torch.zeros(16, 2)), config)
next(batches := iter(loader))
cycle = [each for each in gc.get_objects() if type(each).__name__ == "_ParallelMapperIter"]
print(len(cycle))
cycle.append(cycle)  # An error's traceback holds it in the same way.
loader.close()
del loader, batches, cycle
child = multiprocessing.get_context("fork").Process(target=gc.collect)
child.start()
child.join()
"""


@pytest.mark.slow
def test_a_fork_collects_a_closed_torchdata_loader_without_an_error():
    job = subprocess.run([sys.executable, "-c", FORK_AFTER_CLOSING], capture_output=True, text=True, check=True)
    assert job.stdout == "1\n" and "Exception ignored" not in job.stderr


def test_writing_an_ffcv_copy_makes_no_shared_memory_that_a_kill_could_leave(numbered, monkeypatch):
    require("ffcv")
    monkeypatch.setattr("multiprocessing.shared_memory.SharedMemory", lambda **_: pytest.fail("It was made."))
    with speedtune.make_loader(numbered, config_for("ffcv", layout="decoded")) as loader:
        assert sum(len(labels) for _, labels in loader) == 103
