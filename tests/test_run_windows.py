"""What a window counts, and what the search makes of windows. The steps are made up."""

import pytest

from speedtune.integrate.savings import Savings
from speedtune.integrate.windows import Meter, Step, Window


def measured(steps, batches=None, passes=1):
    meter = Meter()
    for _ in range(passes):
        meter.begin_pass()
        for step in steps:
            meter.add(step, 2, 4, batches)
            if meter.window:
                return meter.window
    meter.begin_pass()
    return meter.window


def waiting(count):
    return [Step(10, 0.03, 0.01)] * count


@pytest.mark.parametrize("pause", [0.08, 2.0, 60.0])
def test_a_pause_and_the_batches_made_during_it_decide_nothing(pause):
    ready = [Step(10, 0.0, pause), *[Step(10, 0.0, 0.01)] * 3]
    window = measured([*waiting(12), *ready, *waiting(100)])
    assert (window.rate, window.waiting) == pytest.approx((250, 0.75))


def test_compilation_and_starting_workers_decide_nothing_in_a_long_pass():
    assert measured([Step(10, 3.0, 0.0), Step(10, 0.0, 40.0), *waiting(100)]).rate == pytest.approx(250)


def test_starting_workers_counts_in_short_passes():
    assert measured([Step(10, 0.64, 0.0), *waiting(9)], 10, passes=2).rate == pytest.approx(100)


def test_batches_that_are_fetched_together_do_not_look_like_waiting():
    accumulated = [Step(10, 0.001, 0.4), *[Step(10, 0.001, 0.0)] * 3]
    assert not measured(accumulated * 2000).waits


def test_a_setting_wins_by_its_rate_or_by_leaving_the_waiting_to_another_rank():
    own = Window(100, 0.5, 0.5)
    assert [each.beats(own) for each in (Window(103, 0.5, 0.5), Window(110, 0.5, 0.5))] == [False, True]
    assert [each.beats(own) for each in (Window(100, 0.1, 0.9), Window(80, 0.1, 0.9))] == [True, False]


@pytest.mark.parametrize(
    ("away", "lost"), [([0.01, 0.01], 0), ([0.01, 600, 0.01], 3), ([0.51, 0.01, 0.51], 1), ([5.01] * 4, 18)]
)
def test_the_time_saved_pays_for_steps_that_a_search_slowed_and_little_for_a_checkpoint(away, lost):
    before, savings = Window(10, 0.03, 0.01), Savings()
    for seconds in away:
        savings.add(Step(10, 0.03, seconds), before, is_tuned=False, is_searching=True)
    for _ in range(100):
        savings.add(Step(10, 0.0, 0.015), before, is_tuned=True, is_searching=False)
    assert savings.seconds(before, Window(10, 0.0, 0.015)) == pytest.approx(2.5 - lost)
