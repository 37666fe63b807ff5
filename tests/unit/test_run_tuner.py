"""The tuner of a long job, on made-up steps."""

from contextlib import ExitStack

import pytest

from speedtune.run.account import before_and_after, gain_rows, next_rows, seconds_saved
from speedtune.run.hooks import Shape
from speedtune.run.settings import Settings
from speedtune.run.stragglers import RankWaits
from speedtune.run.tuner import Tuner
from speedtune.run.windows import Step

SHAPE = Shape(2, 2, 32, is_batched=True, is_stream=False, pins=False, is_persistent=False)
SETTINGS = Settings.of(False, False, False, True, None, 0, None, None, None)


def new_tuner(closing):
    return Tuner("a", SHAPE, SETTINGS, lambda _: None, RankWaits(None, "a", closing))


@pytest.mark.parametrize(("misses", "stays_fast"), [(0, True), (20, True), (640, False)])
def test_a_job_that_finds_its_cache_nearly_full_is_not_slowed_to_compare(misses, stays_fast):
    with ExitStack() as closing:
        tuner, settings = new_tuner(closing), set()
        tuner.counts["misses"], tuner.epoch_samples = misses, 640
        for _ in range(600):
            tuner.counts["hits"] += 32
            tuner.delivered(SHAPE, Step(32, 0.005, 0.01))
            settings.add(tuner.setting.is_fast)
    assert (settings == {True}) == stays_fast


def after_an_hour():
    """The library's calls are twice as slow as usual while the search runs. Also return their seconds since."""
    with ExitStack() as closing:
        tuner, seconds, own = new_tuner(closing), 0, 0
        while seconds < 3600:
            waited = 0.005 if tuner.setting.is_fast else 0.19 if tuner.is_searching else 0.09
            own += (waited + 0.01) * (not tuner.setting.is_fast and not tuner.is_searching)
            seconds += waited + 0.01
            tuner.delivered(SHAPE, Step(32, waited, 0.01))
    return tuner, own


def test_the_baseline_steadies_as_a_job_goes_on():
    tuner, own = after_an_hour()
    before, after = before_and_after(tuner)
    assert before.rate == pytest.approx(320, rel=0.15) and after.rate == pytest.approx(32 / 0.015, rel=0.01)
    assert tuner.setting.is_fast and 7 < own < 15


def test_only_the_rank_that_reports_pays_for_it(monkeypatch):
    monkeypatch.setattr("speedtune.run.tuner.rank_and_world", lambda: (1, 2))
    assert after_an_hour()[1] == 0


def deliver(tuner, step):
    tuner.tally.samples += step.samples
    tuner.tally.away += step.away
    tuner.tally.stages["load"] += step.waited
    tuner.delivered(SHAPE, step)
    tuner.costs.delivered()


def epoch_of(batches, tuner=None):
    """Return an epoch's seconds. Two workers start in 0.05 s, and make two batches at a time."""
    seconds = 0
    for number in range(batches):
        making = 0.03 if tuner and tuner.setting.is_fast else 0.3
        waited = 0.05 + making if number == 0 else 0 if number % 2 else making - 0.02
        seconds += waited + 0.01
        if tuner:
            deliver(tuner, Step(32, waited, 0.01, waited * (number == 0)))
    return seconds


@pytest.mark.parametrize("batches", range(6, 40, 4))
def test_the_saving_is_true_wherever_epochs_start(batches):
    with ExitStack() as closing:
        tuner = new_tuner(closing)
        saved = sum(epoch_of(batches) - epoch_of(batches, tuner) for _ in range(60))
        assert seconds_saved(tuner) == pytest.approx(saved, rel=0.03)


@pytest.mark.parametrize(("calls", "rows"), [(0, ["Rate"]), (32, ["Before", "After", "Saved"])])
def test_no_gain_is_claimed_if_no_call_was_faster(calls, rows):
    with ExitStack() as closing:
        tuner = new_tuner(closing)
        tuner.counts["decode"] = calls
        epoch_of(2000, tuner)
        assert [name for name, _ in gain_rows(tuner, SETTINGS)] == rows


def test_a_job_that_ends_as_a_second_search_begins_reports_the_first():
    with ExitStack() as closing:
        tuner = new_tuner(closing)
        tuner.counts["decode"] = 32
        epoch_of(2000, tuner)
        first = gain_rows(tuner, SETTINGS)
        while not tuner.is_searching:
            deliver(tuner, Step(32, 0.1, 0.01))
        assert gain_rows(tuner, SETTINGS)[0] == first[0] and first[0][0] == "Before"


def test_one_window_of_slower_steps_is_no_saving():
    with ExitStack() as closing:
        tuner = new_tuner(closing)
        while not tuner.compared:
            deliver(tuner, Step(32, 0.001, 0.02 if tuner.setting.is_fast else 0.04))
        assert tuner.is_searching and seconds_saved(tuner) == pytest.approx(0, abs=0.01)


@pytest.mark.parametrize("batches", [24, 32, 40, 100])
def test_a_stream_that_sleeps_at_its_end_has_lost_nothing(batches, capsys):
    with ExitStack() as closing:
        tuner, saved = new_tuner(closing), 0
        tuner.counts["decode"] = 32
        for _ in range(20):
            saved += epoch_of(batches) - epoch_of(batches, tuner)
            deliver(tuner, Step(8, 5.0, 0.01))
        assert seconds_saved(tuner) == pytest.approx(saved, rel=0.1)
        assert [name for name, _ in gain_rows(tuner, SETTINGS)] == ["Rate", "Saved"]
        assert next_rows(tuner, SETTINGS, (0, 0))[0][1].startswith("20 stalls of up to 5")
    assert "searched again" not in capsys.readouterr().err
