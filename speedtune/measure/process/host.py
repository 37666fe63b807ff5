"""The request loop of every host process, which runs a function, forks another host, or kills one that it forked.

Requests and answers travel on a socket of their own, so the user's code may print.
"""

import ctypes
import gc
import multiprocessing
import os
import pickle
import re
import shutil
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any, NoReturn

import psutil

from speedtune.errors import InputError, one_line
from speedtune.measure.process.family import family, kill
from speedtune.system.handles import take_own_offsets

Beat = Callable[..., None]
"""A beat tells the caller that the function is alive, and optionally how far it has come."""

_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36
_BEAT_SECONDS = 0.1
_NO_MEMORY = re.compile(
    r"MemoryError|out of memory|can(no|')t allocate memory|ALLOC_FAILED|signal: Killed", re.IGNORECASE
)


def _serve(connection: Connection, on_parent_death: int) -> None:
    if sys.platform == "linux":
        prctl = ctypes.CDLL(None).prctl
        prctl(_SET_PARENT_DEATH_SIGNAL, int(on_parent_death), 0, 0, 0)
        prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # We adopt a dead trial's workers, so that we can find them.
    forked: set[int] = set()
    try:
        while True:
            request, argument = connection.recv()
            if request == "call":
                connection.send(_call(connection, argument))
            elif request == "fork":
                pid = _fork(connection)
                forked.add(pid)
                connection.send(("done", pid))
            else:
                forked.discard(argument)
                connection.send(("done", _reap(spare=forked).get(argument)))
    except (EOFError, OSError):
        pass  # The caller has finished or died.
    finally:
        _reap(spare=set())


def _call(connection: Connection, payload: bytes) -> tuple[str, Any]:
    sent = 0.0

    def beat(done: int | None = None) -> None:
        nonlocal sent
        if time.monotonic() - sent > _BEAT_SECONDS:
            sent = time.monotonic()
            connection.send(("beat", done))

    try:
        function, arguments = pickle.loads(payload)
        return "done", function(beat, *arguments)
    except Exception as error:
        if isinstance(error, MemoryError) or _NO_MEMORY.search(one_line(error)):
            return "out of memory", one_line(error)
        return "bad input" if isinstance(error, InputError) else "error", one_line(error)


def _fork(connection: Connection) -> int:
    handle = recv_handle(connection)
    if pid := os.fork():
        os.close(handle)
        return pid
    try:
        connection.close()
        take_own_offsets()
        multiprocessing.current_process()._config["semprefix"] = f"/st{os.getpid()}"  # type: ignore[attr-defined]
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        _serve(Connection(handle), signal.SIGKILL)
    except SystemExit as stopped:
        os._exit(stopped.code if isinstance(stopped.code, int) else 1)
    finally:
        os._exit(0)


def _reap(spare: set[int]) -> dict[int, int]:
    """Kill every child not in `spare`, with its descendants, and return the children's exit codes by pid."""
    codes = {}
    while doomed := [child for child in psutil.Process().children() if child.pid not in spare]:
        kill([process for child in doomed for process in family(child)])
        for child in doomed:
            with suppress(ChildProcessError):
                codes[child.pid] = os.waitstatus_to_exitcode(os.waitpid(child.pid, 0)[1])
    return codes


def _main(handle: str, scratch: str) -> NoReturn:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    gc.disable()  # Collections would slow the imports by a quarter. `entry.ready` enables them again.
    # Killed workers cannot remove their sockets, so those go in a folder that we remove.
    multiprocessing.current_process()._config["tempdir"] = scratch  # type: ignore[attr-defined]
    try:
        _serve(Connection(int(handle)), signal.SIGTERM)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(0)


if __name__ == "__main__":
    _main(*sys.argv[1:])
