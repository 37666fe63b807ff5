"""Spread a batch's decoding and rendering over threads, which run no user code and draw no random numbers."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")


def in_parallel(work: Callable[[T], None], items: Sequence[T], threads: int) -> None:
    """Call `work` for each item. The threads end with the call, so that none is alive when the job next forks."""
    waiting, errors = deque(items), list[Exception]()

    def drain() -> None:
        while True:
            try:
                item = waiting.popleft()
            except IndexError:
                return
            work(item)

    def help_out() -> None:
        try:
            drain()
        except Exception as error:
            errors.append(error)

    helpers = []
    try:
        with suppress(RuntimeError):  # The system may refuse a thread.
            for _ in range(min(threads, len(items)) - 1):
                (helper := threading.Thread(target=help_out, name="speedtune render", daemon=True)).start()
                helpers.append(helper)
        drain()
    finally:
        waiting.clear()
        for helper in helpers:
            helper.join()
    if errors:
        raise errors[0]
