"""A tuned loader beside LitData and SPDL pipelines that are written as their own docs do, on a disk and from MinIO.

All crop photos at random to 224, flip and normalise them. From MinIO, each side starts a first epoch with nothing on
the disk. SPDL needs FFmpeg's libraries.
"""

import argparse
import os
import random
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"

import boto3
import botocore.config
import litdata
import spdl.io
import torch
from common import MEAN, STD, Workload, alternate, ratio, row
from PIL import Image
from remote import BUCKET, STREAMING, forget_downloads, servers
from spdl.pipeline import PipelineBuilder
from torchvision.transforms import v2

import speedtune

litdata.streaming.downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # it has no setting for a server without TLS
BATCH, WORKERS, DOWNLOADS = 32, 2, 16
PEERS = "LitData", "SPDL"
_SCALE, _SHIFT = (torch.tensor(each).view(3, 1, 1) for each in ([1 / 255 / std for std in STD], MEAN))
_SHIFT /= -torch.tensor(STD).view(3, 1, 1)


def as_a_sample(pair: tuple[str, int]) -> dict[str, Any]:
    """LitData keeps an opened JPEG's own bytes."""
    return {"image": Image.open(pair[0]), "label": pair[1]}


_MOVES = v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()
_TO_FLOAT = v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD, inplace=True)
LITDATA_STEPS = (
    v2.Compose([v2.ToImage(), v2.RGB(), *_MOVES, *_TO_FLOAT]),
    v2.Compose([v2.ToPILImage(), v2.RGB(), *_MOVES, v2.ToImage(), *_TO_FLOAT]),
)
"""It decodes to tensors. Which of these is faster depends on the processor."""


class Photos(litdata.StreamingDataset):
    steps: Any

    def __getitem__(self, index: Any) -> Any:
        sample = super().__getitem__(index)
        return self.steps(sample["image"]), sample["label"]


def with_litdata(steps: Any, place: str, cache: Path | None = None) -> Iterable[Any]:
    options = {"cache_dir": str(cache), "storage_options": {"endpoint_url": os.environ["AWS_ENDPOINT_URL"]}}
    dataset = Photos(place, shuffle=True, **(options if cache else {}))
    dataset.steps = steps
    return litdata.StreamingDataLoader(dataset, batch_size=BATCH, num_workers=WORKERS)


def decoded(pair: tuple[Any, int]) -> tuple[Any, int]:
    """FFmpeg crops, scales and flips as it decodes."""
    packets, side = spdl.io.demux_image(pair[0]), "min(i{0}\\,sqrt(iw*ih*{1:.4f}))"
    area, shape = random.uniform(0.08, 1), (4 / 3) ** random.uniform(-1, 1)
    box = f"{side.format('w', area * shape)}:{side.format('h', area / shape)}"
    crop = f"crop={box}:(iw-ow)*{random.random():.4f}:(ih-oh)*{random.random():.4f}"
    steps = [crop, "scale=224:224:flags=bilinear", *["hflip"] * (random.random() < 0.5), "format=pix_fmts=rgb24"]
    return spdl.io.decode_packets(packets, filter_desc=",".join(steps)), pair[1]


def collated(pairs: list[tuple[Any, int]]) -> Any:
    frames, labels = zip(*pairs, strict=True)
    images = spdl.io.to_torch(spdl.io.convert_frames(list(frames))).permute(0, 3, 1, 2)
    return images.to(torch.float32, memory_format=torch.contiguous_format).mul_(_SCALE).add_(_SHIFT), torch.tensor(
        labels
    )


def with_spdl(samples: list[tuple[str, int]], download: Callable[[Any], Any] | None = None) -> Iterator[Any]:
    builder = PipelineBuilder().add_source(random.sample(samples, len(samples)))
    builder = builder.pipe(download, concurrency=DOWNLOADS) if download else builder
    builder = builder.pipe(decoded, concurrency=WORKERS).aggregate(BATCH).pipe(collated).add_sink(4)
    pipeline = builder.build(num_threads=WORKERS + 1 + DOWNLOADS * bool(download), max_failures=0)
    with pipeline.auto_stop():
        yield from pipeline.get_iterator(timeout=60)


