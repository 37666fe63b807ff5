"""Flags that several commands share."""

import json
import os
from typing import Annotated, Any

from typer import Option

from speedtune.errors import InputError

DATASET_HELP = (
    "cifar10, random, random:count=500,size=64, an image folder, COCO's .json, 'shard-{000..127}.tar', "
    "Parquet, Arrow, labels.csv, Zarr, N5, a Deep Lake dataset, s3://bucket/prefix, "
    "or file.py:name for a Dataset or DataLoader."
)

DATA_KEYWORDS = ("classes", "split", "data_dir", "skip_bad", "convert", "data_version", "columns", "collate_fn")


def _use_endpoint(url: str | None) -> None:
    """Set the S3 endpoint in the environment, so that trials and workers inherit it."""
    if url is not None:
        if not url.lower().startswith(("http://", "https://")):
            raise InputError("--endpoint-url must start with http:// or https://.")
        os.environ.update(AWS_ENDPOINT_URL=url, AWS_ENDPOINT_URL_S3=url)


EndpointUrl = Annotated[
    str | None, Option(metavar="URL", callback=_use_endpoint, help="The S3 server. Default: AWS_ENDPOINT_URL.")
]
Transform = Annotated[str | None, Option(metavar="FILE.py:NAME", help="Your own pipeline.")]
Ranks = Annotated[int | None, Option(help="The torch.distributed ranks on one node. Default: 1.")]
Split = Annotated[str | None, Option(help="The split of a named dataset or folder. Default: train.")]
DataDir = Annotated[
    str | None,
    Option("--data-dir", "--images", metavar="DIR", help="Where cifar10 is, or the images of COCO or a table."),
]
Columns = Annotated[str | None, Option(metavar="A,B", help="The fields of a sample, for data with columns or keys.")]
CollateFn = Annotated[str | None, Option(metavar="FILE.py:NAME", help="Makes a batch of a list of samples.")]
Classes = Annotated[str | None, Option(metavar="A,B", help="Only these classes, by name or number.")]
SkipBad = Annotated[bool, Option("--skip-bad", help="Leave out images and rows that cannot be read.")]
Convert = Annotated[bool, Option("--convert", help="Allow copies of an opaque Dataset, freezing its augmentation.")]
DataVersion = Annotated[str | None, Option(metavar="TEXT", help="Share cached data only with jobs that give this.")]
Reuse = Annotated[bool, Option(help="Try the fast path and its call cache for your own Dataset.")]
Model = Annotated[str | None, Option(help="Trains on each batch: resnet18, fasterrcnn, ..., or file.py:name.")]
StepTime = Annotated[float | None, Option(metavar="SECONDS", help="Simulated accelerator time per batch.")]
Step = Annotated[str | None, Option(metavar="FILE.py:NAME", help="Or your own step(batch).")]
Device = Annotated[str | None, Option(help="Where batches are delivered: cpu (the default) or cuda.")]
Libraries = Annotated[str | None, Option(metavar="A,B", help="Default: all that are installed.")]
BatchSizes = Annotated[str | None, Option(metavar="N,M", help="One value pins it; each of a list may be tried.")]
NumWorkers = Annotated[str | None, Option(metavar="N,M", help="Worker processes or threads.")]
Prefetch = Annotated[str | None, Option(metavar="N,M", help="Batches held ready per worker.")]
CutoffBatches = Annotated[int | None, Option(help="Time this many batches instead.")]
HangTimeout = Annotated[float, Option(metavar="SECONDS", help="End a trial that gives no batch for this long.")]
Tolerance = Annotated[float, Option(help="The mean pixel difference, of 255, that a library may have.")]
MaxMemory = Annotated[
    str | None, Option(metavar="SIZE", help="For a trial's process and its workers together, such as 8GB.")
]
MaxDisk = Annotated[
    str | None, Option(metavar="SIZE", help="For all copies, such as 20GB. Default: a quarter of what is free.")
]
Storage = Annotated[
    str | None, Option(metavar="FILE|URL", help="The store: a path, or a sqlite:/// or postgresql:// URL.")
]
CacheDir = Annotated[
    str | None, Option(metavar="DIR", help="For the call cache and copies: a folder, or s3://bucket/prefix.")
]
Name = Annotated[str | None, Option(help="A name for the result.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]


def print_json(value: dict[str, Any]) -> None:
    """Print a command's answer, with the version of the format unless it has one of its own."""
    from speedtune.report.as_json import FORMAT_VERSION

    print(json.dumps({"format_version": FORMAT_VERSION, **value}, indent=2))
