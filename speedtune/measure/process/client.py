"""Control a host process from the caller's side. Every limit is enforced here, from outside the host."""

import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any

import cloudpickle
import psutil

from speedtune.errors import SpeedtuneError, without_secrets
from speedtune.measure.process.family import family, kill
from speedtune.system import deadline
from speedtune.system.children import start_python
from speedtune.system.launch import without_rank_variables

OUT_OF_MEMORY = "out of memory"  # The message of an out-of-memory `Fault` starts with this.

_TICK_SECONDS = 0.5
_ANSWER_SECONDS = 60.0  # This is the timeout for a fork or a kill, which run none of the user's code.


class Fault(SpeedtuneError):
    """A function in a host raised, hung or crashed. The message gives the reason in words for the user."""

    def __init__(self, reason: str, *, bad_input: bool = False) -> None:
        super().__init__(reason)
        self.bad_input = bad_input


class Host:
    """A handle on a host: a child process that runs functions on request, and can fork further hosts."""

    def __init__(self, connection: Connection, pid: int, log: Path, end: Callable[[], int | None]) -> None:
        self.process = psutil.Process(pid)
        self._connection, self._log = connection, log
        self._end: Callable[[], int | None] | None = end

    @classmethod
    def start(cls) -> "Host":
        """Start a host in a new interpreter, which never imports the user's `__main__`."""
        scratch = Path(tempfile.mkdtemp(prefix="speedtune-"))
        ours, theirs = Pipe()
        environment = {
            **without_rank_variables(os.environ),
            "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # Checking for a GPU must not start CUDA before a fork.
        }
        with theirs, (scratch / "output").open("ab") as log:
            streams = {"pass_fds": [theirs.fileno()], "stdout": log, "stderr": log}
            module = "speedtune.measure.process.host"
            child = start_python(module, theirs.fileno(), scratch, environment=environment, **streams)

        def end() -> int:
            # An idle host has seen its socket close, and is killing its descendants.
            with suppress(subprocess.TimeoutExpired):
                child.wait(timeout=1)
            if child.returncode is None:
                kill(reversed(family(psutil.Process(child.pid))))
            shutil.rmtree(scratch, ignore_errors=True)
            return child.wait()

        return cls(ours, child.pid, scratch / "output", end)

    def fork(self) -> "Host":
        ours, theirs = Pipe()
        with theirs:
            self._send("fork", None, handle=theirs.fileno())
        pid = self._answer(_ANSWER_SECONDS)

        def end() -> int | None:
            kill(family(child.process))
            with suppress(Fault):
                self._send("reap", pid)
                return self._answer(_ANSWER_SECONDS)
            return None

        child = Host(ours, pid, self._log, end)
        return child

    def call(
        self,
        function: Callable[..., Any],
        *arguments: Any,
        timeout: float,
        on_beat: Callable[[int], None] | None = None,
        on_tick: Callable[[], object] | None = None,
        tick: float = _TICK_SECONDS,
    ) -> Any:
        """Run `function(beat, *arguments)` in the host. Kill it at the deadline, or after `timeout` s with no beat."""
        deadline.check()
        payload = cloudpickle.dumps((function, arguments))
        with suppress(OSError):
            os.truncate(self._log, 0)
        self._send("call", payload)
        return self._answer(timeout, on_beat, on_tick, tick, time.monotonic() + deadline.left())

    @property
    def alive(self) -> bool:
        try:
            return self._end is not None and self.process.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False

    def close(self) -> int | None:
        """Kill the process and its descendants, and return its exit code."""
        end, self._end = self._end, None
        self._connection.close()
        return end() if end else None

    def _send(self, request: str, argument: Any, handle: int | None = None) -> None:
        try:
            self._connection.send((request, argument))
            if handle is not None:
                send_handle(self._connection, handle, self.process.pid)
        except OSError:
            raise self._crash() from None

    def _answer(
        self,
        timeout: float,
        on_beat: Callable[[int], None] | None = None,
        on_tick: Callable[[], object] | None = None,
        tick: float = _TICK_SECONDS,
        until: float = math.inf,
    ) -> Any:
        heard = ticked = time.monotonic()
        while True:
            try:
                kind, value = self._connection.recv() if self._connection.poll(tick / 2) else (None, None)
            except (EOFError, OSError):
                raise self._crash() from None
            except BaseException:
                self.close()  # The answer may still arrive, and would be mistaken for the next one.
                raise
            now = time.monotonic()
            if kind == "done":
                return value
            if kind == OUT_OF_MEMORY:
                raise Fault(f"{OUT_OF_MEMORY}: {value}")
            if kind in ("error", "bad input"):
                raise Fault(str(value), bad_input=kind == "bad input")
            if now >= until:
                self.close()
                raise deadline.OutOfTime
            if kind == "beat":
                heard = now
                if on_beat and value is not None:
                    on_beat(value)
            elif not self.alive:  # A dead host's workers keep the socket open, so there is no EOF.
                raise self._crash()
            elif now - heard > timeout:
                self.close()
                raise Fault(f"it hung: no progress for {timeout:g} s")
            if on_tick and now - ticked >= tick:
                ticked = now
                on_tick()

    def _crash(self) -> Fault:
        last_words = ""
        with suppress(OSError, IndexError), self._log.open("rb") as log:
            log.seek(max(0, self._log.stat().st_size - 300))
            last_words = (
                f"; its last output: {without_secrets(log.read().decode(errors='replace')).strip().splitlines()[-1]}"
            )
        code = self.close()
        if code is None or code >= 0:
            return Fault(f"its process ended early, with exit status {code}{last_words}")
        if code == -signal.SIGKILL:
            return Fault(f"{OUT_OF_MEMORY}, it seems: the process was killed{last_words}")
        return Fault(f"it crashed: {signal.strsignal(-code)}{last_words}")

    def __enter__(self) -> "Host":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
