"""Data that is tuned on a sample, converted in full later, and too large for the page cache."""

import json
import os
import signal

import numpy as np
import psutil
import pytest
from helpers import SMALL, Numbers, assert_one_epoch, command, config_for, libraries, studies

import speedtune
from speedtune import make_loader
from speedtune.cache.store import Cache
from speedtune.copies import copy as convert
from speedtune.libraries.protocol import Streams
from speedtune.loading.schedule import Schedule
from speedtune.measure import budget
from speedtune.planning import sampling
from speedtune.system import page_cache
from speedtune.testing.pictures import COUNT

WRITERS = ("torch", "webdataset", "deeplake", "squirrel", "ffcv", "litdata", "tensorstore")
"""One library for each format."""


@pytest.fixture
def small_bound(monkeypatch):
    monkeypatch.setattr(sampling, "MOST_SAMPLES", 30)
    monkeypatch.setattr(sampling, "_PILOT", 10)


@pytest.mark.parametrize("streams", [None, Streams(np.array_split(np.arange(30), 4), 3, 5)])
def test_a_trial_goes_over_its_sample_for_as_long_as_the_whole_epoch(streams):
    tasks = Schedule(1000, 4, True, False, 0, sample=30).tasks(0, streams)
    assert [len(task.indices) for task in tasks] == [4] * 250
    for lap in (0, 5):
        indices = np.concatenate([task.indices for task in tasks if task.lap == lap])
        assert len(set(indices)) == len(indices) >= 24
        assert indices.max() < 30


@pytest.mark.slow
def test_tuning_converts_a_sample_and_prepare_the_rest(numbered, small_bound, monkeypatch):
    monkeypatch.setattr(convert.Copy, "remove", lambda copy: True)
    best = speedtune.tune(numbered, **{**SMALL, "libraries": "webdataset"})
    assert {entry.about.rpartition(", ")[2] for entry in Cache().entries()} == {"30 samples"}
    assert "warm: the data fits in memory, on a sample of 30" in str(best)
    assert "speedtune prepare" in str(best)
    with pytest.raises(speedtune.SpeedtuneError, match="speedtune prepare"):
        best.loader(prepare=False)
    prepared = command("prepare", "--dataset", numbered, "--json")
    assert json.loads(prepared.stdout)["copy_bytes"] == pytest.approx(best._record.copy_bytes, rel=0.35), (
        prepared.stderr
    )
    assert command("cache", "clear", "--unused").returncode == 0
    assert_one_epoch(best.loader(prepare=False))


@pytest.mark.slow
@pytest.mark.usefixtures("no_trials")
def test_the_disk_budget_holds_for_the_full_copy(numbered, small_bound):
    best = speedtune.tune(numbered, **SMALL, max_disk="200kB")
    assert "full copy would need" in best._record.left_out["torch (decoded)"]


@pytest.mark.slow
def test_an_opaque_dataset_is_frozen_only_in_part_for_trials(small_bound):
    best = speedtune.tune(Numbers(count=500), convert=True, **{**SMALL, "libraries": "webdataset", "trials": 2})
    assert best._record.sample == 30
    assert sorted(int(row[0]) for rows, _ in best.loader() for row in rows) == list(range(500))


@pytest.mark.slow
def test_a_layout_that_would_not_fit_in_memory_is_measured_cold(numbered, small_bound, monkeypatch):
    evicted = []
    monkeypatch.setattr(page_cache, "memory_limit", lambda: 300_000)  # holds the files, but not their pixels
    monkeypatch.setattr(budget, "evict", evicted.extend)
    best = speedtune.tune(numbered, **{**SMALL, "libraries": "webdataset", "num_workers": 0})
    assert evicted
    assert all("webdataset-decoded" in path for path in evicted)
    assert ("cold" if best.config.layout == "decoded" else "warm") in str(best).partition("Measured")[2][:12]
    assert all(trial.value for trial in studies()[0].trials)


def test_evicted_files_are_read_from_the_disk(tmp_path):
    (tmp_path / "data").write_bytes(os.urandom(4_000_000))

    def from_the_disk():
        before = psutil.Process().io_counters().read_bytes
        (tmp_path / "data").read_bytes()
        return psutil.Process().io_counters().read_bytes - before

    page_cache.evict([tmp_path / "data"])
    assert from_the_disk() >= 4_000_000 > from_the_disk()


@pytest.mark.parametrize("library", libraries(*WRITERS, "torchdata", "spdl", in_the_matrix=["torchdata", "spdl"]))
def test_a_killed_conversion_resumes(numbered, library, monkeypatch, capsys):
    config = config_for(library, layout="decoded")
    monkeypatch.setattr(convert, "_CHUNK_SAMPLES", 10)
    monkeypatch.setattr(convert, "_LONG_CHUNKS", 3)
    monkeypatch.setattr("speedtune.libraries.shared.shards._MOST_SAMPLES", 15)
    if library in ("deeplake", "ffcv"):
        monkeypatch.setattr(f"speedtune.libraries.{library.replace('ffcv', 'ffcv.writer')}.CHECKPOINT_SECONDS", 0)
    chunks = convert.Copy._chunks

    def dying(self, *arguments):
        for number, chunk in enumerate(chunks(self, *arguments)):
            if number == 5:
                os.kill(os.getpid(), signal.SIGKILL)
            yield chunk

    if not (pid := os.fork()):
        try:
            convert.Copy._chunks = dying
            make_loader(numbered, config)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL
    with pytest.raises(speedtune.SpeedtuneError, match="prepare"):
        make_loader(numbered, config, prepare=False)
    assert_one_epoch(make_loader(numbered, config))
    said = capsys.readouterr().err
    assert any(f"after {done} of {COUNT} samples" in said for done in range(45, 51)), said
    assert "The copy will take about" in said
