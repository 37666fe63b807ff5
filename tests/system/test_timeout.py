"""`timeout` ends whatever is going on. Each case here would otherwise outlast the test's own limit."""

import itertools
import threading
import time
from types import SimpleNamespace

import pytest
import torch
from helpers import SMALL, Numbers, children, studies

import speedtune
from speedtune.cache.store import Cache
from speedtune.copies.snapshot import Snapshot
from speedtune.measure.hosts import Hosts
from speedtune.measure.process import entry
from speedtune.measure.runner import TrialRunner
from speedtune.search import tuning
from speedtune.search.trials import Search
from speedtune.system import deadline
from speedtune.system.locks import Lock

pytestmark = [pytest.mark.slow, pytest.mark.timeout(240)]


LONG = 1000


@pytest.fixture
def runs_out_in(monkeypatch):
    """Moves the deadline's clock on at a call, so that where a timeout falls does not depend on the machine's speed."""
    clock = SimpleNamespace(ahead=0.0, monotonic=lambda: time.monotonic() + clock.ahead)
    monkeypatch.setattr(deadline, "time", clock)

    def runs_out_in(owner, name, seconds=0.2, after_calls=0):
        original, calls = getattr(owner, name), itertools.count()

        def late(*arguments, **keywords):
            if next(calls) >= after_calls:
                clock.ahead += max(0.0, deadline.left() - seconds)
            return original(*arguments, **keywords)

        monkeypatch.setattr(owner, name, late)
        return clock

    return runs_out_in


def test_the_best_so_far_is_returned_stored_and_continued_by_a_longer_one(numbered, monkeypatch, runs_out_in):
    search = {"libraries": "torch", "batch_size": range(1, 100), "cutoff": 0.2, "trials": 1000}
    try_one = Search._try
    clock = runs_out_in(Search, "_try", seconds=0, after_calls=2)
    best = speedtune.tune(numbered, **search, timeout=LONG)
    assert "ended by the timeout" in str(best)
    assert len(list(best.loader())) == -(-103 // best.batch_size)
    clock.ahead, Search._try = 0.0, try_one
    with monkeypatch.context() as patch:
        patch.setattr(tuning, "TrialRunner", None)
        assert speedtune.tune(numbered, **search, timeout=LONG).config == best.config
    before = sum(bool(trial.value) for trial in studies()[0].trials)
    runs_out_in(Search, "_try", seconds=0, after_calls=1)
    speedtune.tune(numbered, **search, timeout=LONG + 1)
    assert [sum(bool(trial.value) for trial in study.trials) > before for study in studies()] == [True]


def test_a_conversion_that_is_too_slow_is_left_out_and_leaves_nothing(numbered, monkeypatch, runs_out_in):
    monkeypatch.setattr(entry, "convert", lambda *arguments: time.sleep(3600))
    runs_out_in(TrialRunner, "_convert")
    best = speedtune.tune(numbered, **SMALL, timeout=LONG)
    assert best.config.layout == "source"
    assert any("decoded" in what and "timeout" in why for what, why in best._record.left_out.items())
    assert Cache().entries() == []


class Slow(Numbers):
    def __getitem__(self, index):
        time.sleep(0.02)
        return super().__getitem__(index)


def test_a_dataset_that_is_too_slow_to_copy_is_tuned_in_place(runs_out_in):
    runs_out_in(Snapshot, "write")
    best = speedtune.tune(Slow(count=40_000), convert=True, **{**SMALL, "batch_size": 2}, timeout=LONG)
    assert best.config.layout == "source"
    assert "timeout" in best._record.left_out["torch (decoded)"]


class Endless(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            time.sleep(0.01)
            yield torch.rand(2)


def test_worker_counts_that_there_is_no_time_to_check_are_left_out(runs_out_in):
    runs_out_in(TrialRunner, "read_stream", seconds=0.05)
    best = speedtune.tune(Endless(), **{**SMALL, "num_workers": range(12)}, timeout=LONG)
    assert best.num_workers <= 1
    assert "timeout" in best._record.left_out["11 workers"]


def test_a_process_that_there_was_no_time_to_give_the_job_is_not_used(monkeypatch):
    install = Hosts._install

    def once_too_late(*arguments):
        Hosts._install = install
        with deadline.limited(-1):
            install(*arguments)

    monkeypatch.setattr(Hosts, "_install", once_too_late)
    assert speedtune.tune(Endless(), **{**SMALL, "num_workers": [0, 2], "trials": 1}, timeout=LONG).num_workers == 0


def test_with_nothing_measured_it_is_an_error_and_no_process_is_left(warm_host, runs_out_in):
    before = children()
    runs_out_in(Search, "run", seconds=2)
    with pytest.raises(speedtune.SpeedtuneError, match=f"timeout of {LONG} s ran out while measuring the first"):
        speedtune.tune(Numbers("hang"), **SMALL, reuse=False, timeout=LONG, hang_timeout=3600)
    assert children() <= before


def test_it_also_ends_the_look_at_a_dataset_that_hangs(warm_host):
    before = children()
    with pytest.raises(speedtune.SpeedtuneError, match="timeout of 3 s ran out"):
        speedtune.tune(Numbers("hang"), **SMALL, timeout=3, hang_timeout=3600)
    assert children() <= before


def test_it_holds_while_waiting_for_another_process(numbered, tmp_path, monkeypatch, runs_out_in):
    monkeypatch.setattr(tuning, "cpu_lock", lambda key: Lock(tmp_path / "lock"))
    runs_out_in(tuning, "cpu_lock")
    with Lock(tmp_path / "lock"), pytest.raises(speedtune.SpeedtuneError, match="waiting for another process"):
        speedtune.tune(numbered, **SMALL, timeout=LONG)


def test_an_inner_limit_cannot_outlast_an_outer_one_and_other_threads_have_none():
    with deadline.limited(-1), deadline.limited(3600):
        with pytest.raises(deadline.OutOfTime):
            deadline.check()
        theirs = []
        (thread := threading.Thread(target=lambda: theirs.append(deadline.left()))).start()
        thread.join()
    assert theirs == [deadline.left()] == [float("inf")]
