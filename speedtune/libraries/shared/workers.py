"""torch's `DataLoader` as the worker pool of the libraries that use it."""

import gc
import multiprocessing
import os
import sys
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import nullcontext, suppress
from functools import cache, partial
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from threadpoolctl import ThreadpoolController
from torch.multiprocessing.reductions import reduce_tensor
from torch.utils.data import DataLoader, Dataset, get_worker_info

from speedtune.config import Config
from speedtune.errors import SpeedtuneError
from speedtune.libraries.job import Job
from speedtune.libraries.protocol import Knobs, Reader, Task
from speedtune.libraries.shared.batches import Fetch
from speedtune.libraries.shared.slots import WITH_THE_CALLER, Slots, made_in_a_slot, received
from speedtune.libraries.shared.spawning import sent
from speedtune.samples.transfer import Pinnable
from speedtune.system.handles import take_own_offsets
from speedtune.system.launch import ranks_on_this_node
from speedtune.system.machine import usable_cores
from speedtune.system.parallel import end_with_parent
from speedtune.system.seeding import adopt

START_METHOD = "fork"
"""Whatever the platform's default: trials and training then start alike, and no dataset has to be picklable."""

_USUAL_WORKERS = 4
_SMALL_TENSOR = 64 << 10

PINNING: Knobs = {"pin_memory": (True, False)}
KNOBS: Knobs = {"persistent": (True, False), **PINNING}


def usual_workers(job: Job, cores: int | None = None) -> int:
    """Those of the user's `DataLoader`, or as many as people give one."""
    if job.loader_options.num_workers is not None:
        return job.loader_options.num_workers
    return min(_USUAL_WORKERS, cores or usable_cores(ranks=ranks_on_this_node()))


def pool_knobs(job: Job, workers: int) -> Knobs:
    """Workers that stay would miss what the user changes between epochs, as with `dataset.set_epoch`."""
    return KNOBS if workers and (job.loader_options.persistent or not job.runs_user_code) else PINNING


def worker_setup(job: Job, *, is_in_the_worker: bool = False) -> Callable[..., None]:
    """What a worker process calls first. The user's code is not to start a full thread pool in each."""
    pools = _thread_pools(len(sys.modules)) if job.runs_user_code else None
    held = job.held
    parent = None if is_in_the_worker else os.getpid()

    def limit(*_: object) -> None:
        if os.getpid() == parent:
            return
        end_with_parent()
        # A stream may shuffle with its generator and then split, which needs the same draws in every worker.
        adopt([] if job.source.is_stream else held.generators_now())
        ForkingPickler.register(torch.Tensor, _reduce_tensor)
        if pools is not None:
            take_own_offsets(held.files)
            _limit_to_one_thread(pools)
            if "cv2" in sys.modules:
                sys.modules["cv2"].setNumThreads(0)

    return limit


def _limit_to_one_thread(pools: ThreadpoolController) -> None:
    """In a forked process, setting OpenBLAS's limit starts a thread for each core, which spins for about 0.1 s."""
    pools.limit(limits=1)
    for pool in pools.select(internal_api="openblas").select(threading_layer="pthreads").lib_controllers:
        if hasattr(pool.dynlib, "blas_thread_shutdown_"):  # what it calls itself before a fork
            pool.dynlib.blas_thread_shutdown_()


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    """Shared memory costs a millisecond a tensor, for passing its descriptor. A small one goes through the pipe."""
    if tensor.layout == torch.strided and tensor.nbytes <= _SMALL_TENSOR:
        with suppress(TypeError, RuntimeError):  # NumPy has nothing like it
            return _rebuild_tensor, (tensor.numpy(),)
    return reduce_tensor(tensor)


def _rebuild_tensor(values: Any) -> torch.Tensor:
    return torch.from_numpy(values)


def worker_start(job: Job, *, is_in_the_worker: bool = False) -> Callable[[int], None]:
    limit = worker_setup(job, is_in_the_worker=is_in_the_worker)
    own = job.source.own_dataset

    def begin(number: int) -> None:
        limit()
        if own is not None:
            show_in_worker_info(own)
        if job.loader_options.worker_init:
            job.loader_options.worker_init(number)

    return begin


def show_in_worker_info(dataset: Any) -> None:
    """The user's code looks there for its own dataset, not for our wrapper. torch makes the object read-only."""
    object.__setattr__(get_worker_info(), "dataset", dataset)


@cache
def _thread_pools(module_count: int) -> ThreadpoolController:
    """Finding them is slow, so it is done before the fork, and again only after new imports."""
    return ThreadpoolController()


def data_loader(dataset: Any, job: Job, config: Config, **more: Any) -> Any:
    """A loader whose dataset makes whole batches."""
    if config.num_workers:
        is_forked = job.start_method == START_METHOD
        dataset = dataset if is_forked else sent(dataset, job)
        more = {
            "prefetch_factor": config.prefetch,
            "persistent_workers": bool(config.options.get("persistent")),
            "multiprocessing_context": job.start_method,
            "worker_init_fn": worker_start(job) if is_forked else _start_a_new_interpreter,
            "timeout": job.loader_options.timeout,
        } | more
    pins = bool(config.options.get("pin_memory")) and torch.cuda.is_available()
    with _any_worker_count():
        return DataLoader(
            dataset,
            batch_size=None,
            collate_fn=Pinnable if pins else _as_it_is,
            num_workers=config.num_workers,
            pin_memory=pins,
            generator=torch.Generator(),  # else it draws from the user's
            **more,
        )


