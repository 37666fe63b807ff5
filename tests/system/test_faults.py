"""A trial cannot hurt the study, and nothing outlives it."""

import errno
import os
import re
import resource
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from functools import partial

import psutil
import pytest
from helpers import BIN, SMALL, Numbers, children, studies, wait_until

import speedtune
from speedtune.libraries.registry import library_names
from speedtune.measure.cpu_lock import cpu_lock
from speedtune.measure.process.client import Host
from speedtune.system import machine
from speedtune.testing.contract import require

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("fault", "workers", "reason"),
    [
        ("hang", 3, "it hung: no progress for 4 s"),
        ("segfault", 3, "Segmentation fault|exited unexpectedly"),
        ("raise", 3, "is unreadable"),
    ],
)
def test_a_fault_costs_one_trial_and_leaves_nothing(fault, workers, reason, warm_host):
    before = children(), set(os.listdir("/dev/shm"))
    search = {**SMALL, "libraries": "torch", "num_workers": [0, workers], "trials": 3, "hang_timeout": 4}
    best = speedtune.tune(Numbers(fault, workers), reuse=False, **search)
    trials = studies()[0].trials
    assert best.num_workers != workers
    for trial in trials:
        assert (trial.state.name == "FAIL") == (trial.params["num_workers"] == workers)
        assert trial.value or re.search(reason, trial.user_attrs["reason"])
    assert any(trial.state.name == "FAIL" for trial in trials)
    assert children() <= before[0]
    assert set(os.listdir("/dev/shm")) <= before[1]


def test_a_slow_trial_says_that_it_still_runs(monkeypatch, run, numbered):
    monkeypatch.setattr("speedtune.system.progress._LONGEST_SILENCE", 0.1)
    grid = ["--libraries", "torch", "--batch-size", 8, "--num-workers", 0, "--repeats", 1, "--cutoff", 0.05]
    err = run("compare", "--dataset", numbered, *grid, "--step-time", 0.4)[2]
    assert re.search(r"Still measuring torch .*batch 8.*, after [\d.]+ s", err)


def test_a_crash_of_the_trials_own_process_is_survived():
    best = speedtune.tune(Numbers("segfault", 0), **{**SMALL, "trials": 4})
    assert best.num_workers == 1
    (failed,) = [trial for trial in studies()[0].trials if trial.state.name == "FAIL"]
    assert "it crashed: Segmentation fault" in failed.user_attrs["reason"]


def test_a_job_that_always_fails_ends_early_with_the_reason():
    with pytest.raises(speedtune.SpeedtuneError, match=r"(?s)No setting could be measured.*is unreadable"):
        speedtune.tune(Numbers("raise"), libraries="torch", trials=50)
    assert len(studies()[0].trials) <= 3


def test_a_dataset_that_cannot_be_copied_is_refused_before_anything_is_stored(home):
    dataset = Numbers()
    with socket.socket() as dataset.connection, pytest.raises(speedtune.InputError, match="cannot be copied"):
        speedtune.tune(dataset, **SMALL)
    assert not home.exists()


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_search_keeps_its_trials_leaves_no_process_and_resumes(numbered, how, run):
    arguments = ["--dataset", numbered, "--libraries", "torch", "--batch-size", "8", "--trials", "4", "--cutoff", "0.2"]
    # A shell starts background jobs, as this test run may be, with Ctrl-C ignored.
    as_in_a_terminal = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(
        [BIN / "speedtune", "optimize", *arguments], stderr=subprocess.PIPE, text=True, preexec_fn=as_in_a_terminal
    ) as search:
        next(line for line in search.stderr if line.startswith("Trial 2/4"))
        wait_until(lambda: len(studies()[0].trials) == 3)
        family = psutil.Process(search.pid).children(recursive=True)
        search.send_signal(how)
        said = search.stderr.read()
    if how == signal.SIGINT:
        assert (search.returncode, "resumes" in said, "Traceback" in said) == (130, True, False)
    assert family
    wait_until(lambda: all(not each.is_running() or each.status() == psutil.STATUS_ZOMBIE for each in family), 20)
    kept = [(trial.params, trial.value) for trial in studies()[0].trials[:2]]

    assert run("optimize", *arguments)[0] == 0
    (study,) = studies()
    assert [(trial.params, trial.value) for trial in study.trials[:2]] == kept
    assert sum(trial.value is not None for trial in study.trials) == 4
    assert all("interrupted" in trial.user_attrs["reason"] for trial in study.trials if trial.value is None)


@pytest.fixture
def few_files():
    usual = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(usual[0], psutil.Process().num_fds() + 200), usual[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, usual)


def test_a_hundred_trials_leave_files_and_children_flat(few_files):
    def spawn_and_count(beat):
        subprocess.Popen(["sleep", "600"], start_new_session=True)
        return psutil.Process().num_fds()

    with Host.start() as root:
        counts = set()
        for _ in range(100):
            with root.fork() as trial:
                theirs = trial.call(spawn_and_count, timeout=60)
            counts.add((theirs, psutil.Process().num_fds(), len(root.process.children(recursive=True))))
    assert len(counts) == 1
    assert counts.pop()[2] == 0


def test_two_searches_take_turns():
    events = []

    def second():
        with cpu_lock("bb"):
            events.append("second")

    with cpu_lock("aa"):
        (thread := threading.Thread(target=second)).start()
        thread.join(0.5)
        events.append("first")
    thread.join()
    assert events == ["first", "second"]


@pytest.mark.last
def test_a_script_may_end_in_mid_epoch_in_any_library(numbered):
    for name in library_names():
        require(name)
    script = f"""
import speedtune
configs = [speedtune.Config(library=name, batch_size=4, num_workers=2) for name in {library_names()}]
passes = [iter(speedtune.make_loader({str(numbered)!r}, config)) for config in configs]
print([len(next(each)[1]) for each in passes])
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300)
    assert (run.returncode, run.stdout) == (0, f"{[4] * len(library_names())}\n"), run.stderr
    assert "Traceback" not in run.stderr


def test_a_full_disk_is_named_the_store_stays_whole_and_the_search_resumes(numbered, home, monkeypatch):
    first = speedtune.tune(numbered, **SMALL, name="first")
    connect = sqlite3.connect

    def with_no_room(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.execute("PRAGMA max_page_count = 1")  # which SQLite raises to the file's present size
        return connection

    with monkeypatch.context() as patch, pytest.raises(speedtune.SpeedtuneError, match=r"speedtune\.db is full"):
        patch.setattr(sqlite3, "connect", with_no_room)
        speedtune.tune(numbered, **SMALL, name="second")
    with closing(connect(home / "speedtune.db")) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    assert speedtune.load_best(numbered).samples_per_second == first.samples_per_second
    assert speedtune.tune(numbered, **SMALL, name="second").batch_size == 8


def test_a_full_disk_under_the_trials_is_named(numbered, monkeypatch, new_interpreter):
    def no_room(**options):
        raise OSError(errno.ENOSPC, "No space left on device", "/tmp/speedtune-x")

    monkeypatch.setattr("tempfile.mkdtemp", no_room)
    with pytest.raises(speedtune.SpeedtuneError, match="holds /tmp/speedtune-x is full"):
        speedtune.tune(numbered, **SMALL)


def test_shared_memory_is_checked_again_when_the_loader_is_built(numbered, monkeypatch):
    best = speedtune.tune(numbered, **{**SMALL, "num_workers": 1, "trials": 1})
    monkeypatch.setattr(machine, "shared_memory", lambda: (0, 1000))
    with pytest.raises(speedtune.UnsupportedError, match=r"needs .* of shared memory"):
        best.loader()
