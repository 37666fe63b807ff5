"""`speedtune prepare` under several launchers at once."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
from helpers import BIN, assert_one_epoch, config_for, wait_until
from servers import free_port

from speedtune import make_loader
from speedtune.cache import team
from speedtune.cache.store import Cache
from speedtune.config import save_config
from speedtune.copies import copy as convert

pytestmark = pytest.mark.slow

# Small parts, a note of who reads which samples, and a place where rank 0 waits to be killed.
PREPARE = """
import os, time
from speedtune.batches import contents
from speedtune.copies import copy as convert
from speedtune.cli import main
from speedtune.libraries.shared import shards
from speedtune.sources import inspection

convert._CHUNK_SAMPLES, shards._MOST_SAMPLES, inspection._CHUNK = 5, 12, 10
read, chunks = contents.Contents.read, convert.Copy._chunks

def noted(self, indices):
    with open(os.environ["READS"], "a") as file:
        file.write("".join(f"{os.environ.get('RANK') or os.environ['SLURM_PROCID']} {each}\\n" for each in indices))
    return read(self, indices)

def stalling(self, *arguments):
    for number, chunk in enumerate(chunks(self, *arguments)):
        if number == 10 and "STALL" in os.environ:
            open(os.environ["STALL"], "w").close()
            time.sleep(600)
        yield chunk

contents.Contents.read, convert.Copy._chunks = noted, stalling
main()
"""


class Launch:
    def __init__(self, folder, data, config, cache):
        self.folder, self.data, self.config, self.cache = folder, data, config, cache
        (folder / "prepare.py").write_text(PREPARE)
        save_config(folder / "loader.json", config, "cpu", None)
        self.command = [folder / "prepare.py", "prepare", "--dataset", data, "--config", folder / "loader.json"]
        self.command += ["--cache-dir", cache]

    def _start(self, launcher, node, **variables):
        own = {"READS": str(self.folder / "reads"), "SPEEDTUNE_HOME": str(self.folder / f"node{node}")}
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return psutil.Popen([*launcher, *self.command], env=os.environ | own | variables, **options)

    def torchrun(self, **variables):
        """Two nodes, of two ranks and of one."""
        meeting = ["--nnodes", "2", "--master-addr", "127.0.0.1", "--master-port", str(free_port())]
        return [
            self._start(
                [BIN / "torchrun", *meeting, f"--node-rank={node}", f"--nproc-per-node={2 - node}"], node, **variables
            )
            for node in (0, 1)
        ]

    def srun(self):
        tasks = {"SLURM_NTASKS": "2", "SLURM_JOB_ID": "1", "SLURM_STEP_ID": "0", "SLURM_LOCALID": "0"}
        return [self._start([sys.executable], task, SLURM_PROCID=str(task), **tasks) for task in (0, 1)]

    def reads(self):
        lines = (self.folder / "reads").read_text().splitlines()
        (self.folder / "reads").unlink()
        return [tuple(map(int, line.split())) for line in lines]

    def finish(self, launchers):
        said = "".join(each.communicate(timeout=200)[0] for each in launchers)
        assert [each.returncode for each in launchers] == [0, 0], said
        assert [entry.about.endswith("103 samples") for entry in Cache(self.cache).entries()] == [True], said
        assert_one_epoch(make_loader(self.data, self.config, cache_dir=self.cache, prepare=False))
        return said


def test_srun_tasks_share_the_checking_and_the_conversion_into_a_bucket(numbered, tmp_path, bucket):
    launch = Launch(tmp_path, numbered, config_for("webdataset", layout="encoded"), bucket)
    said, reads = launch.finish(launch.srun()), launch.reads()
    assert sorted(sample for _, sample in reads) == list(range(103))
    assert sum(rank for rank, _ in reads) == 50
    assert re.findall(r"Rank 1 has made (\d+ of \d+)", said) == ["5 of 11", "10 of 21"]


def test_torchrun_nodes_go_on_where_they_were_killed(numbered, tmp_path):
    launch = Launch(tmp_path, numbered, config_for("webdataset", layout="decoded"), tmp_path / "shared")
    launchers = launch.torchrun(STALL=str(tmp_path / "stalled"))
    try:
        wait_until((tmp_path / "stalled").exists, 200)
    finally:
        for process in [each for launcher in launchers for each in (launcher, *launcher.children(recursive=True))]:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGKILL)
        for launcher in launchers:
            launcher.communicate()
    assert {rank for rank, _ in launch.reads()} == {0, 1, 2}
    assert "after 48 of 103 samples" in launch.finish(launch.torchrun())
    assert len(launch.reads()) <= 103 - 45


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_whose_others_are_silent_does_it_all(numbered, monkeypatch, rank):
    monkeypatch.setattr(convert, "_CHUNK_SAMPLES", 10)
    monkeypatch.setattr(team, "PATIENCE_SECONDS", 0.5)
    with team.as_rank(rank, 3):
        assert_one_epoch(make_loader(numbered, config_for("torch", layout="decoded")))
    assert len(Cache().entries()) == 1