def epoch_rate(batches: Callable[[], Iterable[Any]], count: int, before: Callable[[], object] = lambda: None) -> float:
    before()
    began, samples = time.perf_counter(), 0
    for images, _ in batches():
        assert images.shape[1:] == (3, 224, 224)
        samples += len(images)
    assert samples == count
    return count / (time.perf_counter() - began)


def compare(place: str, runs: dict[str, Callable[[], float]], rounds: int) -> list[str]:
    rates, behind = alternate(runs, rounds), []
    for side in [side for side in runs if side not in PEERS]:
        leads = {peer: ratio(rates[side], rates[peer]) for peer in PEERS}
        row(place, side, f"{statistics.median(rates[side]):,.0f}", *(shown for _, shown in leads.values()))
        behind += [f"Behind {peer}: {side}, from {place}" for peer, (lead, _) in leads.items() if lead < 1]
    return behind


@contextmanager
def our_sides(dataset: Any, **search: Any) -> Iterator[dict[str, Callable[[], Any]]]:
    """The winner, and the same setting on JPEGs, which it then decodes in every epoch as the peers do."""
    best = speedtune.tune(dataset, **search)
    on_jpegs = replace(best.config, layout="encoded")
    with (
        best.loader() as winner,
        speedtune.make_loader(dataset, on_jpegs, cache_dir=search.get("cache_dir")) as encoded,
    ):
        yield {str(on_jpegs): lambda: encoded, str(best.config): lambda: winner}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="photos of mixed sizes in class folders")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--trials", type=int, default=6)
    arguments, behind = parser.parse_args(), []
    dataset = Workload("photos", arguments.photos, BATCH).dataset()
    samples, count = dataset.samples, len(dataset)
    search = {"libraries": STREAMING, "batch_size": BATCH, "trials": arguments.trials, "cutoff": 1, "seed": 0}
    with tempfile.TemporaryDirectory() as folder, servers.minio() as port:
        os.environ.update(servers.aws_variables(port), SPEEDTUNE_HOME=folder)
        # litdata.optimize empties these two folders, which by default are /tmp/chunks and /tmp/data.
        os.environ.update(DATA_OPTIMIZER_CACHE_FOLDER=f"{folder}/a", DATA_OPTIMIZER_DATA_CACHE_FOLDER=f"{folder}/b")
        client = boto3.client("s3", config=botocore.config.Config(max_pool_connections=DOWNLOADS))
        client.create_bucket(Bucket="bench")
        chunks, cache = f"{folder}/chunks", Path(folder, "litdata")
        litdata.optimize(as_a_sample, samples, chunks, chunk_bytes="16MB", num_workers=1, verbose=False)
        servers.upload(chunks, "s3://bench/litdata")
        servers.upload(arguments.photos, "s3://bench/photos")

        def download(pair: tuple[str, int]) -> tuple[bytes, int]:
            key = f"photos/{Path(pair[0]).relative_to(arguments.photos)}"
            return client.get_object(Bucket="bench", Key=key)["Body"].read(), pair[1]

        steps = max(LITDATA_STEPS, key=lambda each: epoch_rate(partial(with_litdata, each, chunks), count))
        row("From", "speedtune", "Samples/s", "Over LitData", "Over SPDL")
        with our_sides(dataset, **search) as ours:
            runs = {**ours, "LitData": partial(with_litdata, steps, chunks), "SPDL": partial(with_spdl, samples)}
            timed = {side: partial(epoch_rate, run, count) for side, run in runs.items()}
            behind += compare("the disk", timed, arguments.rounds)

        def empty_the_caches() -> None:
            forget_downloads()
            shutil.rmtree(cache, ignore_errors=True)
            cache.mkdir()

        with our_sides(dataset, cache_dir=BUCKET, **search) as ours:
            runs = {**ours, "LitData": partial(with_litdata, steps, "s3://bench/litdata", cache)}
            runs["SPDL"] = partial(with_spdl, samples, download)
            timed = {side: partial(epoch_rate, run, count, empty_the_caches) for side, run in runs.items()}
            behind += compare("MinIO, a first epoch", timed, arguments.rounds)
    print("\n".join(behind) or "Level with or ahead of each.")
    return int(bool(behind))


if __name__ == "__main__":
    sys.exit(main())
