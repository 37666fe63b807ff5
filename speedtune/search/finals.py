"""Pick the winner with heats among the leaders, and then a duel of their winner with the baseline.

The best trial of a search is partly the luckiest, and so is the winner of the heats. So the duel starts afresh, and
only its figures are reported. All comparisons are of logarithms within a round, where the machine's drift cancels.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from statistics import fmean

from speedtune.config import Config
from speedtune.search import winner
from speedtune.system.deadline import OutOfTime

_LEADERS = 5
_IN_REACH = 0.7
_HEAT_ROUNDS = 10
_BEHIND_ERRORS = 1.3
_TIE = math.log(1.02)

Measure = Callable[[Config], float | None]
"""A measure runs a setting again and returns its merit, or None for a failure, which drops the setting."""


def entrants(merits: Mapping[Config, float]) -> dict[Config, float]:
    """Return the search's leaders, and the most frugal setting that is tied with the first."""
    ranked = sorted(merits, key=lambda config: -merits[config])
    top = merits[ranked[0]]
    frugal = min((config for config in ranked if math.log(top / merits[config]) <= _TIE), key=thrift)
    return {config: merits[config] for config in (*ranked[:_LEADERS], frugal) if merits[config] >= _IN_REACH * top}


def heats(entered: Mapping[Config, float], measure: Measure, runs: int) -> Config | None:
    """Race the entrants for up to `runs` runs, dropping clear losers. Return the winner, or None if all failed."""
    logs = {config: [math.log(merit)] for config, merit in entered.items()}
    racing, most = list(logs), len(logs)
    with suppress(OutOfTime):
        for number in range(_HEAT_ROUNDS):
            if len(racing) < 2 or len(racing) > runs:
                break
            runs -= len(racing)
            merits = {}
            for config in racing[:: -1 if number % 2 else 1]:
                if merit := measure(config):
                    merits[config] = merit
                else:
                    racing.remove(config)
            for config, merit in merits.items():
                logs[config].append(math.log(merit))
            racing.sort(key=lambda config: -fmean(logs[config]))
            if number and len(racing) > 1:
                error, most = _error([logs[config] for config in racing]), max(2, most - 1)
                floor = fmean(logs[racing[0]]) - max(_TIE, _BEHIND_ERRORS * error)
                racing = [config for config in racing[:most] if fmean(logs[config]) >= floor]
                if error < _TIE / 2:  # The remaining settings are known to be tied.
                    break
    if not racing:
        return None
    top = max(fmean(logs[config]) for config in racing)
    return min((config for config in racing if top - fmean(logs[config]) <= _TIE), key=thrift)


def _error(table: Sequence[Sequence[float]]) -> float:
    """Return the standard error of the difference of two rows' means, estimated from the noise of all rows."""
    rounds, grand = len(table[0]), fmean(map(fmean, table))
    columns = [fmean(column) for column in zip(*table, strict=True)]
    squares = sum(
        (value - fmean(row) - column + grand) ** 2 for row in table for value, column in zip(row, columns, strict=True)
    )
    return math.sqrt(2 * squares / ((len(table) - 1) * (rounds - 1)) / rounds)


def duel(
    challenger: Config,
    baseline: Config,
    measure: Measure,
    *,
    may_extend: bool = True,
    after_round: Callable[[int], None] = lambda number: None,
) -> dict[Config, list[float]]:
    """Return each surviving setting's merit by round. The two may be the same. A deadline keeps only whole rounds."""
    merits: dict[Config, list[float]] = {challenger: [], baseline: []}
    with suppress(OutOfTime):
        for number in range(2 * winner.ROUNDS):
            gains = winner.gains_of(*merits.values())
            if number < winner.ROUNDS and winner.is_decided(gains):
                break
            if number == winner.ROUNDS and not (may_extend and winner.is_open(gains)):
                break
            found = {}
            for config in list(merits)[:: -1 if number % 2 else 1]:
                if merit := measure(config):
                    found[config] = merit
                elif config == challenger:
                    return {}
                else:
                    del merits[config]
            for config, merit in found.items():
                merits[config].append(merit)
            after_round(number)
    return merits


def thrift(config: Config) -> tuple[object, ...]:
    """Return the sort key that breaks ties: the smaller batch first, then the setting that uses fewer resources."""
    return config.batch_size, config.layout != "source", config.num_workers, config.prefetch
