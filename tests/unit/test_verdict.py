"""What the summary concludes."""

import shutil
import subprocess
import sys
import time
from dataclasses import replace

import pytest
import torch
from helpers import RELEASED, SMALL, further, studies

import speedtune
from speedtune.cache.store import Cache
from speedtune.loading.sampler import samples_in_an_epoch
from speedtune.measure.budget import CopyBudget
from speedtune.measure.neighbours import Neighbours
from speedtune.measure.runner import TrialRunner
from speedtune.planning import sampling
from speedtune.report.summary import summary
from speedtune.report.verdict import bottleneck, seconds_saved
from speedtune.search.outcome import unsteadiness
from speedtune.sources.resolve import open_source
from speedtune.store.database import Store
from speedtune.store.record import Score
from speedtune.system import machine


@pytest.fixture
def record(tmp_path):
    """1,000 samples, at 10 a second before and 100 after."""
    stored = Store(shutil.copy(RELEASED / "0.1" / "speedtune.db", tmp_path)).results()[0]
    return replace(
        stored,
        workload=replace(stored.workload, model="resnet18", step_time=None),
        winner=Score(replace(stored.baseline.config, library="other"), [100.0, 100.0]),
        baseline=Score(stored.baseline.config, [10.0, 10.0]),
        epoch_samples=1000,
        ceiling=[102.0],
        timing={"tuning": 200.0},
        **{"copy": "copy", "copy_seconds": 50.0, "library_seconds": 20.0, "first_batch": 2.0},
        **{"baseline_first_batch": 2.0, "epochs": None, "other_load": 0.0},
    )


def test_it_says_what_the_job_waits_on_and_when_tuning_has_paid(record):
    text = summary(record)
    assert "data, for 90% of the time, with the baseline; the model, with the winner" in text
    assert "100 s before, 10 s after" in text
    assert "3 epochs will pay for tuning (3 min), conversion (50 s), start-up (20 s)" in text
    assert [seconds_saved(replace(record, epochs=epochs)) for epochs in (1, 10)] == [-180, 630]
    assert "over 1 epoch it loses 3 min" in summary(replace(record, epochs=1))


@pytest.mark.parametrize(
    ("rates", "waiting", "expected"),
    [
        ([60, 110, 70, 75, 85], {"winner": 0.001}, "model"),
        ([60, 110, 70, 75, 85], {"winner": 0.2}, "data"),
        ([60, 110, 70, 75, 85], {}, "data"),
        ([78, 82, 80, 79, 81], {"winner": 0.001}, "data"),  # the workers take the step's cores
    ],
)
def test_an_unsteady_step_is_not_blamed_on_the_data(record, rates, waiting, expected):
    record = replace(record, winner=Score(record.winner.config, rates), ceiling=[90, 100, 110], waiting=waiting)
    assert bottleneck(record)["winner"] == expected
    assert ("the model, with the winner" in summary(record)) == (expected == "model")


def test_noise_over_a_baseline_that_could_not_win_promises_no_saving(record):
    def pinned(rates, **more):
        winner, baseline = Score(record.winner.config, rates), Score(record.baseline.config, [10.0] * 5)
        return replace(record, winner=winner, baseline=baseline, baseline_may_win=False, **more)

    noise = [8.0, 16.0, 9.0, 14.0, 12.0]
    text = summary(pinned(noise))
    assert "within the noise" in text
    assert "will pay" not in text and "before," not in text
    assert seconds_saved(pinned(noise, epochs=1000)) == -270
    for steady in ([12.0] * 5, [8.0] * 5):
        assert "within the noise" not in summary(pinned(steady))
    assert "will pay" in summary(pinned([12.0] * 5))


def test_one_round_has_no_range_and_a_timeout_is_named_as_why_the_ceiling_is_missing(record):
    text = summary(replace(record, winner=Score(record.winner.config, [100.0]), ceiling=[], confirmed=False))
    assert "10.00x the baseline\n" in text
    assert "could not be timed alone in the timeout" in text


