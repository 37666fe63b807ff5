"""Flags that several commands share."""

import json
from typing import Annotated, Any

from typer import Option

DATASET_HELP = "cifar10, random, random:count=500,size=64, or an image folder."

Split = Annotated[str | None, Option(help="The split of a named dataset or folder. Default: train.")]
DataDir = Annotated[str | None, Option(metavar="DIR", help="Where cifar10 is, or is downloaded to.")]
Model = Annotated[str | None, Option(help="A torchvision model, such as resnet18, that trains on each batch.")]
StepTime = Annotated[float | None, Option(metavar="SECONDS", help="Simulated accelerator time per batch.")]
Storage = Annotated[str | None, Option(metavar="FILE", help="The store: a path or a sqlite:/// URL.")]
CacheDir = Annotated[str | None, Option(metavar="DIR", help="Where converted copies are kept.")]
Name = Annotated[str | None, Option(help="A name for the result.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]


def print_json(value: dict[str, Any]) -> None:
    print(json.dumps(value, indent=2))
