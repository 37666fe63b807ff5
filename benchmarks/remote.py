"""Epoch times from a local disk, from MinIO, and from MinIO behind 17 ms and 59 ms of round trip.

For the tuned loaders, the server and the proxy get half of the cores and the loader the others: a real server would
take none of the loader's.
"""

import argparse
import itertools
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import boto3
from common import alternate, ratio, row

import speedtune

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
import servers

BATCH = 32
WINDOW = 80
TARGET = 1.10
STREAMING = ("webdataset", "deeplake", "torch", "torchdata")
BUCKET = "s3://bench/cache"


def epoch_seconds(loader: Any, port: int, step_time: float = 0.0) -> float:
    """Each with new readers, so that none is served from what an earlier epoch downloaded."""
    os.environ.update(servers.aws_variables(port))
    loader._forget()
    began = time.perf_counter()
    for _ in loader:
        time.sleep(step_time)
    return time.perf_counter() - began


@contextmanager
def places() -> Iterator[dict[str, int]]:
    with ExitStack() as running:
        port = running.enter_context(servers.minio())
        delayed = {f"{ms} ms": running.enter_context(servers.Proxy(port, ms / 1000)).port for ms in (17, 59)}
        os.environ.update(servers.aws_variables(port))
        boto3.client("s3").create_bucket(Bucket="bench")
        yield {"MinIO": port, **delayed}


@contextmanager
def places_apart() -> Iterator[dict[str, int]]:
    cpus = sorted(os.sched_getaffinity(0))
    ours, theirs = multiprocessing.Pipe()

    def serve() -> None:
        ours.close()
        os.sched_setaffinity(0, cpus[len(cpus) // 2 :])
        with places() as ports:
            theirs.send(ports)
            theirs.poll(None)

    (server := multiprocessing.get_context("fork").Process(target=serve)).start()
    os.sched_setaffinity(0, cpus[: max(1, len(cpus) // 2)])
    try:
        yield ours.recv()
    finally:
        ours.send("stop")
        server.join()


def shortest_fed_step(loader: Any) -> float:
    """From the loader's own time for a batch, lengthened until the step waits for no more than 5% of its time."""

    def pace(step_time: float) -> tuple[float, float]:
        with closing(iter(loader)) as batches:
            stepping, began = 0.0, 0.0
            for number, _ in enumerate(itertools.islice(batches, 20 + WINDOW)):
                if number == 20:
                    stepping, began = 0.0, time.perf_counter()
                asked = time.perf_counter()
                time.sleep(step_time)
                stepping += time.perf_counter() - asked
            return (seconds := time.perf_counter() - began) / WINDOW, 1 - stepping / seconds

    step_time = min(pace(0.0)[0] for _ in range(2))
    for _ in range(12):
        if pace(step_time)[1] <= 0.05:
            return step_time
        step_time *= 1.1
    raise SystemExit(f"{loader.config} does not keep even a step of {1000 * step_time:.0f} ms fed.")


def compare(name: str, local: Any, remote: Any, ports: dict[str, int], step_time: float, rounds: int) -> float:
    runs = {"Disk": partial(epoch_seconds, local, ports["17 ms"], step_time)}
    times = alternate(
        runs | {place: partial(epoch_seconds, remote, port, step_time) for place, port in ports.items()}, rounds
    )
    row(name, f"{statistics.median(times['Disk']):.1f} s", *(ratio(times[place], times["Disk"])[1] for place in ports))
    return ratio(times["17 ms"], times["Disk"])[0]


def each_library(data: str, ports: dict[str, int], rounds: int) -> None:
    row("Library, with no step", "Disk", *ports)
    for library in STREAMING:
        config = speedtune.Config(library=library, layout="encoded", batch_size=BATCH, num_workers=2, prefetch=4)
        with (
            speedtune.make_loader(data, config) as local,
            speedtune.make_loader(data, config, cache_dir=BUCKET) as remote,
        ):
            compare(library, local, remote, ports, 0.0, rounds)


def held_samples(loader: Any) -> int:
    """In its queue and its shuffle buffers."""
    with closing(loader._readers.take()) as reader:
        shuffling = reader.streams.lanes * reader.streams.buffer if reader.streams else 0
    return shuffling + (loader.config.num_workers * loader.config.prefetch + 1) * BATCH


def tuned(data: str, ports: dict[str, int], arguments: argparse.Namespace) -> float:
    """Both sides are tuned over the streaming libraries' copies; only where those lie differs."""
    with tempfile.NamedTemporaryFile("w", suffix=".toml") as space:
        print(f'layouts = "{arguments.layouts}"', file=space, flush=True)
        search = {"libraries": STREAMING, "space": space.name, "batch_size": BATCH, "cutoff": 1, "seed": 0}
        # With no worker, nothing is loaded during the step, which is then never kept fed.
        search["num_workers"] = sorted({1, 2, len(os.sched_getaffinity(0))})
        on_disk = speedtune.tune(data, trials=arguments.trials, **search)
        with on_disk.loader() as local:
            step_time = shortest_fed_step(local)
            os.environ.update(servers.aws_variables(ports["17 ms"]))
            in_bucket = speedtune.tune(data, cache_dir=BUCKET, step_time=step_time, trials=arguments.trials, **search)
            print(f"Step: {1000 * step_time:.0f} ms, {step_time * len(local):.1f} s an epoch.")
            print(f"On disk: {on_disk.config}. At 17 ms: {in_bucket.config}.")
            with in_bucket.loader() as remote:
                print(f"The data is {len(remote.dataset) / held_samples(remote):.1f} times the queue and buffers.")
                row("Tuned, with the step", "Disk", "17 ms")
                return compare(in_bucket.library, local, remote, {"17 ms": ports["17 ms"]}, step_time, arguments.rounds)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=2000, help="of images for each library's row; 0 leaves those out")
    parser.add_argument("--tuned-count", type=int, default=12_000, help="at least ten times what the loader holds")
    parser.add_argument("--layouts", default="encoded,decoded", help="that the tuned loaders may use")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--trials", type=int, default=9)
    arguments = parser.parse_args()
    if arguments.count:
        with tempfile.TemporaryDirectory() as home, places() as ports:
            os.environ["SPEEDTUNE_HOME"] = home
            each_library(f"random:count={arguments.count}", ports, arguments.rounds)
    with tempfile.TemporaryDirectory() as home, places_apart() as ports:
        os.environ["SPEEDTUNE_HOME"] = home
        slower = tuned(f"random:count={arguments.tuned_count}", ports, arguments)
    print(f"At 17 ms the tuned loader's epoch takes {slower:.2f} times as long; the target is {TARGET:.2f}.")
    return int(slower > TARGET)


if __name__ == "__main__":
    sys.exit(main())
