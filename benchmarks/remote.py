"""Epoch times from a local disk, from MinIO, and from MinIO behind 17 ms and 59 ms of round trip.

The server and the proxy run on this machine, and take their share of its cores.
"""

import argparse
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
        on_disk = speedtune.tune(data, trials=arguments.trials, **search)
        with on_disk.loader() as local:
            step_time = min(epoch_seconds(local, ports["MinIO"]) for _ in range(2)) / len(local)
            os.environ.update(servers.aws_variables(ports["17 ms"]))
            in_bucket = speedtune.tune(data, cache_dir=BUCKET, step_time=step_time, trials=arguments.trials, **search)
            print(f"Step: {1000 * step_time:.0f} ms. On disk: {on_disk.config}. At 17 ms: {in_bucket.config}.")
            with in_bucket.loader() as remote:
                print(f"The data is {len(remote.dataset) / held_samples(remote):.1f} times the queue and buffers.")
                row("Tuned, with the step", "Disk", "17 ms")
                return compare(in_bucket.library, local, remote, {"17 ms": ports["17 ms"]}, step_time, arguments.rounds)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=2000, help="of images for each library's row; 0 leaves those out")
    parser.add_argument("--tuned-count", type=int, default=24_000, help="ten times what two workers hold")
    parser.add_argument("--layouts", default="encoded,decoded", help="that the tuned loaders may use")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--trials", type=int, default=12)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as home, places() as ports:
        os.environ["SPEEDTUNE_HOME"] = home
        if arguments.count:
            each_library(f"random:count={arguments.count}", ports, arguments.rounds)
        slower = tuned(f"random:count={arguments.tuned_count}", ports, arguments)
    print(f"At 17 ms the tuned loader's epoch takes {slower:.2f} times as long; the target is {TARGET:.2f}.")
    return int(slower > TARGET)


if __name__ == "__main__":
    sys.exit(main())
