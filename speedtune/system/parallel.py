"""Spread one-off work over all cores."""

import multiprocessing
import os
import threading
import time
import warnings
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar

from speedtune.errors import SpeedtuneError, one_line
from speedtune.system.machine import node_cores

T = TypeVar("T")


def end_with_parent(*_: object) -> None:
    """For a worker process. torch's own watchdog leaves one stuck on a full pipe, and holding its parent's locks."""
    parent = multiprocessing.parent_process()

    def watch() -> None:
        while parent and os.getppid() == parent.pid:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def in_order(
    function: Callable[[Any], T], items: Sequence[Any], *, worth_it: bool, cores: int | None = None
) -> Generator[T, None, None]:
    """`function` of each item, from forked processes: with small images, threads would wait on Python's lock.

    By default all the node's cores are used, since its other ranks are waiting.
    """
    workers = min(cores or node_cores(), len(items))
    if not worth_it or workers < 2 or multiprocessing.current_process().daemon:
        yield from map(function, items)
        return
    import torch

    def guarded(item: Any) -> tuple[Any, SpeedtuneError | None]:
        try:
            return function(item), None
        except SpeedtuneError as error:
            return None, error  # as it is, and not inside the text of a traceback

    with warnings.catch_warnings(action="ignore", category=UserWarning):
        options: Any = {"num_workers": workers, "multiprocessing_context": "fork", "generator": torch.Generator()}
        options["worker_init_fn"] = end_with_parent
        results: Any = iter(torch.utils.data.DataLoader(items, None, collate_fn=guarded, **options))  # type: ignore[arg-type]
    try:
        for result, error in results:
            if error:
                raise error
            yield result
    except RuntimeError as error:
        if "DataLoader worker" not in str(error):
            raise
        raise SpeedtuneError(f"A worker was ended from outside: {one_line(error)}") from None
    finally:
        results._shutdown_workers()
