"""Who wins, with made-up rates in place of trials."""

import random
from collections import Counter

import pytest

from speedtune import Config
from speedtune.measure.meter import Reading
from speedtune.measure.process.client import Fault
from speedtune.planning.candidates import Candidates
from speedtune.search.finals_runner import FinalsRunner
from speedtune.search.goal import Goal
from speedtune.search.study_log import Trial
from speedtune.search.winner import LEAST_ROUNDS, ROUNDS
from speedtune.system.deadline import OutOfTime

pytestmark = pytest.mark.usefixtures("full_finals")


def baseline_at(size):
    return Config(library="torch", layout="source", batch_size=size, num_workers=4)


def setting(size=64, workers=2):
    return Config(library="other", layout="decoded", batch_size=size, num_workers=workers)


class MadeUpRunner:
    """The baseline gives 100, and a rate of None is a crash."""

    def __init__(self, rates, noise=0.0, seed=0, runs=1000, setup=0.0):
        self.rates, self.noise, self.chance, self.runs, self.setup = rates, noise, random.Random(seed), runs, setup
        self.order = []

    def rate(self, config):
        return self.rates.get(config, 100) * self.chance.lognormvariate(0, self.noise)

    def why_too_big(self, config):
        return None

    admit = why_too_big

    def job_setup(self, config, rate):
        return self.setup * (config.library == "other")

    def measure(self, config, part="both", brief=False):
        if len(self.order) == self.runs:
            raise OutOfTime
        self.order.append(config)
        if self.rates.get(config, 100) is None:
            raise Fault("it crashed")
        return Reading(self.rate(config), 0.0, 0.0), None


def decide(runner, searched=None, seconds=0.0, **goal):
    searched = searched or {config: runner.rate(config) for config in (baseline_at(64), *runner.rates)}
    trials = [
        Trial(config, "complete", rate, seconds=seconds, setup=runner.job_setup(config, rate))
        for config, rate in searched.items()
    ]
    trials += [Trial(setting(workers=99), "failed")] * (50 - len(trials))
    candidates = Candidates(list(searched), baseline_at(64), [], {}, {})
    return FinalsRunner(candidates, runner, trials, Goal(**goal), has_step=False).decide()


def winner(rates, **goal):
    return decide(MadeUpRunner(rates), **goal).winner.config


def test_rounds_alternate_the_baseline_has_the_winners_batch_size_and_no_figure_is_the_searchs():
    decision = decide(runner := MadeUpRunner({setting(32): 200}), searched={setting(32): 999})
    assert runner.order[:4] == [setting(32), baseline_at(32), baseline_at(32), setting(32)]
    assert (decision.winner.rates, decision.baseline.rates) == ([200] * 3, [100] * 3)


def test_ties_go_to_the_baseline_then_to_the_smaller_batch_then_to_fewer_workers():
    assert winner({setting(): 102.5}) == baseline_at(64)
    assert winner({setting(): 110}) == setting()
    assert winner({setting(128): 202, setting(32): 200}) == setting(32)
    assert winner({setting(workers=8): 202, setting(workers=1): 200}) == setting(workers=1)
    assert winner({setting(workers=8): 220, setting(workers=1): 200}) == setting(workers=8)
    assert winner({setting(): 50}, may_win=lambda config: config.library == "other") == setting()


def test_close_leaders_get_more_rounds_than_one_that_was_lucky():
    close, lucky = [setting(workers=1), setting(workers=2)], setting(workers=3)
    runner = MadeUpRunner({close[0]: 200, close[1]: 201, lucky: 130}, noise=0.03)
    assert decide(runner, searched={close[0]: 200, close[1]: 200, lucky: 210}).winner.config in close
    runs = Counter(runner.order)
    assert runs[lucky] == 2 < min(runs[config] for config in close)


def test_an_open_duel_gets_more_rounds_and_a_clear_one_does_not():
    def rounds(rate):
        return {len(decide(MadeUpRunner({setting(): rate}, 0.1, seed)).winner.rates) for seed in range(30)}

    assert rounds(110) >= {ROUNDS, 2 * ROUNDS}
    assert rounds(300) == {LEAST_ROUNDS}
    assert rounds(800) == {LEAST_ROUNDS - 1}
    assert decide(MadeUpRunner({setting(): 800})).confirmed
    assert len(decide(MadeUpRunner({setting(): 80}), searched={setting(): 200}).winner.rates) == LEAST_ROUNDS


@pytest.mark.parametrize(("gain", "least", "most"), [(1.0, 0, 0.05), (2.0, 0.98, 1)])
def test_noise_is_rarely_taken_for_a_gain_and_a_real_gain_is_found(gain, least, most):
    leaders = {setting(workers=workers): 100 * gain for workers in (1, 2, 3)}
    claims = [decide(MadeUpRunner(leaders, 0.1, seed)).winner.config.library == "other" for seed in range(500)]
    assert least <= sum(claims) / len(claims) <= most


def test_when_the_leaders_fail_the_next_one_wins_and_a_failed_baseline_is_unknown():
    runner = MadeUpRunner(
        {setting(workers=1): None, setting(workers=2): None, setting(workers=3): 150, baseline_at(64): None}
    )
    decision = decide(runner, searched={setting(workers=1): 900, setting(workers=2): 800, setting(workers=3): 150})
    assert (decision.winner.config, decision.baseline) == (setting(workers=3), None)


@pytest.mark.parametrize(
    ("runs", "rates", "confirmed"),
    [(10, [120] * 5, True), (5, [120, 120], False), (1, [250], False), (0, [250], False)],
)
def test_the_deadline_leaves_whole_rounds_or_else_the_searchs_figures(runs, rates, confirmed):
    decision = decide(MadeUpRunner({setting(): 120}, runs=runs), searched={setting(): 250, baseline_at(64): 100})
    assert (decision.winner.rates, decision.baseline.rates, decision.confirmed) == (
        rates,
        [100] * len(rates),
        confirmed,
    )


def test_a_setting_first_measured_in_a_round_that_the_deadline_cuts_short_is_the_result():
    def decided(runs):
        candidates = Candidates([setting()], baseline_at(64), [setting()], {}, {})
        runner, goal = MadeUpRunner({setting(): 120}, runs=runs), Goal(lambda config: config == setting())
        return FinalsRunner(candidates, runner, [Trial(baseline_at(64), "complete", 90)], goal, False).decide()

    decision = decided(runs=1)
    assert (decision.winner.rates, decision.baseline.rates, decision.confirmed) == ([120], [90], False)
    assert decided(runs=0) is None


@pytest.mark.parametrize(("seconds", "said"), [(2.0, False), (120.0, True)])
def test_long_finals_are_announced(capsys, seconds, said):
    decide(MadeUpRunner({setting(): 200}), seconds=seconds)
    assert ("The finals take 10 more runs, about 20 min" in capsys.readouterr().err) == said


@pytest.mark.parametrize(("samples", "expected"), [(1000, baseline_at(64)), (100_000, setting()), (None, setting())])
def test_a_short_job_does_not_pay_for_a_long_conversion(samples, expected):
    assert decide(MadeUpRunner({setting(): 1000}, setup=60), samples=samples).winner.config == expected
