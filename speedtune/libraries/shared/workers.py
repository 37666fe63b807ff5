"""Use torch's `DataLoader` as a worker pool, for the libraries that need one."""

import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from threadpoolctl import ThreadpoolController
from torch.multiprocessing.reductions import reduce_tensor
from torch.utils.data import DataLoader, Dataset, get_worker_info

from speedtune.batches.batchers import batcher_for
from speedtune.batches.checksums import errors_as_damage
from speedtune.batches.plan import Plan, Task
from speedtune.fetching.arena import new_arena
from speedtune.identity.holdings import files_in
from speedtune.libraries.protocol import Knobs, Reader
from speedtune.libraries.shared.spawning import sent
from speedtune.samples.transfer import Pinnable
from speedtune.system.children import end_with_parent, in_workers, start_loader
from speedtune.system.handles import take_own_offsets
from speedtune.system.torch_internals import stop_workers

START_METHOD = "fork"
"""With fork, trials and training start alike on every platform, and no dataset has to be picklable."""
_SMALL_TENSOR = 64 << 10

Fetch = Callable[[Task], Any]
PINNING: Knobs = {"pin_memory": (True, False)}
KNOBS: Knobs = {"persistent": (True, False), **PINNING}


def pool_knobs(plan: Plan) -> Knobs:
    """Return the pool's knobs. User code gets no persistent workers unless it had them: they would miss `set_epoch`."""
    return KNOBS if plan.config.num_workers and (plan.options.persistent or not plan.own_code) else PINNING


def worker_setup(plan: Plan) -> Callable[[], None]:
    """Return the function that a worker calls first. It stops user code from starting a full thread pool in each."""
    pools, files = _thread_pools(len(sys.modules)) if plan.runs_python else None, files_in(plan.own_code)

    def limit() -> None:
        end_with_parent()
        ForkingPickler.register(torch.Tensor, _reduce_tensor)
        if pools is not None:
            take_own_offsets(files)
            _limit_to_one_thread(pools)
            if "cv2" in sys.modules:
                sys.modules["cv2"].setNumThreads(0)

    return limit


def _limit_to_one_thread(pools: ThreadpoolController) -> None:
    """Limit native pools to one thread. After a fork, that makes OpenBLAS start threads that spin for about 0.1 s."""
    pools.limit(limits=1)
    for pool in pools.select(internal_api="openblas").select(threading_layer="pthreads").lib_controllers:
        if hasattr(pool.dynlib, "blas_thread_shutdown_"):  # Stop those threads, as OpenBLAS itself does before a fork.
            pool.dynlib.blas_thread_shutdown_()


@cache
def _thread_pools(module_count: int) -> ThreadpoolController:
    """Find the native thread pools. That is slow, so it is done before the fork, and again only after new imports."""
    return ThreadpoolController()


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    """Send a small tensor through the pipe, since passing the descriptor of shared memory costs a millisecond."""
    if tensor.layout == torch.strided and tensor.nbytes <= _SMALL_TENSOR:
        with suppress(TypeError, RuntimeError):  # NumPy has no equivalent of this tensor.
            return _rebuild_tensor, (tensor.numpy(),)
    return reduce_tensor(tensor)


def _rebuild_tensor(values: Any) -> torch.Tensor:
    return torch.from_numpy(values)


def worker_start(plan: Plan) -> Callable[[int], None]:
    """Return the `worker_init_fn` for our `DataLoader`s, which ends by calling the user's own."""
    limit = worker_setup(plan)

    def begin(number: int) -> None:
        limit()
        if (own := plan.source.own_dataset) is not None:
            show_in_worker_info(own)
        if plan.options.worker_init:
            with plan.seeder.sparing_what_is_seeded():
                plan.options.worker_init(number)

    return begin


def _start_a_new_interpreter(number: int) -> None:
    info: Any = get_worker_info()
    worker_start(info.dataset.plan)(number)


