"""The interface by which a data format claims and opens paths and `Dataset` objects."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from speedtune.cache.store import Cache
from speedtune.errors import InputError
from speedtune.sources.base import Source
from speedtune.sources.options import LoaderOptions
from speedtune.system.s3 import S3Path


@dataclass(frozen=True)
class Wanted:
    """The user's keywords that bear on how a path is opened."""

    split: str | None = None
    data_dir: Path | S3Path | None = None
    columns: tuple[str, ...] | None = None
    skip_bad: bool = False


class DataFormat:
    """A data format. A subclass handles paths, `Dataset` objects or both."""

    file: ClassVar[str | None] = None
    """Messages call the format's files by this name, if a single file can hold the data."""
    has_columns: ClassVar[bool] = False
    """A format with columns is also offered paths in a bucket."""
    has_splits: ClassVar[bool] = False
    has_images_apart: ClassVar[bool] = False
    """This is true if the images lie in a separate folder, which `data_dir` can name."""
    stacks: ClassVar[bool] = True
    """This is true if samples are stacked into a batch, even where only the user's code can read them."""

    def takes_path(self, path: Any) -> bool:
        return False

    def open(self, path: Any, wanted: Wanted, cache: Cache) -> Source:
        raise NotImplementedError

    def data_dir_like(self, path: Any, wanted: Wanted, cache: Cache) -> str | None:
        """Find the `data_dir` of other data: beside that data, else beside the tuned images, else among those."""
        if self.has_images_apart and (tuned := wanted.data_dir):
            for folder in (None, tuned.parent, tuned):
                with suppress(InputError, OSError):
                    source = self.open(path, replace(wanted, data_dir=folder), cache)
                    return source.remote or str(source.location)
        return None

    def takes_dataset(self, dataset: Any) -> bool:
        return False

    def unpack(self, dataset: Any, rows: np.ndarray, loader_options: LoaderOptions) -> Source:
        """Return a source for these rows of the dataset. Raise `NotStock` if only its own code can read them."""
        raise NotImplementedError
