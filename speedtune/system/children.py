"""Start speedtune's own child processes: new interpreters, and forked workers for one-off work."""

import multiprocessing
import os
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, TypeVar

from speedtune.errors import SpeedtuneError, one_line
from speedtune.system.machine import node_cores

T = TypeVar("T")
RUN_VARIABLE = "SPEEDTUNE_RUN"
"""This variable passes the settings of `speedtune run` to the script and to every Python process that it starts."""


def start_python(
    module: str, *arguments: object, environment: Mapping[str, str], **options: Any
) -> "subprocess.Popen[bytes]":
    """Run a module in a new interpreter, which gets none of the job's signals, and by default none of its streams.

    This does not fork, since forking a process with threads can hang, and it never imports the user's `__main__`.

    Raises:
        OSError: The process could not be started.
    """
    if getattr(sys, "frozen", False) or not sys.executable:
        raise OSError("this program has no Python to start")
    folders = filter(None, [environment.get("PYTHONPATH"), str(Path(__file__).parents[2])])
    variables = {name: value for name, value in environment.items() if name != RUN_VARIABLE}
    options = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL) | options
    command = [sys.executable, "-P", "-m", module, *map(str, arguments)]
    variables["PYTHONPATH"] = os.pathsep.join(folders)
    return subprocess.Popen(command, env=variables, start_new_session=True, **options)


def start_helper(module: str, **streams: Any) -> "subprocess.Popen[bytes]":
    """Run a module in a background process that sees no GPU."""
    return start_python(module, environment={**os.environ, "CUDA_VISIBLE_DEVICES": ""}, **streams)


def end_with_parent(*_: object) -> None:
    """Exit this worker when its parent dies. torch's watchdog misses one that blocks on a full pipe, holding locks."""
    parent = multiprocessing.parent_process()

    def watch() -> None:
        while parent and os.getppid() == parent.pid:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def start_loader(make: Callable[[], Any]) -> Any:
    """Build one of speedtune's own loaders and return its iterator, without torch's warning about the worker count."""
    import torch

    # torch draws a seed on the default device, and our generator is the CPU's.
    device = nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
    with warnings.catch_warnings(action="ignore", category=UserWarning), device:
        return iter(make())


def in_workers(
    function: Callable[[Any], T],
    items: Sequence[Any],
    workers: int,
    *,
    begin: Callable[[int], None] = end_with_parent,
    timeout: float = 0,
) -> Generator[T, None, None]:
    """Yield `function(item)` for each item in order, computed in a `DataLoader`'s forked workers with fixed seeds."""
    import torch

    from speedtune.system.torch_internals import stop_workers

    if multiprocessing.current_process().daemon:
        raise SpeedtuneError("this process may not start workers")

    def guarded(number: int) -> tuple[Any, SpeedtuneError | None]:
        try:
            return function(items[number]), None
        except SpeedtuneError as error:
            return None, error  # Returning it stops torch from wrapping it in a traceback's text.

    options: Any = {"num_workers": workers, "multiprocessing_context": "fork", "timeout": timeout}
    options |= {"collate_fn": guarded, "worker_init_fn": begin, "generator": torch.Generator().manual_seed(0)}
    results = start_loader(lambda: torch.utils.data.DataLoader(range(len(items)), None, **options))  # type: ignore[arg-type]
    try:
        for result, error in results:
            if error:
                raise error
            yield result
    except BaseException as error:
        stop_workers(results, kill=True)
        if isinstance(error, RuntimeError) and str(error).startswith("DataLoader worker"):
            raise SpeedtuneError(f"A worker was ended from outside: {one_line(error)}") from None
        raise


def in_order(
    function: Callable[[Any], T], items: Sequence[Any], *, worth_it: bool, cores: int | None = None
) -> Generator[T, None, None]:
    """Yield `function(item)` in order, in parallel if `worth_it`. All cores are the default, as other ranks wait."""
    workers = min(cores or node_cores(), len(items))
    is_alone = not worth_it or workers < 2 or multiprocessing.current_process().daemon
    yield from map(function, items) if is_alone else in_workers(function, items, workers)
