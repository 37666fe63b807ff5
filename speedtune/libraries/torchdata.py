"""Load with torchdata's nodes, using a parallel map over threads or processes, behind a prefetcher."""

import operator
import os
import queue
import threading
import time
from functools import partial
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from multiprocessing.util import register_after_fork
from typing import Any, ClassVar

import torch

from speedtune.batches.plan import Plan
from speedtune.errors import SpeedtuneError
from speedtune.libraries.protocol import Folder, Knobs, Reader
from speedtune.libraries.shared.executors import KNOBS, ExecutorLibrary, ExecutorReader, Work
from speedtune.libraries.shared.workers import PINNING, START_METHOD, timed_out, worker_setup
from speedtune.samples.transfer import Pinnable
from speedtune.system.children import end_with_parent


class TorchData(ExecutorLibrary):
    name = "torchdata"
    module = "torchdata.nodes"
    distributions = ("torchdata",)
    versions = ">=0.11,<0.12"
    install = "pip install 'torchdata>=0.11,<0.12'"
    honours_timeout = True
    knobs: ClassVar[Knobs] = {**KNOBS, **PINNING}

    def open(self, plan: Plan, copy: Folder | None) -> Reader:
        return _Graph(plan, copy)


def _to_pin(work: Work, task: Any) -> Pinnable:
    return Pinnable(work(task))


def _limited(work: Work, plan: Plan) -> Work:
    """Wrap `work` so that a worker's first task runs its setup, since the mapper has no hook for a worker's start."""
    pending = [worker_setup(plan)]

    def limited(task: Any) -> Any:
        while pending:
            pending.pop()()
        return work(task)

    return limited


class _Graph(ExecutorReader):
    """A reader that feeds one node graph from a queue.

    Nodes have no public method to stop, and hang on a dead worker, so this class reaches into their iterators.
    """

    def __init__(self, plan: Plan, copy: Folder | None) -> None:
        from torchdata import nodes

        super().__init__(plan, copy)
        config, self._timeout = plan.config, plan.options.timeout
        work = partial(_to_pin, self._work) if config.options.get("pin_memory") else self._work
        self._tasks: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._mapper = nodes.ParallelMapper(
            nodes.IterableWrapper(iter(self._tasks.get, None)),
            _limited(work, plan) if plan.in_workers else work,
            num_workers=config.num_workers,
            method=config.options.get("method", "thread"),
            multiprocessing_context=START_METHOD,
            snapshot_frequency=0,
        )
        # The mapper buffers two batches per worker, and later nodes the rest. For fewer, tasks are fed more slowly.
        self._nodes = [self._mapper]
        if config.options.get("pin_memory"):
            self._nodes.append(nodes.PinMemory(self._nodes[-1], snapshot_frequency=0))
        if config.prefetch > 2:
            self._nodes.append(nodes.Prefetcher(self._nodes[-1], self._depth, snapshot_frequency=0))
        self._running: list[Any] = []
        self._processes: list[BaseProcess] = []
        self._watcher: threading.Thread | None = None
        self._torch_threads = torch.get_num_threads()

    def _next(self) -> Any:
        began, timer = time.monotonic(), self._timeout and threading.Timer(self._timeout, self._running[0]._stop.set)
        if timer:
            timer.start()
        try:
            return next(self._nodes[-1])
        except StopIteration:
            if 0 < self._timeout <= time.monotonic() - began:
                raise timed_out(self._timeout) from None
            codes = [process.exitcode for process in self._processes if process.exitcode is not None]
            raise SpeedtuneError(f"A torchdata worker process died (exit code {codes}).") from None
        finally:
            if timer:
                timer.cancel()

    def _put(self, task: Any) -> None:
        self._tasks.put(task)

    def _start(self) -> None:
        # A worker may never get a task, so each watches its parent from the start. The hook lasts as long as `watch`.
        register_after_fork(watch := partial(end_with_parent), operator.call)
        self._nodes[-1].reset()
        del watch
        self._running = [self._mapper._it._it, *(node._it for node in self._nodes[1:])]
        self._processes = [each for each in getattr(self._running[0], "_workers", []) if isinstance(each, BaseProcess)]
        if self._processes:
            self._watcher = threading.Thread(target=_stop_at_death, args=(self._processes, self._running[0]._stop))
            self._watcher.daemon = True
            self._watcher.start()

    def close(self) -> None:
        running, self._running = self._running, []
        if not running or not self._depth:
            return
        mapping = running[0]
        for later in running[1:]:
            later._stop_event.set()
        mapping._stop.set()
        self._tasks.put(None)
        if self._watcher:
            # Kill workers only once no thread reads from them: one killed in mid-message would block that forever.
            mapping._sort_thread.join(timeout=1)
            mapping._mp_stop = threading.Event()  # Setting the shared event needs a lock that a dead worker may hold.
            for process in self._processes:
                process.kill()
                process.join()
            mapping._workers = []  # A later fork may collect this iterator, and cannot ask about another's children.
            self._watcher.join()
            mapping._read_thread.join(timeout=1)
            for pipe in (mapping._in_q, mapping._intermed_q):
                _discard(pipe)
        for iterator in running:
            iterator._shutdown()
        self._nodes, self._mapper, self._processes = [], None, []
        # Worker threads set torch's thread count to one, which every thread started later would inherit.
        if torch.get_num_threads() == self._torch_threads:
            torch.set_num_threads(self._torch_threads)


def _discard(pipe: Any) -> None:
    """Drain and close a queue, whose feeder thread would stay blocked on samples that no worker is left to read."""
    pipe.cancel_join_thread()
    if pipe._reader.closed:  # multiprocessing closes it at exit.
        return
    pipe._buffer.clear()
    with open(os.dup(pipe._reader.fileno()), "rb", buffering=0) as unread:
        pipe.close()
        while pipe._thread and pipe._thread.is_alive():
            if wait([unread.fileno()], timeout=0.001):
                unread.read(1 << 20)


def _stop_at_death(processes: list[BaseProcess], stop: threading.Event) -> None:
    wait([process.sentinel for process in processes])
    stop.set()
