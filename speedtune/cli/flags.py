"""Flags that several commands share."""

import json
from typing import Annotated, Any

from typer import Option

DATASET_HELP = (
    "cifar10, random, random:count=500,size=64, an image folder, COCO's .json, 'shard-{000..127}.tar', "
    "a Deep Lake dataset, or file.py:name for a Dataset or DataLoader."
)

Split = Annotated[str | None, Option(help="The split of a named dataset or folder. Default: train.")]
DataDir = Annotated[
    str | None, Option("--data-dir", "--images", metavar="DIR", help="Where cifar10 is, or COCO's images are.")
]
Classes = Annotated[str | None, Option(metavar="A,B", help="Only these classes, by name or number.")]
SkipBad = Annotated[bool, Option("--skip-bad", help="Leave out images that cannot be read.")]
Convert = Annotated[bool, Option("--convert", help="Allow copies of an opaque Dataset, freezing its augmentation.")]
DataVersion = Annotated[str | None, Option(metavar="TEXT", help="Such a copy is reused for as long as this stays.")]
Model = Annotated[str | None, Option(help="Trains on each batch: resnet18, fasterrcnn, ..., or file.py:name.")]
StepTime = Annotated[float | None, Option(metavar="SECONDS", help="Simulated accelerator time per batch.")]
Storage = Annotated[str | None, Option(metavar="FILE", help="The store: a path or a sqlite:/// URL.")]
CacheDir = Annotated[str | None, Option(metavar="DIR", help="Where converted copies are kept.")]
Name = Annotated[str | None, Option(help="A name for the result.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]


def print_json(value: dict[str, Any]) -> None:
    print(json.dumps(value, indent=2))