def test_a_loader_that_is_noisy_or_waits_is_not_called_fine(record):
    def said(rates, ceiling):
        score = Score(record.baseline.config, rates)
        return summary(replace(record, winner=score, baseline=score, ceiling=[ceiling]))

    assert "inconclusive: the rate varied by 4" in (noisy := said([25.0, 40.0, 50.0, 55.0, 85.0], 108))
    assert ["is fine" in text for text in (noisy, said([50.0] * 3, 108), said([50.0] * 3, 51))] == [False, False, True]


def test_an_epoch_is_as_long_as_the_users_sampler_makes_it():
    def length(**options):
        return samples_in_an_epoch(open_source(torch.utils.data.DataLoader(Slow(), **options), Cache()))

    assert [length(batch_size=4), length(sampler=range(7)), length(sampler=iter(range(7)))] == [40, 7, None]


def test_other_load_or_a_wide_spread_makes_a_result_unsteady(record):
    assert unsteadiness(record) is None
    assert "other programs used 1.5" in unsteadiness(replace(record, other_load=1.5))
    assert "varied by 28%" in unsteadiness(replace(record, winner=Score(record.winner.config, [80.0, 120.0])))


@pytest.mark.slow
def test_a_program_that_is_not_ours_is_noticed(monkeypatch):
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            monkeypatch.setattr("psutil.Process.children", lambda *arguments, **options: [])
            monkeypatch.setattr(machine, "node_cores", lambda: len(machine.allowed_cpus()))
            neighbours = Neighbours()
            time.sleep(2.1)
            assert neighbours.cores() > 0.1
        finally:
            busy.kill()


@pytest.mark.slow
@pytest.mark.usefixtures("real_clock")
def test_when_the_model_is_the_bottleneck_the_loader_is_fine_and_nothing_is_converted_in_full(monkeypatch):
    monkeypatch.setattr(sampling, "MOST_SAMPLES", 100)
    search = {**SMALL, "batch_size": 1, "num_workers": None, "step_time": 0.25, "cutoff_batches": 2}
    converted, write = [], TrialRunner._convert
    monkeypatch.setattr(TrialRunner, "_convert", lambda *given: converted.append(given[2].count) or write(*given))
    best = speedtune.tune("random:count=400,size=8", **search)
    assert "Your loader is fine" in str(best)
    assert bottleneck(best._record) == {"baseline": "model", "winner": "model"}
    kinds = {stage["kind"] for stage in best._record.stages["baseline"]}
    assert {"decode", "transform"} <= kinds <= {"read", "decode", "dataset", "transform", "collate", "transfer"}
    best.loader().close()
    assert set(converted) == {100}
    assert not [entry for entry in Cache().entries() if entry.name.startswith("pack")]


class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        time.sleep(0.02)
        return torch.zeros(4), index


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, further(2)])
@pytest.mark.usefixtures("real_clock")
def test_a_slow_dataset_is_named_as_what_the_job_waits_on(ranks):
    search = {**SMALL, "num_workers": 0, "trials": 1, "step_time": 0.001, "epochs": 3, "ranks": ranks}
    record = speedtune.tune(Slow(), transform=lambda values: values + 1, **search)._record
    assert bottleneck(record)["winner"] == "data"
    assert record.waiting["winner"] > 0.5
    slowest = record.stages["baseline"][0]
    assert slowest["kind"] == "dataset"
    assert slowest["seconds"] >= 0.02 - 0.001  # less one tick of the profiler
    assert "over 3 epochs it loses" in summary(record)
    assert "time.sleep(0.02)" in record.stages["baseline"][0]["name"]
    assert "time.sleep(0.02) takes" in summary(record) and "Try next" in summary(record)


@pytest.mark.slow
@pytest.mark.usefixtures("real_clock")
def test_with_epochs_a_conversion_must_pay_for_itself(numbered, monkeypatch):
    monkeypatch.setattr(CopyBudget, "cost", lambda budget, config: budget.copy_of(config) and (1000, 3600.0))
    search = {**SMALL, "libraries": "torch,webdataset", "num_workers": 0, "trials": 4}
    assert speedtune.tune(numbered, **search, epochs=1).config.layout == "source"
    setups = {trial.params["layout"]: trial.user_attrs["job_setup_s"] for trial in studies()[0].trials}
    assert setups["source"] < 3600 <= setups["decoded"]
