"""How a source's file says which paths and which `Dataset` objects are its own."""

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
    """A subclass answers for paths, for objects or for both."""

    file: ClassVar[str | None] = None
    """What its files are called in messages, if a single file can hold it."""
    has_columns: ClassVar[bool] = False
    """If so, it is also given paths in a bucket."""
    has_splits: ClassVar[bool] = False
    has_images_apart: ClassVar[bool] = False
    """Whether they lie in a folder, which `data_dir` can name."""
    stacks: ClassVar[bool] = True
    """Whether its samples are stacked into a batch, also where only the user's code can read them."""

    def takes_path(self, path: Any) -> bool:
        return False

    def open(self, path: Any, wanted: Wanted, cache: Cache) -> Source:
        raise NotImplementedError

    def data_dir_like(self, path: Any, wanted: Wanted, cache: Cache) -> str | None:
        """The `data_dir` of other data: beside it, else beside the tuned images, else among those."""
        if self.has_images_apart and (tuned := wanted.data_dir):
            for folder in (None, tuned.parent, tuned):
                with suppress(InputError, OSError):
                    source = self.open(path, replace(wanted, data_dir=folder), cache)
                    return source.remote or str(source.location)
        return None

    def takes_dataset(self, dataset: Any) -> bool:
        return False

    def unpack(self, dataset: Any, rows: np.ndarray, loader_options: LoaderOptions) -> Source:
        """Those rows of it. Raises `NotStock` where only its own code can read them."""
        raise NotImplementedError
