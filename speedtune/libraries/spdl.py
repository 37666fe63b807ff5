"""Load with SPDL, using an asynchronous pipeline whose one stage makes batches in threads or in processes."""

import multiprocessing
from collections.abc import AsyncIterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from speedtune.batches.plan import Plan
from speedtune.errors import SpeedtuneError
from speedtune.libraries.protocol import Folder, Reader
from speedtune.libraries.shared.executors import ExecutorLibrary, ExecutorReader, Work
from speedtune.libraries.shared.workers import START_METHOD, worker_setup

_in_this_worker: list[Work] = []


class SPDL(ExecutorLibrary):
    name = "spdl"
    module = "spdl.pipeline"
    distributions = ("spdl-core",)
    versions = ">=0.8,<0.9"
    install = "pip install 'spdl-core>=0.8,<0.9'"

    def workers(self, wanted: int) -> int:
        return max(1, wanted)

    def open(self, plan: Plan, copy: Folder | None) -> Reader:
        return _SpdlReader(plan, copy)


def _begin(set_up: Any, work: Work) -> None:
    set_up()
    torch.set_num_threads(1)
    _in_this_worker.append(work)


def _work_in_a_worker(task: Any) -> Any:
    return _in_this_worker[-1](task)


class _Made(NamedTuple):
    """A stage's batch or error. SPDL would log a raised error and skip the item, and would drop a bare None."""

    batch: Any
    error: BaseException | None = None


class _SpdlReader(ExecutorReader):
    """A reader whose pipeline submits each task to a pool of threads or processes."""

    def __init__(self, plan: Plan, copy: Folder | None) -> None:
        super().__init__(plan, copy)
        self._pool: Executor
        if plan.in_workers:
            context = multiprocessing.get_context(START_METHOD)
            self._pool = ProcessPoolExecutor(plan.config.num_workers, context, _begin, (worker_setup(plan), self._work))
            self._pool.submit(int).result()  # This forks all workers now, before the pipeline starts its thread.
            self._work = _work_in_a_worker
        else:
            self._pool = ThreadPoolExecutor(plan.config.num_workers, "speedtune-spdl")
        self._upcoming: Future[Any] = Future()
        """This resolves to a task and the next future. A thread blocked on a queue would stop Python from exiting."""
        self._pipeline: Any = None

    def _start(self) -> None:
        import asyncio

        from spdl.pipeline import PipelineBuilder

        work, pool, upcoming = self._work, self._pool, self._upcoming

        async def source() -> AsyncIterator[Any]:
            nonlocal upcoming
            while True:
                task, upcoming = await asyncio.shield(asyncio.wrap_future(upcoming))
                if task is None:
                    return
                yield task

        async def make(task: Any) -> _Made:
            try:
                return _Made(await asyncio.wrap_future(pool.submit(work, task)))
            except BrokenProcessPool:
                return _Made(None, SpeedtuneError("An SPDL worker process died."))
            except Exception as error:
                return _Made(None, error)

        builder = PipelineBuilder().add_source(source()).pipe(make, concurrency=self._depth, output_order="input")
        self._pipeline = builder.add_sink(max(2, self._depth)).build(num_threads=1, max_failures=0)
        self._pipeline.start()

    def _put(self, task: Any) -> None:
        current, self._upcoming = self._upcoming, Future()
        with suppress(RuntimeError):  # The pipeline's event loop has closed.
            current.set_result((task, self._upcoming))

    def _next(self) -> Any:
        if (made := self._pipeline.get_item()).error:
            raise made.error
        return made.batch

    def close(self) -> None:
        self._put(None)
        if self._pipeline is not None:
            self._pipeline.stop()
        for process in list((getattr(self._pool, "_processes", None) or {}).values()):
            process.kill()  # It may hang, and the pool has no public method to kill it.
        self._pool.shutdown(cancel_futures=True)
