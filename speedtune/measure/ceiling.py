"""Measure the training step's highest possible rate, by feeding it the same batch again and again."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

from speedtune.errors import InputError
from speedtune.loading.loader import Loader
from speedtune.loading.stats import Stats


class Replay:
    """A stand-in for a loader that yields its first batch forever, with no workers."""

    def __init__(self, loader: Loader) -> None:
        with loader, closing(iter(loader)) as batches:  # type: ignore[type-var]
            self._batch = next(batches, None)
            self._samples = loader.stats().samples
        if not self._samples:
            raise InputError("an epoch has no batch")
        self._delivered = 0

    def stats(self) -> Stats:
        return Stats(self._delivered)

    def __iter__(self) -> Iterator[Any]:
        while True:
            self._delivered += self._samples
            yield self._batch
