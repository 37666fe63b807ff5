"""Load with torchdata's nodes, using a parallel map over threads or processes, behind a prefetcher."""

import os
import queue
import threading
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any, ClassVar

import torch

from speedtune.batches.plan import Plan, Task
from speedtune.config import Config
from speedtune.errors import SpeedtuneError
from speedtune.libraries.protocol import Folder, Knobs, Reader
from speedtune.libraries.shared.blocks import Blocks
from speedtune.libraries.shared.executors import KNOBS, ExecutorLibrary, Work, inputs_for
from speedtune.libraries.shared.workers import PINNING, START_METHOD, timed_out, worker_setup
from speedtune.samples.transfer import Pinnable


class TorchData(ExecutorLibrary):
    name = "torchdata"
    module = "torchdata.nodes"
    distributions = ("torchdata",)
    versions = ">=0.11,<0.12"
    install = "pip install 'torchdata>=0.11,<0.12'"
    honours_timeout = True
    knobs: ClassVar[Knobs] = {**KNOBS, **PINNING}

    def open(self, plan: Plan, copy: Folder | None) -> Reader:
        (work, blocks), config = self.work_for(plan, copy), plan.config
        if config.options.get("pin_memory"):
            work = partial(_to_pin, work)
        graph = _Graph(_limited(work, plan) if plan.in_workers else work, config, blocks, plan.options.timeout)
        graph.reusable = not plan.own_code  # The state of user code may change between epochs.
        return graph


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


class _Graph(Reader):
    """A reader that feeds one node graph from a queue for all epochs, since a restart takes tenths of a second.

    Nodes have no public method to stop, and hang on a dead worker, so this class reaches into their iterators.
    """

    def __init__(self, work: Work, config: Config, blocks: Blocks | None, timeout: float) -> None:
        from torchdata import nodes

        self._timeout = timeout
        self._blocks, self.streams = blocks, blocks.streams if blocks else None
        self._tasks: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._mapper = nodes.ParallelMapper(
            nodes.IterableWrapper(_Drain(self._tasks)),
            work,
            num_workers=config.num_workers,
            method=config.options.get("method", "thread"),
            multiprocessing_context=START_METHOD,
            snapshot_frequency=0,
        )
        # The mapper buffers two batches per worker, and later nodes the rest. For fewer, tasks are fed more slowly.
        self._depth = config.num_workers * config.prefetch
        self._nodes = [self._mapper]
        if config.options.get("pin_memory"):
            self._nodes.append(nodes.PinMemory(self._nodes[-1], snapshot_frequency=0))
        if config.prefetch > 2:
            self._nodes.append(nodes.Prefetcher(self._nodes[-1], self._depth, snapshot_frequency=0))
        self._running: list[Any] = []
        self._processes: list[BaseProcess] = []
        self._watcher: threading.Thread | None = None
        self._torch_threads = torch.get_num_threads()

    def epoch(self, tasks: Sequence[Task]) -> Generator[Any, None, None]:
        if not self._running:
            self._start()
        with closing(inputs_for(tasks, self._blocks)) as waiting:
            self._feed(waiting, self._depth)
            for _ in tasks:
                self._feed(waiting, 0 if self._depth else 1)
                batch = self._next()
                self._feed(waiting, 1 if self._depth else 0)
                yield batch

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

    def _feed(self, waiting: Iterator[Any], count: int) -> None:
        for task in islice(waiting, count):
            self._tasks.put(task)

    def _start(self) -> None:
        self._nodes[-1].reset()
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


class _Drain:
    def __init__(self, tasks: "queue.SimpleQueue[Any]") -> None:
        self._tasks = tasks

    def __iter__(self) -> Iterator[Any]:
        while (task := self._tasks.get()) is not None:
            yield task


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
