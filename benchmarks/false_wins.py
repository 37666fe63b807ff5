"""How often a search, or the tuner in a job, claims a gain when all settings are truly equal.

The noise is each recording's own: every run of its best fifth over that setting's mean, in the order of measuring, so
that the machine's drift is kept. A study reads on from a random place.
"""

import argparse
import math
import random
import sys
from dataclasses import replace
from functools import partial
from itertools import count
from statistics import fmean, stdev

from common import row
from recording import Recording, Run
from replay import Tape, study

from speedtune.run.search import JobSearch, Measurement, Setting
from speedtune.run.windows import Window

TARGET = 0.05


def noise_in(recording: Recording) -> list[float]:
    rates = recording.rates()
    most = max(map(len, rates.values()))
    spread = math.sqrt(most / (most - 1))  # deviations from a sample's own mean are a little too small
    return [(run.rate / fmean(rates[run.config])) ** spread for run in recording.runs if len(rates[run.config]) == most]


def claims_a_gain(recording: Recording, noise: list[float], trials: int, seed: int) -> bool:
    places = count(random.Random(seed).randrange(len(noise)))
    tape = Tape(lambda config: Run(config, 0, 1000 * noise[next(places) % len(noise)], 1.0), recording.cutoff)
    decision = study(recording, tape, trials, seed)
    return decision.winner != decision.baseline


def leaves_its_setting(noise: list[float], waiting: float, seed: int) -> bool:
    """Return whether a job ends on another setting than it would keep: the fast path if it waits, or else its own."""
    places, own = count(random.Random(seed).randrange(len(noise))), Setting(False, 2, 2)
    fast = replace(own, is_fast=True, handover="floats")
    search = JobSearch(fast, own, lambda first: iter([replace(first, threads=2)]), None).run()
    setting = next(search)
    while True:
        seconds = 1 / noise[next(places) % len(noise)]
        try:
            setting = search.send(Measurement(setting, Window(1000, waiting * seconds, (1 - waiting) * seconds), False))
        except StopIteration as end:
            return end.value.setting != (fast if waiting else own)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", nargs="*", default=["cifar10", "photos", "remote"])
    parser.add_argument("--studies", type=int, default=200)
    parser.add_argument("--trials", type=int, default=50)
    arguments, shares = parser.parse_args(), []
    row("Recording", "Noise of one run", "Searches", "Jobs that wait", "Jobs that do not")
    for name in arguments.recordings:
        noise = noise_in(recording := Recording.load(name))
        tries = [partial(claims_a_gain, recording, noise, arguments.trials)]
        tries += [partial(leaves_its_setting, noise, waiting) for waiting in (0.5, 0.0)]
        wins = [sum(map(each, range(arguments.studies))) for each in tries]
        shares.append(max(wins) / arguments.studies)
        row(name, f"{stdev(noise):.0%}", *(f"{each} of {arguments.studies}" for each in wins))
    print(f"At worst {max(shares):.1%}; the target is {TARGET:.0%}.")
    return int(max(shares) > TARGET)


if __name__ == "__main__":
    sys.exit(main())
