"""Several real ranks: in trials, and under torchrun."""

import importlib.util
import json
import os
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from helpers import BIN, SMALL, Numbers, children, further, needs, studies, versions_of
from servers import free_port

import speedtune
from speedtune.libraries.registry import library_names
from speedtune.system import launch
from speedtune.testing.contract import require
from speedtune.testing.pictures import COUNT

pytestmark = pytest.mark.slow

TESTS = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def torchrun(what, folder, output, nodes=1, ranks=2):
    output.mkdir()
    common = ["--nnodes", nodes, "--nproc-per-node", ranks, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    commands = [
        [BIN / "torchrun", *common, "--node-rank", node, TESTS / "ranked.py", what, folder, output]
        for node in range(nodes)
    ]
    runs = [subprocess.Popen(list(map(str, each)), stderr=subprocess.PIPE, text=True) for each in commands]
    said = [run.communicate()[1] for run in runs]
    assert [run.returncode for run in runs] == [0] * nodes, "\n".join(said)
    return [json.loads((output / str(rank)).read_text()) for rank in range(nodes * ranks)]


def assert_split_once(one, other):
    assert (len(one), len(other)) == (52, 52)
    assert {*one, *other} == set(range(COUNT))


@pytest.mark.last
@pytest.mark.parametrize("names", [["torch", "webdataset", "litdata"], further(library_names())], ids=["some", "all"])
def test_shares_are_disjoint_and_steps_equal_in_each_library(numbered, tmp_path, monkeypatch, names):
    for name in names:
        require(name)
    monkeypatch.setenv("LIBRARIES", ",".join(names))
    first, second = torchrun("shares", numbered, tmp_path / "out")
    for name in names:
        assert [list(map(len, each[name])) for each in (first, second)] == [[17, 17, 17, 1]] * 2
        assert_split_once(*([number for batch in each[name] for number in batch] for each in (first, second)))


@pytest.mark.usefixtures("lent_hosts")
@pytest.mark.parametrize(("nodes", "ranks"), [(1, 2), further(2, 1)])
def test_rank_0_tunes_with_its_nodes_ranks_and_the_others_get_the_result_or_the_error(tmp_path, nodes, ranks):
    first, second = torchrun("tune", tmp_path, tmp_path / "out", nodes, ranks)
    assert second["problem"] == f"On rank 0: {first['problem']}"
    assert len({*first["results"], *second["results"]}) == len(studies()) == 1
    assert sorted(first["rows"] + second["rows"]) == list(range(40))
    assert ("2 together give" in first["summary"]) == (ranks == 2)
    in_trials = {path.name for path in (tmp_path / "out").glob("trial-?-*")}
    assert in_trials == {"trial-0-of-1", *(["trial-0-of-2", "trial-1-of-2"] if ranks == 2 else [])}


def test_lightning_and_accelerate_split_exactly_once(numbered, tmp_path):
    needs(importlib.util.find_spec("lightning"), "lightning is needed")
    first, second = torchrun("frameworks", numbered, tmp_path / "out")
    for name in ("lightning", "accelerate"):
        assert_split_once(first[name], second[name])


class Uneven(Numbers):
    def __getitem__(self, index):
        if os.environ.get("RANK") == "1":
            time.sleep(0.01)
            if self.fault:
                raise ValueError("only rank 1 fails")
        return torch.zeros(4), 0


@pytest.mark.usefixtures("real_clock")
def test_the_rate_is_global_and_paced_by_the_slowest_rank():
    best = speedtune.tune(Uneven(count=10_000), ranks=2, **{**SMALL, "num_workers": 0, "trials": 1, "cutoff": 0.3})
    assert 100 < best.samples_per_second <= 2 / 0.01  # one rank's rate cannot pass 100
    assert "ranks=2" in str(best)
    with pytest.raises(speedtune.NotTunedError, match="ranks: 2 there, 1 here"):
        speedtune.load_best(Uneven(count=10_000))


def test_a_failing_rank_is_named_and_leaves_nothing(warm_host):
    before = children()
    with pytest.raises(speedtune.SpeedtuneError, match="in rank 1: ValueError: only rank 1 fails"):
        speedtune.tune(Uneven("raise"), ranks=2, model=torch.nn.Linear(4, 2), **{**SMALL, "num_workers": 0})
    assert children() <= before


@versions_of("slurm_job.sh", "train_ddp.py")
def test_the_slurm_script(examples, numbered, tmp_path, lent_hosts):
    """With stand-ins for SLURM's two commands, which start both nodes on this machine."""
    stand_ins = {
        "scontrol": "echo 127.0.0.1; echo 127.0.0.1",
        "srun": 'for node in 0 1; do SLURM_NODEID=$node "$@" & jobs[node]=$!; done; wait ${jobs[0]} && wait ${jobs[1]}',
    }
    for name, body in stand_ins.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    job = {"SLURM_NNODES": "2", "SLURM_JOB_NODELIST": "n[1-2]", "SLURM_JOB_ID": "7", "SLURM_SUBMIT_DIR": str(examples)}
    job |= {"RANKS": "1", "MASTER_PORT": str(free_port()), "TRIALS": "2", "CUTOFF": "0.05"}
    environment = {**os.environ, **job, "PATH": os.pathsep.join([str(tmp_path), str(BIN), os.environ["PATH"]])}
    run = subprocess.run(["bash", examples / "slurm_job.sh", numbered], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert re.findall(r"Epoch \d: (\d+) samples on 2 ranks", run.stdout) == ["104"] * 3
    assert len(studies()) == 1


def test_after_a_restart_no_rank_reads_the_earlier_word():
    store = torch.distributed.HashStore()
    with ThreadPoolExecutor() as pool:
        for attempt in range(2):
            waiting = pool.submit(launch._follow, store, "call")
            time.sleep(0.6)
            assert not waiting.done()
            launch._lead(store, "call", lambda attempt=attempt: {"attempt": attempt}, 2)
            assert waiting.result() == {"attempt": attempt}
