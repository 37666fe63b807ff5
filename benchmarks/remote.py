"""Epoch times from a local disk, from MinIO, and from MinIO behind 17 ms and 59 ms of round trip.

The server and the proxy run on this machine, and take their share of its cores.
"""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import boto3
from common import alternate, ratio, row
from delay import delayed

import speedtune
from speedtune.cache.store import Cache
from speedtune.libraries.registry import get_library

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
import servers

BATCH = 32
TARGETS = {"the first epoch": 1.10, "a later epoch": 1.03}
LATER = "17 ms, later epochs"
STREAMING = ("webdataset", "deeplake", "torch", "torchdata")
BUCKET = "s3://bench/cache"
FED = 0.05
"""The share of an epoch that a step may wait, and still count as kept fed."""


def forget_downloads() -> None:
    for path in Cache().root.glob("downloads-*/data/*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def epoch(loader: Any, port: int, step_time: float = 0.0, *, is_first: bool = True) -> tuple[float, float]:
    """Its seconds, and the share spent waiting. It has new readers, and unless it is a first one, the kept files."""
    os.environ.update(servers.aws_variables(port))
    loader.readers.forget()
    if is_first and loader.readers.copy.remote:
        forget_downloads()
    began, stepping = time.perf_counter(), 0.0
    for _ in loader:
        stepping -= time.perf_counter()
        time.sleep(step_time)
        stepping += time.perf_counter()
    seconds = time.perf_counter() - began
    return seconds, 1 - stepping / seconds


def shortest_step_kept_fed(loader: Any, port: int) -> float:
    """From the loader's own time for a batch, a tenth longer each time."""
    step_time = min(epoch(loader, port)[0] for _ in range(2)) / len(loader)
    while epoch(loader, port, step_time)[1] > FED:
        step_time *= 1.1
    return step_time


@contextmanager
def places() -> Iterator[dict[str, int]]:
    with ExitStack() as running:
        port = running.enter_context(servers.minio())
        far = {f"{ms} ms": running.enter_context(delayed(port, ms / 1000)) for ms in (17, 59)}
        os.environ.update(servers.aws_variables(port))
        boto3.client("s3").create_bucket(Bucket="bench")
        yield {"MinIO": port, **far}


def compare(name: str, local: Any, remote: Any, ports: dict[str, int], step_time: float, rounds: int) -> list[float]:
    """Gives the times at 17 ms over those from the disk: of a first epoch, and of a later one."""
    waits: dict[str, list[float]] = defaultdict(list)

    def timed(place: str) -> float:
        loader, port = local if place == "Disk" else remote, ports.get(place, ports["17 ms"])
        seconds, waiting = epoch(loader, port, step_time, is_first=place != LATER)
        waits[place].append(waiting)
        return seconds

    times = alternate({place: partial(timed, place) for place in ("Disk", *ports, LATER)}, rounds)
    ratios = {place: ratio(times[place], times["Disk"]) for place in (*ports, LATER)}
    row(name, f"{statistics.median(times['Disk']):.1f} s", *(shown for _, shown in ratios.values()))
    if step_time:
        row("The step waits for", *(f"{statistics.median(shares):.0%}" for shares in waits.values()))
    return [ratios["17 ms"][0], ratios[LATER][0]]


def each_library(data: str, ports: dict[str, int], rounds: int) -> None:
    row("Library, with no step", "Disk", *ports, LATER)
    for library in STREAMING:
        setting: dict[str, Any] = {"layout": "encoded", "batch_size": BATCH, "num_workers": 2, "prefetch": 4}
        config = speedtune.Config(library=library, options=get_library(library).bucket_options, **setting)
        with (
            speedtune.make_loader(data, config) as local,
            speedtune.make_loader(data, config, cache_dir=BUCKET) as remote,
        ):
            compare(library, local, remote, ports, 0.0, rounds)


def held_samples(loader: Any) -> int:
    """In its queue, its shuffle buffers and the blocks that it downloads ahead."""
    with closing(loader.readers.take()) as reader:
        shuffling = reader.streams.lanes * reader.streams.buffer if reader.streams else 0
    ahead = get_library(loader.config.library).read_ahead(loader.readers.plan)
    return shuffling + ahead + (loader.config.num_workers * loader.config.prefetch + 1) * BATCH


def tuned(data: str, layouts: str, ports: dict[str, int], arguments: argparse.Namespace) -> list[float]:
    """Both sides are tuned over the streaming libraries' copies; only where those lie differs."""
    with tempfile.NamedTemporaryFile("w", suffix=".toml") as space:
        print(f'layouts = "{layouts}"', file=space, flush=True)
        search = {"libraries": STREAMING, "space": space.name, "batch_size": BATCH, "cutoff": 1, "seed": 0}
        # With no workers, loading cannot overlap the step, however long that is.
        on_disk = speedtune.tune(data, trials=arguments.trials, num_workers=(1, 2, 4), **search)
        with on_disk.loader() as local:
            step_time = shortest_step_kept_fed(local, ports["MinIO"])
            os.environ.update(servers.aws_variables(ports["17 ms"]))
            in_bucket = speedtune.tune(data, cache_dir=BUCKET, step_time=step_time, trials=arguments.trials, **search)
            with in_bucket.loader() as remote:
                step_time = shortest_step_kept_fed(local, ports["MinIO"])  # again, since the machine drifts
                print(f"Step: {1000 * step_time:.0f} ms. On disk: {on_disk.config}. At 17 ms: {in_bucket.config}.")
                print(f"The data is {len(remote.dataset) / held_samples(remote):.1f} times the queue and buffers.")
                row(f"Tuned over {layouts}", "Disk", "17 ms", LATER)
                return compare(in_bucket.library, local, remote, {"17 ms": ports["17 ms"]}, step_time, arguments.rounds)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=4000, help="of images for each library's row; 0 leaves those out")
    parser.add_argument("--tuned-count", type=int, default=24_000, help="ten times what two workers hold")
    parser.add_argument("--layouts", nargs="*", default=["encoded", "encoded,decoded"], help="for each tuned pair")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--trials", type=int, default=12)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as home, places() as ports:
        os.environ["SPEEDTUNE_HOME"] = home
        if arguments.count:
            each_library(f"random:count={arguments.count}", ports, arguments.rounds)
        slower = {
            each: tuned(f"random:count={arguments.tuned_count}", each, ports, arguments) for each in arguments.layouts
        }
    missed = [
        f"Missed: tuned over {layouts}, {epoch} at 17 ms takes {times:.2f} times as long, and the target is {most:.2f}."
        for layouts, both in slower.items()
        for (epoch, most), times in zip(TARGETS.items(), both, strict=True)
        if times > most
    ]
    print("\n".join(missed) or "All targets met.")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
