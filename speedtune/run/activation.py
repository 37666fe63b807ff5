"""Turn the hooks on and off. This module is imported right after torch, so it imports little itself."""

import atexit
import multiprocessing
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from types import TracebackType
from typing import TYPE_CHECKING

from speedtune.errors import SpeedtuneError
from speedtune.run.messages import ACTIVE, say
from speedtune.run.settings import Settings
from speedtune.system.paths import PathLike

if TYPE_CHECKING:
    from speedtune.run.session import Session


TESTED_TORCH = tuple(f"2.{minor}" for minor in range(6, 17))
"""These torch versions have the private names that `system/torch_internals.py` relies on."""


class _Activation:
    """The hooks in torch, and the session that starts with the first loader."""

    def __init__(self, settings: Settings) -> None:
        from speedtune.run import hooks

        self.settings = settings
        self._session: Session | None = None
        self._undo: Callable[[], None] = hooks.install(self.session)

    def session(self) -> "Session":
        """Return this process's session. A forked rank has one of its own."""
        if self._session is None or self._session.pid != os.getpid():
            from speedtune.run.session import Session

            self._session = Session(self.settings)
        return self._session

    def end(self) -> list[str]:
        """Undo the hooks, and return the features that `check` has found to differ."""
        self._undo()
        if self._session is None and Settings.of_the_launcher() is None and not multiprocessing.parent_process():
            say("this process iterated no DataLoader while it was enabled, so nothing was measured or sped up.")
        if self._session is None or self._session.pid != os.getpid():
            return []
        self._session.end()
        return sorted(self._session.differences) if self.settings.check else []


_active: _Activation | None = None


class Enabled:
    """The context manager that `enable` returns. Leaving its `with` block calls `disable`."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        disable()

    def _ipython_display_(self) -> None:
        """Show nothing for a notebook cell that ends with `enable()`."""


def enable(
    *,
    watch: bool = False,
    check: bool = False,
    tune_workers: bool = False,
    reuse: bool = True,
    data_version: str | int | None = None,
    tolerance: float = 0.0,
    max_disk: int | str | None = None,
    storage: PathLike | None = None,
    cache_dir: PathLike | None = None,
) -> Enabled:
    """Speed up every `DataLoader` of this process. Each yields exactly the same batches, and gains `stats()`.

    Under `speedtune run`, the command's flags override these arguments.

    Args:
        watch: Only report how long the job waits for data, and change nothing.
        check: Repeat each faster call with the library, deliver that result, and fail at the end on a difference.
        tune_workers: Also search workers and prefetch, with the effects that editing them by hand has.
        reuse: Keep decoded files in the call cache.
        data_version: Runs share a call cache only if this is equal. No edit of the data needs it.
        tolerance: The mean difference, of 255, that a kernel's pixels may have from its library's.
        max_disk: The most that the call cache may hold. By default that is a quarter of the free space.
        storage: The store. It and `cache_dir` mean the same as for `tune`.

    Returns:
        A context manager, which need not be used.

    Raises:
        InputError: An argument cannot be used.

    Example:
        >>> speedtune.enable()
        >>> for images, labels in DataLoader(dataset, 64, shuffle=True, num_workers=4):
        ...     ...
    """
    settings = Settings.of(watch, check, tune_workers, reuse, data_version, tolerance, max_disk, storage, cache_dir)
    _start(Settings.of_the_launcher() or settings)
    return Enabled()


def disable() -> None:
    """Remove the hooks from every `DataLoader`, store what has been measured, and print the summary.

    Raises:
        SpeedtuneError: `check` has found a difference.

    Example:
        >>> speedtune.disable()
    """
    global _active
    ending, _active = _active, None
    if ending and (differences := ending.end()):
        raise SpeedtuneError(f"The check failed. These differed from their library: {', '.join(differences)}.")


def start_as_launched() -> None:
    if settings := Settings.of_the_launcher():
        _start(settings)


def _start(settings: Settings) -> None:
    global _active
    import torch  # Under `speedtune run`, this import calls `_start` again.

    version = ".".join(torch.__version__.split(".")[:2])
    if _active and _active.settings == settings:
        return
    disable()
    if version not in TESTED_TORCH:
        tested = f"{TESTED_TORCH[0]} to {TESTED_TORCH[-1]}"
        say(f"torch {version} is not among the tested versions ({tested}), so its DataLoader is left alone.")
        return
    _active = _Activation(settings)
    if Settings.of_the_launcher() is None and not multiprocessing.parent_process():
        say(ACTIVE)


@atexit.register
def _at_exit() -> None:
    """Disable after the script's own exit handlers. A failed check exits at once, as only that can set the status."""
    try:
        disable()
    except SpeedtuneError as error:
        say(str(error), on_any_rank=True)
        from multiprocessing.util import _exit_function  # type: ignore[attr-defined]

        _exit_function()
        for stream in (sys.stdout, sys.stderr):
            with suppress(AttributeError, OSError, ValueError):
                stream.flush()
        os._exit(1)
