"""Measure every setting of a space many times, for regret.py and false_wins.py to replay.

All settings are measured in a few shuffled rounds, and the best fifth in many more.
"""

import argparse
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from common import Workload
from recording import FOLDER, Recording, Run
from remote import BUCKET, places, servers

from speedtune import Config, UnsupportedError
from speedtune.cache.store import Cache
from speedtune.measure.hosts import pack_setup
from speedtune.measure.limits import Limits
from speedtune.measure.meter import Bound
from speedtune.measure.runner import TrialRunner
from speedtune.measure.training import Training
from speedtune.planning.candidates import candidates_for
from speedtune.planning.job import Job
from speedtune.planning.preparing import make_job, surveyed
from speedtune.planning.space import load_space
from speedtune.sources.resolve import Opener
from speedtune.system.machine import usable_cores
from speedtune.system.progress import progress

SPACES = {
    "cifar10": {"batch_size": [32, 128, 256], "num_workers": [0, 1, 2], "prefetch": 2},
    "photos": {"batch_size": [16, 32], "num_workers": [0, 1, 2, 4], "prefetch": 2},
    "remote": {
        "batch_size": [16, 32, 64],
        "num_workers": [0, 1, 2],
        "prefetch": 2,
        "libraries": "torch,torchdata,webdataset,deeplake",
    },
}


@contextmanager
def job_for(name: str, folder: Path | None) -> Iterator[Job]:
    with ExitStack() as running:
        if name == "remote":
            os.environ.update(servers.aws_variables(running.enter_context(places())["17 ms"]))
            noise = Opener.of("random:count=4000,size=128", Cache()).open()
            data, cache = servers.upload(noise.location, "s3://bench/noise"), Cache(BUCKET)
            transform = make_job(noise, None, None, Cache()).transform
        else:
            data, cache, transform = folder, Cache(), Workload(name, Path(), 0).transform()
        yield surveyed(make_job(Opener.of(data, cache).open(), transform, None, cache))


def can_run(runner: TrialRunner, config: Config) -> bool:
    try:
        runner.admit(config)
    except UnsupportedError as error:
        print(f"Left out: {config}: {error}", file=sys.stderr)
        return False
    return True


def record(name: str, job: Job, arguments: argparse.Namespace) -> Recording:
    candidates = candidates_for(job, load_space(None, SPACES[name], usable_cores()), usable_cores())
    limits = Limits(Bound(arguments.cutoff), hang_timeout=60, tolerance=2, max_disk=None)
    chance = random.Random(0)
    with TrialRunner(job, pack_setup(job, Training()), limits) as runner:
        settings = [config for config in candidates.settings if can_run(runner, config)]
        probes = [config for config in candidates.probes if config in settings]
        recording = Recording(name, arguments.cutoff, settings, candidates.baseline, probes, [])

        def rounds(configs: list[Config], first: int, count: int) -> None:
            for number in range(first, first + count):
                with progress(f"Round {number + 1}", len(configs)) as advance:
                    for done, config in enumerate(chance.sample(configs, len(configs))):
                        began = time.perf_counter()
                        rate = runner.measure(config)[0].rate
                        recording.runs.append(Run(config, number, rate, time.perf_counter() - began))
                        advance(done)
                recording.save(FOLDER / f"{name}.json")

        rounds(settings, 0, arguments.rounds)
        rates = recording.rates()
        ranked = sorted(settings, key=lambda config: -statistics.fmean(rates[config]))
        rounds(ranked[: -(-len(ranked) // 5)], arguments.rounds, arguments.repeats)
    return recording


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=SPACES)
    parser.add_argument("folder", type=Path, nargs="?", help="the images, in class folders; remote makes its own")
    parser.add_argument("--cutoff", type=float, default=1.0)
    parser.add_argument("--rounds", type=int, default=2, help="of every setting")
    parser.add_argument("--repeats", type=int, default=10, help="further rounds of the best fifth")
    arguments = parser.parse_args()
    if (arguments.folder is None) != (arguments.workload == "remote"):
        parser.error("cifar10 and photos need a folder, and remote takes none")
    with tempfile.TemporaryDirectory() as home:
        os.environ["SPEEDTUNE_HOME"] = home
        with job_for(arguments.workload, arguments.folder) as job:
            recording = record(arguments.workload, job, arguments)
    print(f"Recorded {len(recording.runs):,} runs of {len(recording.settings)} settings in {FOLDER}.")


if __name__ == "__main__":
    main()