def show_in_worker_info(dataset: Any) -> None:
    """Make `get_worker_info().dataset` the user's dataset, not our wrapper, though torch makes that read-only."""
    object.__setattr__(get_worker_info(), "dataset", dataset)


def in_a_worker(plan: Plan, work: Callable[[], Any], seconds: float = 0) -> Any:
    """Return `work()` run in a worker, where user code has its usual setup and cannot affect this process."""
    (result,) = in_workers(lambda _: work(), [None], 1, begin=worker_start(plan), timeout=seconds)
    return result


def timed_out(seconds: float) -> RuntimeError:
    """Return the timeout error, worded as torch words it."""
    return RuntimeError(f"DataLoader timed out after {seconds} seconds")


class Pool:
    """A `DataLoader` whose dataset makes whole batches, with the shared memory that carries them from the workers."""

    def __init__(self, dataset: Any, plan: Plan, sampler: Any = None) -> None:
        config, self._link, self._generator = plan.config, plan.link, torch.Generator()
        pins = bool(config.options.get("pin_memory")) and torch.cuda.is_available()
        more: dict[str, Any] = {"num_workers": config.num_workers, "sampler": sampler, "generator": self._generator}
        more |= {"collate_fn": Pinnable if pins else _as_it_is, "pin_memory": pins}
        self._stays = bool(config.options.get("persistent"))
        if config.num_workers:
            is_forked = plan.start_method == START_METHOD
            dataset = dataset if is_forked else sent(dataset, plan)
            more |= {"prefetch_factor": config.prefetch, "persistent_workers": self._stays}
            more |= {"multiprocessing_context": plan.start_method, "timeout": plan.options.timeout}
            more["worker_init_fn"] = worker_start(plan) if is_forked else _start_a_new_interpreter
            if self._link:
                self._link.arena, self._link.pins = self._link.arena or new_arena(config.num_workers), pins
        self._loader: Any = cache(partial(DataLoader, dataset, None, **more))
        self._iterator: Any = None

    def batches(self, seed: int) -> Iterator[Any]:
        """Yield an epoch's batches. `seed` seeds any new workers, since a `worker_init_fn` may read their seed."""
        self._generator.manual_seed(seed)
        if self._link and self._link.arena and not (self._stays and self._iterator is not None):
            self._link.arena.lend()
        self._iterator = start_loader(self._loader)
        try:
            yield from self._iterator
        except RuntimeError as error:
            if str(error).startswith("DataLoader timed out"):  # torch would wait five seconds for each worker.
                stop_workers(self._iterator, kill=True)
            raise

    def close(self) -> None:
        stop_workers(self._iterator)
        self._iterator = self._loader = None


def _as_it_is(batch: Any) -> Any:
    return batch


def from_a_copy(plan: Plan, read: Callable[[np.ndarray], Any]) -> Fetch:
    """Return a function that makes a task's batch from the bytes that `read` returns, verifying them on every read."""
    batcher, contents = batcher_for(plan), plan.contents

    def fetch(task: Task) -> Any:
        labels = contents.labels[task.indices]
        with errors_as_damage():
            items = read(task.indices)
            if plan.checksums:
                plan.checksums.check(task.indices, items, labels)
        return batcher(task, contents.shaped(task.indices, items), labels)

    return fetch


class _Fetching(Dataset[Any]):
    def __init__(self, fetch: Fetch) -> None:
        self._fetch = fetch

    def __getitem__(self, task: Task) -> Any:
        return self._fetch(task)


class PoolReader(Reader):
    """A reader that hands tasks to a `DataLoader`'s workers."""

    def __init__(self, fetch: Fetch, plan: Plan) -> None:
        self._tasks: list[Task] = []
        self._pool = Pool(_Fetching(fetch), plan, self._tasks)

    def epoch(self, tasks: Sequence[Task]) -> Generator[Any, None, None]:
        self._tasks[:] = tasks
        yield from self._pool.batches(tasks[0].seed if tasks else 0)

    def close(self) -> None:
        self._pool.close()
