"""Work that goes on beside training, which only ever asks whether it is done."""

import gc
import logging
import os
import pickle
import signal
import stat
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future
from contextlib import suppress
from fcntl import F_GETFL, fcntl
from typing import IO, Any, Generic, NoReturn, TypeVar

import torch

from speedtune.errors import SpeedtuneError, one_line
from speedtune.system.handles import only_read_open_files, open_descriptors

T = TypeVar("T")
Waiting = Generator[None, None, T]
"""It is resumed after each of the job's batches."""

_POLL_SECONDS = 0.05
_running: "set[Forked[Any]]" = set()
os.register_at_fork(after_in_child=_running.clear)


def is_running() -> bool:
    """Whether a forked process is taking cores from the job."""
    return not all([process.is_done() for process in list(_running)])  # noqa: C419


class Forked(Generic[T]):
    """In a copy of the user's process that can reach none of its connections, and leaves no trace in it."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._answer, self._owner = tempfile.TemporaryFile(), os.getpid()  # noqa: SIM115
        self._pid: int | None = os.fork()
        if self._pid == 0:
            _run(work, self._answer, self._owner)
        _running.add(self)

    def is_done(self) -> bool:
        if self._pid:
            try:
                has_ended = os.waitpid(self._pid, os.WNOHANG)[0] != 0
            except ChildProcessError:  # the script has collected it
                has_ended = True
            if has_ended:
                self._pid = None
                _running.discard(self)
        return self._pid is None

    def wait(self, seconds: float) -> bool:
        end = time.monotonic() + seconds
        while not self.is_done() and time.monotonic() < end:
            time.sleep(_POLL_SECONDS)
        return self.is_done()

    def result(self) -> T:
        with self._answer as answer:
            answer.seek(0)
            try:
                result, failure = pickle.load(answer)
            except (EOFError, pickle.UnpicklingError):
                failure = "its process was ended"
        if failure:
            raise SpeedtuneError(failure)
        return result

    def cancel(self) -> None:
        if os.getpid() == self._owner and not self.is_done():
            assert self._pid
            for kill in (os.kill, os.killpg):  # it leads a group, unless it has only just started
                with suppress(ProcessLookupError):
                    kill(self._pid, signal.SIGKILL)
            self.wait(1)
        self._answer.close()


def forked(work: Callable[[], T], seconds: float) -> Waiting[T]:
    process, end = Forked(work), time.monotonic() + seconds
    try:
        while not process.is_done():
            if time.monotonic() > end:
                raise SpeedtuneError(f"it took over {seconds:.0f} s")
            yield
        return process.result()
    finally:
        process.cancel()


def on_a_thread(work: Callable[[], T]) -> Future[T]:
    """For work that waits on a disk. It must import nothing, since the job may fork meanwhile."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="speedtune", daemon=True).start()
    return future


def threaded(work: Callable[[], T]) -> Waiting[T]:
    future = on_a_thread(work)
    while not future.done():
        yield
    return future.result()


def _run(work: Callable[[], Any], answer: IO[bytes], parent: int) -> NoReturn:
    try:
        try:
            _isolate(parent, answer.fileno())
            content = pickle.dumps((work(), None))
        except BaseException as error:
            content = pickle.dumps((None, one_line(error)))
        answer.write(content)
        answer.flush()
    finally:
        os._exit(0)


def _isolate(parent: int, answer: int) -> None:
    os.setsid()
    # Collecting one of the job's iterators would stop its workers. Freezing would hide its random generators.
    gc.disable()
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in open_descriptors():
        with suppress(OSError):
            mode, access = os.fstat(descriptor).st_mode, fcntl(descriptor, F_GETFL) & os.O_ACCMODE
            if descriptor <= 2 or stat.S_ISSOCK(mode) or stat.S_ISFIFO(mode) or access == os.O_WRONLY:
                os.dup2(nowhere, descriptor)
    sys.stdout = sys.stderr = os.fdopen(nowhere, "w", errors="replace")
    logging.disable()
    only_read_open_files(but=answer)
    torch.set_num_threads(1)
    if "cv2" in sys.modules:
        sys.modules["cv2"].setNumThreads(0)

    def end_with_the_job() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os.killpg(os.getpid(), signal.SIGKILL)

    threading.Thread(target=end_with_the_job, daemon=True).start()
