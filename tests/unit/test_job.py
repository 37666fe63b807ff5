"""A job is only asked, and one function reads or copies its data."""

import dataclasses
import time

import pytest
from helpers import Numbers, config_for
from torchvision import transforms as T

from speedtune import Config, SpeedtuneError, make_loader
from speedtune.cache.store import Cache
from speedtune.copies.materialize import materialize
from speedtune.libraries.registry import get_library
from speedtune.planning.candidates import candidates_for
from speedtune.planning.job import Job
from speedtune.planning.plans import build_plan, refusal
from speedtune.planning.preparing import copy_for, make_job, surveyed
from speedtune.planning.space import load_space
from speedtune.sources.files import FileSource
from speedtune.sources.resolve import open_source
from speedtune.testing.pictures import COUNT


def ask_everything(job):
    for name in (name for name in dir(Job) if not name.startswith("_")):
        try:
            getattr(job, name)
        except SpeedtuneError:
            continue
    for layout in ("source", "decoded", "encoded"):
        refusal(get_library("torch"), job, layout)
    return candidates_for(job, load_space("quick", {"libraries": "torch,webdataset"}, 2), 2)


def test_asking_about_an_opaque_dataset_never_runs_it():
    job = make_job(open_source(Numbers("raise"), Cache(), convert=True), None, None, Cache())
    assert {config.layout for config in ask_everything(job).settings} == {"source"}
    assert refusal(get_library("torch"), job, "decoded") == "the Dataset has not been copied"
    assert Cache().entries() == []
    with pytest.raises(dataclasses.FrozenInstanceError):
        job.device = "cuda"


def test_only_materialize_writes_a_copy(numbered, monkeypatch):
    job = make_job(open_source(numbered, Cache()), T.ToTensor(), None, Cache())
    assert job.contents("decoded") is None
    job = surveyed(job)
    config = build_plan(job, Config(library="torch", layout="decoded", batch_size=8)).config
    with monkeypatch.context() as patched:
        for reading in ("read", "load", "pixels", "survey"):
            patched.setattr(FileSource, reading, None)
        ask_everything(job)
        copy = copy_for(job, config)
        assert (copy.entry, copy.expected_bytes > COUNT * 32 * 32 * 3, Cache().entries()) == (None, True, [])
    with materialize(copy):
        assert [entry.name for entry in Cache().entries()] == [copy.name]


class Slow(Numbers):
    def __getitem__(self, index):
        time.sleep(0.002)
        return super().__getitem__(index)


def test_stats_tell_waiting_from_the_callers_own_work():
    with make_loader(Slow(), config_for("torch", 8, 0)) as loader:
        before, began = loader.stats(), time.perf_counter()
        for _ in loader:
            time.sleep(0.01)
        stats, elapsed = loader.stats(), time.perf_counter() - began
        next(iter(loader))
        assert (before.samples, before.seconds, stats.samples, loader.stats().samples) == (0, 0, 40, 48)
    assert stats.stages["load"] >= 40 * 0.002
    assert stats.seconds - stats.waiting_seconds >= 5 * 0.01
    assert stats.seconds <= elapsed
    assert sum(stats.stages.values()) == pytest.approx(stats.waiting_seconds)
