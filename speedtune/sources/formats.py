"""The formats of data, other than class folders. The first that takes a path or a `Dataset` opens it."""

from pathlib import Path
from typing import Any

from speedtune.sources.coco import Coco
from speedtune.sources.deeplake import DeepLakeFolder
from speedtune.sources.format import DataFormat
from speedtune.sources.tables.label_table import FolderWithMetadata, LabelTable
from speedtune.sources.tables.parquet import ArrowFiles
from speedtune.sources.tables.tar import Shards
from speedtune.sources.tables.zarr import Arrays
from speedtune.system.s3 import S3Path

FORMATS: tuple[DataFormat, ...] = (
    DeepLakeFolder(),
    Arrays(),
    FolderWithMetadata(),
    Shards(),
    ArrowFiles(),
    LabelTable(),
    Coco(),
)


def format_of_path(path: Path | S3Path) -> DataFormat | None:
    formats = (each for each in FORMATS if each.has_columns or isinstance(path, Path))
    return next((each for each in formats if each.takes_path(path)), None)


def format_of_dataset(dataset: Any) -> DataFormat | None:
    return next((each for each in FORMATS if each.takes_dataset(dataset)), None)
