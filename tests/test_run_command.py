"""`speedtune run` on real scripts, with the real clock."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress

import pytest
from helpers import BIN, command, studies
from torch.utils.data import DataLoader

import speedtune
from speedtune.integrate import monitor

pytestmark = pytest.mark.slow

JOB = """
import json, os, sys, time
import torch
from torch.utils.data import DataLoader, DistributedSampler

class Slow:
    def __len__(self):
        return 240

    def __getitem__(self, index):
        time.sleep(0.008)
        return torch.tensor([index, 1.0]) / 240, index

def train(epochs, done=0):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model, sampler, seen = torch.nn.Linear(2, 1), None, []
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
        model, sampler = torch.nn.parallel.DistributedDataParallel(model), DistributedSampler(Slow())
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    loader = DataLoader(Slow(), 8, shuffle=sampler is None, sampler=sampler, num_workers=2)
    for epoch in range(epochs):
        if sampler:
            sampler.set_epoch(epoch)
        for step, (rows, numbers) in enumerate(loader):
            if epoch or step >= done:
                optimizer.zero_grad()
                model(rows).square().mean().backward()
                optimizer.step()
                seen += numbers.tolist()
                time.sleep(0.005)
    with open(f"seen{os.environ.get('RANK', '')}.json", "w") as file:
        json.dump([seen, [each.tolist() for each in model.parameters()]], file)

if __name__ == "__main__":
    train(*map(int, sys.argv[1:]))
"""
AS_STOCK = re.sub(r"time\.sleep\(.*\)", "pass", JOB).replace("num_workers=2", "num_workers=0")
"""The same batches, sooner."""


def outcomes(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("seen*.json"))]


def test_a_job_is_tuned_and_stored_and_the_next_starts_from_its_winner(tmp_path, run):
    (tmp_path / "stock.py").write_text(AS_STOCK)
    (tmp_path / "train.py").write_text(JOB)
    subprocess.run([sys.executable, "stock.py", "30"], cwd=tmp_path, check=True)
    stock = outcomes(tmp_path)
    job = command("run", "train.py", 30, cwd=tmp_path)
    assert (job.returncode, job.stdout, outcomes(tmp_path)) == (0, "", stock), job.stderr
    assert all(word in job.stderr for word in ("7,200 samples", "Before", "After", "Saved", "Slowest")), job.stderr
    (study,) = studies()
    assert [trial.params.get("reuse") for trial in study.trials[:2]] == [None, "fixed"]
    assert study.study_name in run("list")[1]
    assert "reuse=fixed" in run("best")[1]
    assert run("report", "--output", tmp_path / "report.html")[0] == 0
    assert "the job&#x27;s own" in (tmp_path / "report.html").read_text()
    assert command("run", "train.py", 18, cwd=tmp_path).returncode == 0
    again = max(studies(), key=lambda each: each.study_name).trials[1]
    assert (again.user_attrs["origin"], again.params["reuse"]) == ("an earlier winner", "fixed")


def test_ranks_under_torchrun_get_their_own_samples_and_share_one_table(tmp_path, home):
    launch = [BIN / "torchrun", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    launch += ["--local-addr=127.0.0.1"]
    options = {"cwd": tmp_path, "env": {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}, "text": True}
    (tmp_path / "stock.py").write_text(AS_STOCK)
    (tmp_path / "train.py").write_text(JOB)
    subprocess.run([*launch, "stock.py", "30", "7"], check=True, capture_output=True, **options)
    stock, tables = outcomes(tmp_path), set()
    with open(tmp_path / "log", "w") as log:
        job = subprocess.Popen([*launch, "-m", "speedtune", "run", "train.py", "30", "7"], stderr=log, **options)
    while job.poll() is None:
        tables |= set(home.glob("cache/reuse-*"))
        with suppress(subprocess.TimeoutExpired):
            job.wait(0.3)
    said = (tmp_path / "log").read_text()
    assert (job.returncode, outcomes(tmp_path), len(stock), len(tables)) == (0, stock, 2, 1), said
    assert said.count("Slowest") == 1


def test_the_script_has_its_own_arguments_main_streams_and_status(tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import builtins; builtins.customised = True")
    (tmp_path / "job/show.py").write_text(
        "import sys\n"
        "print(__name__, sys.argv, sys.path, sorted(globals()), input(), customised, 'torch' in sys.modules)\n"
        "raise SystemExit(7)"
    )
    options = {"cwd": tmp_path, "input": "typed", "env": {**os.environ, "PYTHONPATH": str(tmp_path / "site")}}
    for target in (["job/show.py"], ["-m", "job.show"]):
        arguments = [*target, "--watch", "--help", "--", "-m", "a b"]
        stock = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
        ours = command("run", "--no-reuse", *arguments, **options)
        assert (ours.returncode, ours.stdout, ours.stderr) == (7, stock.stdout, "")


def test_a_signal_reaches_the_script_itself(tmp_path):
    (script := tmp_path / "wait.py").write_text("import os, time\nprint(os.getpid(), flush=True)\ntime.sleep(60)")
    with subprocess.Popen([BIN / "speedtune", "run", script], stdout=subprocess.PIPE) as job:
        assert int(job.stdout.readline()) == job.pid
        job.terminate()
    assert job.returncode == -signal.SIGTERM


def test_a_spawned_process_is_covered_and_an_error_is_the_scripts_own(tmp_path):
    (tmp_path / "train.py").write_text("""
