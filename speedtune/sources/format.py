"""How a source's file says which paths and which `Dataset` objects are its own."""

from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from speedtune.cache.store import Cache
from speedtune.sources.base import Source
from speedtune.sources.options import LoaderOptions


class DataFormat:
    """A subclass answers for paths, for objects or for both."""

    file: ClassVar[str | None] = None
    """What its files are called in messages, if a single file can hold it."""
    stacks: ClassVar[bool] = True
    """Whether its samples are stacked into a batch, also where only the user's code can read them."""

    def takes_path(self, path: Path) -> bool:
        return False

    def open(self, path: Path, data_dir: Path | None, cache: Cache) -> Source:
        raise NotImplementedError

    def data_dir_like(self, path: Path, tuned: Path, cache: Cache) -> str | None:
        """The `data_dir` of other data, given that of the tuned data."""
        return None

    def takes_dataset(self, dataset: Any) -> bool:
        return False

    def unpack(self, dataset: Any, rows: np.ndarray, loader_options: LoaderOptions) -> Source:
        """Those rows of it. Raises `NotStock` where only its own code can read them."""
        raise NotImplementedError
