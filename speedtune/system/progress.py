"""Progress on stderr: bars on a terminal, plain lines elsewhere."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import TYPE_CHECKING

from speedtune.system import deadline
from speedtune.system.log import logger, printable
from speedtune.system.units import show_seconds

if TYPE_CHECKING:
    from rich.progress import Progress

Advance = Callable[[int], None]
"""This callback takes the total number of items done so far."""
Watch = Callable[[str, int], AbstractContextManager[Advance]]
"""This callback tracks a piece of work, given its title and total, as `progress` does."""

_PLAIN_INTERVAL = 5.0
_BAR_INTERVAL = 0.1
_LONGEST_SILENCE = 60.0


def sign_of_life(doing: str, expected_seconds: float) -> Callable[[], None]:
    """Return a callback to call often in uncounted work. It logs once a minute, so slow work does not seem hung."""
    began = time.monotonic()
    show = _throttled(
        lambda _: logger.info(f"Still {doing}, after {show_seconds(time.monotonic() - began)}"),
        _LONGEST_SILENCE + expected_seconds,
    )
    return lambda: show(0)


@contextmanager
def progress(title: str, total: int, *, plain: bool = True, quiet_below: int = 0) -> Iterator[Advance]:
    """Show progress towards `total`. Turn `plain` off if the caller logs a line for each item itself.

    Advancing raises `OutOfTime` once the deadline has passed.
    """
    with _shown(title, total, plain, quiet_below) as show:

        def advance(done: int) -> None:
            show(done)
            if done < total:
                deadline.check(title[0].lower() + title[1:])

        yield advance


@contextmanager
def _shown(title: str, total: int, plain: bool, quiet_below: int) -> Iterator[Advance]:
    if getattr(sys.stderr, "rich_proxied_file", sys.stderr).isatty() and logger.isEnabledFor(logging.INFO):
        with _bar(printable(title), total) as show:
            yield _throttled(show, _BAR_INTERVAL)
    elif plain and total >= quiet_below:
        logger.info(f"{title} ({total:,})")
        yield _throttled(lambda done: logger.info(f"{title}: {done:,} of {total:,}"), _PLAIN_INTERVAL)
    else:
        yield lambda done: None


def _throttled(show: Advance, interval: float) -> Advance:
    shown = time.monotonic()

    def advance(done: int) -> None:
        nonlocal shown
        if time.monotonic() - shown >= interval:
            shown = time.monotonic()
            show(done)

    return advance


@cache
def _display() -> "Progress":
    """Return the display that all bars share, since a conversion's bar appears while the search's is up."""
    from rich import progress as bars
    from rich.console import Console

    columns = [bars.TextColumn("{task.description}", markup=False), bars.BarColumn(), bars.MofNCompleteColumn()]
    # A refresh thread would compete with the trial for a core, and be alive when workers fork.
    return bars.Progress(
        *columns,
        bars.TimeElapsedColumn(),
        console=Console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
    )


@contextmanager
def _bar(title: str, total: int) -> Iterator[Advance]:
    display = _display()
    display.start()
    task = display.add_task(title, total=total)
    try:
        yield lambda done: display.update(task, completed=done, refresh=True)
    finally:
        display.remove_task(task)
        if not display.tasks:
            display.stop()