def _as_it_is(batch: Any) -> Any:
    return batch


def _start_a_new_interpreter(number: int) -> None:
    info: Any = get_worker_info()
    worker_start(info.dataset.job, is_in_the_worker=True)(number)


def timed_out(seconds: float) -> RuntimeError:
    """In torch's own words."""
    return RuntimeError(f"DataLoader timed out after {seconds} seconds")


def batches_of(iterator: Any) -> Iterator[Any]:
    """Workers that have timed out are ended at once, where torch would wait five seconds for each."""
    try:
        yield from iterator
    except RuntimeError as error:
        if str(error).startswith("DataLoader timed out"):
            for worker in iterator._workers:
                worker.terminate()  # on its parent's SIGTERM, a worker exits with no error
        raise


def start(loader: Any) -> Iterator[Any]:
    # torch draws a seed on the default device, and our generator is the CPU's.
    with _any_worker_count(), nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"):
        return iter(loader)


def stop(iterator: Any) -> None:
    """End the workers now. Left to the garbage collector, they live as long as any traceback refers to them."""
    if hasattr(iterator, "_shutdown_workers"):
        iterator._shutdown_workers()


def in_a_worker(job: Job, work: Callable[[], bytes], seconds: float) -> bytes:
    """Where the user's code finds things as it does in a `DataLoader`, and leaves no trace in their process."""

    class Once:
        def __getitem__(self, index: int) -> bytes:
            return work()

    if multiprocessing.current_process().daemon:
        raise SpeedtuneError("this process may not start workers")
    config = Config(library="torch", batch_size=1, num_workers=1, prefetch=1)
    results: Any = start(data_loader(Once(), job, config, sampler=[0], timeout=max(seconds, 0.001)))
    try:
        return next(results)
    except BaseException:
        if results._worker_pids_set:  # or torch would raise an error of its own about the kill, in place of this one
            torch.utils.data._utils.signal_handling._remove_worker_pids(id(results))
            results._worker_pids_set = False
        for worker in results._workers:  # which may hang
            worker.kill()
        raise
    finally:
        stop(results)


def _any_worker_count() -> warnings.catch_warnings:
    """More workers than cores is right for data that waits on a disk, and here it was measured."""
    return warnings.catch_warnings(action="ignore", category=UserWarning)


def slots_for(job: Job, config: Config, borrowers: int = 1) -> Slots:
    is_pinned = config.options.get("pin_memory")  # by a thread that must see the tensors
    has_slots = config.num_workers and job.start_method == START_METHOD and not is_pinned
    return Slots(config.num_workers * config.prefetch + borrowers * WITH_THE_CALLER if has_slots else 0)


class _Batches(Dataset[Any]):
    def __init__(self, fetch: Fetch, slots: Slots, *, freezes: bool) -> None:
        self._fetch, self._slots, self._freezes = fetch, slots, freezes

    def __getitem__(self, lent: tuple[Task, int | None]) -> Any:
        if self._freezes:  # else a worker's first full collection copies every page of its parent that holds an object
            self._freezes = False
            gc.freeze()
        return made_in_a_slot(partial(self._fetch, lent[0]), self._slots, lent[1])


class _Lending:
    def __init__(self, slots: Slots) -> None:
        self._slots = slots
        self.tasks: Sequence[Task] = ()

    def __iter__(self) -> Iterator[tuple[Task, int | None]]:
        return ((task, self._slots.lend()) for task in self.tasks)


class PoolReader(Reader):
    """Hands tasks to a `DataLoader`'s workers, each with a slot for its batch if one is free."""

    def __init__(self, fetch: Fetch, job: Job, config: Config, *, as_a_plain_loader: bool = False) -> None:
        """`as_a_plain_loader` is for the baseline, whose batches travel as the user's own do."""
        self._slots = Slots(0) if as_a_plain_loader else slots_for(job, config)
        self._tasks = _Lending(self._slots)
        batches = _Batches(fetch, self._slots, freezes=bool(config.num_workers) and not as_a_plain_loader)
        self._loader = data_loader(batches, job, config, sampler=self._tasks)
        self._iterator: Iterator[Any] | None = None

    def epoch(self, tasks: Sequence[Task]) -> Generator[Any, None, None]:
        self._tasks.tasks = tasks
        if tasks:  # for a worker_init_fn that reads `torch.initial_seed()`
            self._loader.generator.manual_seed(tasks[0].seed)
        self._iterator = start(self._loader)
        for each in batches_of(self._iterator):
            yield received(each, self._slots)

    def close(self) -> None:
        stop(self._iterator)
        self._iterator = self._loader = None
