"""A setting's open readers, and the copy that they read."""

import os
import weakref
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import Any

from speedtune.config import Config
from speedtune.libraries.protocol import Reader


class Readers:
    """Keeps one reader between epochs. It does not refer to its loader, and so can clean up after it."""

    def __init__(self, config: Config, open_reader: Callable[[], Reader], release: Callable[[], None]) -> None:
        self.config = config
        self._open, self._release = open_reader, release
        self._idle: list[Reader] = []
        self._owner = os.getpid()
        self.closed = False
        self.passes: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()

    def take(self) -> Reader:
        return self._idle.pop() if self._idle else self._open()

    def give_back(self, reader: Reader, *, finished: bool) -> None:
        if os.getpid() != self._owner:  # a forked worker may collect its copy of an abandoned iterator
            return
        if self._idle or self.closed or not (finished and reader.reusable):
            reader.close()
        else:
            self._idle.append(reader)

    def drop_idle(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def close(self) -> None:
        if not self.closed and os.getpid() == self._owner:
            self.closed = True
            for running in list(self.passes):
                with suppress(ValueError):  # another thread is inside it
                    running.close()
            self.drop_idle()
            self._release()
