"""The formats of data, other than class folders. The first that takes a path or a `Dataset` opens it."""

from pathlib import Path
from typing import Any

from speedtune.sources.coco import Coco
from speedtune.sources.deeplake import DeepLakeFolder
from speedtune.sources.format import DataFormat
from speedtune.sources.tar import Shards

FORMATS = (DeepLakeFolder(), Shards(), Coco())


def format_of_path(path: Path) -> DataFormat | None:
    return next((each for each in FORMATS if each.takes_path(path)), None)


def format_of_dataset(dataset: Any) -> DataFormat | None:
    return next((each for each in FORMATS if each.takes_dataset(dataset)), None)
