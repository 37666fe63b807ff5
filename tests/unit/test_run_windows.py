"""What a window counts, and what the search makes of windows. The steps are made up."""

import pytest

from speedtune.run.cycles import Cycles
from speedtune.run.search import JobSearch, Measurement, Setting
from speedtune.run.windows import Step, Window, WindowCollector
from speedtune.search import winner as rule

pytestmark = pytest.mark.usefixtures("full_finals")
OWN, FAST, THREADS = Setting(False, 2, 2), Setting(True, 2, 2), Setting(True, 2, 2, threads=2)


def measured(steps, skipped=0):
    meter = WindowCollector(skipped)
    return next(filter(None, (meter.add(step, 2, 4) for step in steps)))


def waiting(count):
    return [Step(10, 0.03, 0.01)] * count


@pytest.mark.parametrize("pause", [0.08, 2.0, 60.0])
def test_a_pause_and_the_batches_made_during_it_decide_nothing(pause):
    ready = [Step(10, 0.0, pause), *[Step(10, 0.0, 0.01)] * 3]
    window = measured([*waiting(12), *ready, *waiting(100)])
    assert (window.rate, window.waiting) == pytest.approx((250, 0.75))


def test_batches_that_were_made_with_another_setting_decide_nothing():
    assert measured([*[Step(10, 0.5, 0.01)] * 5, *waiting(100)], skipped=5).rate == pytest.approx(250)


def test_starting_workers_counts_in_short_passes():
    assert measured([Step(10, 0.65, 0.0), *waiting(9)] * 2).rate == pytest.approx(100, rel=0.02)


def test_batches_that_are_fetched_together_do_not_look_like_waiting():
    accumulated = [Step(10, 0.001, 0.4), *[Step(10, 0.001, 0.0)] * 3]
    assert not measured(accumulated * 2000).waits


@pytest.mark.parametrize("length", [4, 32])
def test_under_accumulation_a_step_is_a_whole_cycle(length):
    """The loop gathers its batches in no time, and then trains on them all."""
    cycles, meter, windows = Cycles(), WindowCollector(), []
    for step in ([Step(8, 0.032, 0.0)] * (length - 1) + [Step(8, 0.032, 0.1 * length)]) * 20:
        meter = WindowCollector(0, cycles.length) if cycles.add(step) else meter
        if not cycles.is_open and (window := meter.add(step, 0, 0)):
            windows.append((window.rate, window.waiting))
            meter = WindowCollector(0, cycles.length)
    assert len(windows) > 3 and windows == [pytest.approx((8 / 0.132, 0.032 / 0.132))] * len(windows)


def test_a_setting_wins_by_its_rate_or_by_leaving_the_waiting_to_another_rank():
    own = Window(100, 0.5, 0.5)
    assert [
        rule.beats([each.gain_over(own)] * rule.ROUNDS) for each in (Window(102, 0.5, 0.5), Window(110, 0.5, 0.5))
    ] == [False, True]
    assert [
        rule.beats([each.gain_over(own)] * rule.ROUNDS) for each in (Window(100, 0.1, 0.9), Window(80, 0.1, 0.9))
    ] == [True, False]


def searched(waited, most_workers=None, filling=0):
    """Return the winner and the settings tried, for a job whose 100 samples wait `waited(setting)` seconds."""
    search = JobSearch(FAST, OWN, lambda first: iter([THREADS]), most_workers and (lambda: most_workers))
    measuring, tried = search.run(), []
    setting = next(measuring)
    while True:
        tried.append(setting)
        try:
            setting = measuring.send(Measurement(setting, Window(100, waited(setting), 1.0), len(tried) <= filling))
        except StopIteration as end:
            return end.value.setting, tried


def test_the_fast_path_comes_first_and_is_judged_once_its_cache_is_full():
    winner, tried = searched({OWN: 5, FAST: 1, THREADS: 1}.get, filling=3)
    assert (winner, tried) == (FAST, [*[FAST] * 4, OWN, THREADS, THREADS, FAST, FAST, THREADS])


@pytest.mark.parametrize(("waits", "winner"), [((5, 1, 0.5), THREADS), ((1, 2, 2), OWN), ((0, 0, 0), OWN)])
def test_the_fastest_setting_wins_and_a_job_that_does_not_wait_keeps_its_own(waits, winner):
    assert searched(dict(zip((OWN, FAST, THREADS), waits, strict=True)).get)[0] == winner


def test_one_lucky_window_does_not_win():
    luck = iter([0.2, 1.1, 1.0, 1.1, 0.95])
    assert searched(lambda setting: next(luck) if setting == THREADS else {OWN: 5, FAST: 1}[setting])[0] == FAST


@pytest.mark.parametrize(("most", "workers"), [(None, 2), (2, 2), (6, 6), (64, 16)])
def test_workers_are_searched_only_if_asked_and_within_their_limit(most, workers):
    winner, tried = searched(lambda setting: (16 if setting.is_fast else 64) / min(16, setting.workers), most)
    assert winner.workers == workers
    assert max(setting.workers for setting in tried) <= (most or 2)


def test_a_lead_that_rests_on_one_long_wait_is_a_tie():
    slow, stall = measured([Step(10, 0.09, 0.01)] * 99), [Step(10, 5, 0.01)]
    assert measured(waiting(9) + stall + waiting(99)).gain_over(slow) == 0
    assert measured([Step(10, 0.2, 0.01), *stall] + [Step(10, 0.2, 0.01)] * 99).gain_over(slow) < -1