import multiprocessing

def main():
    from torch.utils.data import DataLoader
    loader = DataLoader(range(10), 5)
    list(loader)
    print(loader.stats().samples)
    list(DataLoader(range(10), 5, collate_fn=lambda samples: 1 / 0))

if __name__ == "__main__":
    (rank := multiprocessing.get_context("spawn").Process(target=main)).start()
    rank.join()
    raise SystemExit(rank.exitcode)
""")
    job = command("run", "--watch", "train.py", cwd=tmp_path)
    assert (job.returncode, job.stdout) == (1, "10\n")
    assert all(text in job.stderr for text in ("ZeroDivisionError", "10 samples in", "only watched"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.py"], "There is no script missing.py"),
        (["python", "train.py"], "Name the script itself"),
        (["--wach", __file__], "no option --wach"),
        (["-m"], "needs the name of a module"),
        (["--max-disk", "much", __file__], "max_disk"),
    ],
)
def test_a_mistake_in_the_command_is_named(run, arguments, message):
    status, _, said = run("run", *arguments)
    assert (status, message in said) == (2, True), said


def test_a_job_that_does_not_wait_is_left_alone_until_it_does(tmp_path, capsys, monkeypatch):
    class Disk:
        def __len__(self):
            return 100_000

        def __getitem__(self, index):
            time.sleep(0.1 * (index > 100))
            return index

    monkeypatch.setattr(monitor, "_STAYS_HIGH", 1.5)
    monkeypatch.setattr("speedtune.integrate.windows.WAITS", 0.4)  # a busy machine is no waiting
    said = ""
    with speedtune.enable(reuse=False):
        next(iter(loader := DataLoader(Disk(), num_workers=1)))
        for number, batch in enumerate(loader):
            assert batch.item() == number < 2000
            time.sleep(0.03)
            if "workers" in (said := said + capsys.readouterr().err):
                break
    quiet, slowed, tuned = said.splitlines()
    assert "nothing to tune" in quiet
    assert "Searching again" in slowed
    assert "with torch (source)" in tuned


@pytest.mark.parametrize("persistent", [False, True])
def test_persistent_workers_are_suggested_only_to_a_loader_without_them(persistent, capsys):
    class Slow:
        def __len__(self):
            return 1

        def __getitem__(self, index):
            time.sleep(0.2)
            return index

    with speedtune.enable(watch=True):
        list(DataLoader(Slow(), num_workers=1, persistent_workers=persistent))
    said = capsys.readouterr().err
    assert "starting each epoch" in said
    assert ("persistent_workers=True may help" in said) != persistent
