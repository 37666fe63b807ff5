"""Measure the leaders and the baseline afresh, in alternating rounds, and name the winner.

The best trial of a search is partly the luckiest, so no figure from the search is reported as the result.
"""

import math
import statistics
from collections.abc import Callable, Sequence

from speedtune.config import Config
from speedtune.store.record import Score

ROUNDS = 5
LEADERS = 3
_TIE = 0.03
"""Settings closer than this are equal, however steady the machine."""
_T_LIMIT = 3.19
"""Student's t for five rounds: 5%, one-sided, shared among the three leaders."""
_OUT_OF_REACH = 0.8

BaselineAt = Callable[[int], Config]


def run_finals(
    leaders: Sequence[Config], baseline_at: BaselineAt, measure: Callable[[Config], float | None]
) -> list[Score]:
    """The scores of those that lasted every round. `measure` gives None for a failure, which drops the setting."""
    rates: dict[Config, list[float]] = {config: [] for config in leaders}
    rates |= {baseline_at(config.batch_size): [] for config in leaders}
    for number in range(ROUNDS):
        for config in list(rates)[:: -1 if number % 2 else 1]:
            if (rate := measure(config)) is None:
                del rates[config]
            else:
                rates[config].append(rate)
        standing = {config: statistics.fmean(rates[config]) for config in leaders if config in rates}
        if number >= 1 and standing:
            kept = [config for config, rate in standing.items() if rate >= _OUT_OF_REACH * max(standing.values())]
            kept += [baseline_at(config.batch_size) for config in kept]
            rates = {config: each for config, each in rates.items() if config in kept}
    return [Score(config, each) for config, each in rates.items()]


def choose(scores: Sequence[Score], baseline_at: BaselineAt, may_win: Callable[[Config], bool]) -> Score | None:
    """The fastest. A tie goes to the smaller batch, then to the setting that uses less, and any tie to the baseline."""
    eligible = [score for score in scores if may_win(score.config)]
    if not eligible:
        return None
    top = max(eligible, key=lambda score: score.rate)
    winner = min((score for score in eligible if not _beats(top, score, 1.0)), key=_thrift)
    baseline = next((score for score in eligible if score.config == baseline_at(winner.config.batch_size)), None)
    if baseline is None or _beats(winner, baseline, _T_LIMIT):
        return winner
    return top if top.config.batch_size == baseline.config.batch_size and _beats(top, baseline, _T_LIMIT) else baseline


def _beats(one: Score, other: Score, standard_errors: float) -> bool:
    gains = [math.log(ratio) for ratio in one.ratios(other)]
    error = statistics.stdev(gains) / math.sqrt(len(gains))
    return statistics.fmean(gains) > max(math.log1p(_TIE), standard_errors * error)


def _thrift(score: Score) -> tuple[object, ...]:
    config = score.config
    return config.batch_size, config.layout != "source", config.num_workers, config.prefetch, -score.rate
