"""How far the search's winner is from the optimum, beside random search and stock TPE with the same measuring time.

For each seed, half of the best fifth's extra rounds are set aside. The searches draw from the other measurements, and
the optimum is picked on those too. Winners and optimum are then scored on the rounds that were set aside.
"""

import argparse
import random
import sys
from collections import Counter
from statistics import fmean, median, quantiles

import optuna
from common import row
from recording import Recording, Run
from replay import Tape, study

from speedtune.config import Config
from speedtune.search.proposer import ORDERED, choices_in, nearest
from speedtune.search.study_log import quiet_optuna

MEDIAN, NINETIETH = 0.03, 0.10


def random_search(recording: Recording, tape: Tape, seconds: float, seed: int) -> Config:
    rates = {}
    for config in random.Random(seed).sample(recording.settings, len(recording.settings)):
        if tape.seconds < seconds:
            rates[config] = tape.measure(config)[0].rate
    return max(rates, key=rates.__getitem__)


def stock_tpe(recording: Recording, tape: Tape, seconds: float, seed: int) -> Config:
    """With Optuna's defaults. A point that does not exist is moved to the nearest that does."""
    choices, measured = choices_in(recording.settings), []
    with quiet_optuna():
        search = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed))
        while tape.seconds < seconds:
            trial = search.ask()
            point = {
                name: values[trial.suggest_int(name, 0, len(values) - 1)]
                if name in ORDERED
                else trial.suggest_categorical(name, values)
                for name, values in choices.items()
            }
            config = nearest(point, recording.settings)
            measured.append((rate := tape.measure(config)[0].rate, config))
            search.tell(trial, rate)
    return max(measured, key=lambda pair: pair[0])[1]


def regrets(recording: Recording, trials: int, seed: int, *, peers: bool) -> dict[str, float]:
    chance, sizes = random.Random(seed), Counter(run.round for run in recording.runs)
    extra = [number for number, size in sizes.items() if size < len(recording.settings)]
    aside = set(chance.sample(extra, len(extra) // 2))
    pools: dict[Config, list[Run]] = {}
    for run in recording.runs:
        if run.round not in aside:
            pools.setdefault(run.config, []).append(run)
    seen = {config: fmean(run.rate for run in runs) for config, runs in pools.items()}
    scored = {config: fmean(rates) for config, rates in recording.rates(lambda run: run.round in aside).items()}
    optimum = max(scored, key=seen.__getitem__)

    def tape() -> Tape:
        return Tape(lambda config: chance.choice(pools[config]), recording.cutoff)

    winners = {"speedtune": study(recording, ours := tape(), trials, seed).winner.config}
    if peers:
        winners["Random search"] = random_search(recording, tape(), ours.seconds, seed)
        winners["Stock TPE"] = stock_tpe(recording, tape(), ours.seconds, seed)
    return {name: 1 - (seen | scored)[config] / scored[optimum] for name, config in winners.items()}


def near_the_best(recording: Recording) -> float:
    means = [fmean(rates) for rates in recording.rates().values()]
    return sum(mean >= 0.9 * max(means) for mean in means) / len(means)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", nargs="*", default=["cifar10", "photos", "remote"])
    parser.add_argument("--seeds", type=int, default=400)
    parser.add_argument("--trials", type=int, default=50)
    parser.add_argument("--peers", action=argparse.BooleanOptionalAction, default=True)
    arguments, missed = parser.parse_args(), []
    row("Recording", "Settings", "Within 10% of the best", "Search", "Median", "90th percentile", "Mean")
    for name in arguments.recordings:
        recording = Recording.load(name)
        found = [regrets(recording, arguments.trials, seed, peers=arguments.peers) for seed in range(arguments.seeds)]
        figures = {}
        for search in found[0]:
            values = [each[search] for each in found]
            figures[search] = median(values), quantiles(values, n=10)[-1]
            shares = (f"{share:.1%}" for share in (*figures[search], fmean(values)))
            row(name, len(recording.settings), f"{near_the_best(recording):.1%}", search, *shares)
        for what, limits in {"the target": (MEDIAN, NINETIETH), **figures}.items():
            if any(ours > limit for ours, limit in zip(figures["speedtune"], limits, strict=True)):
                missed.append(f"Missed: on {name}, worse than {what}")
    print("\n".join(missed) or "All targets met.")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
