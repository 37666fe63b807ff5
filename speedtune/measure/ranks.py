"""Run one trial as several `torch.distributed` ranks.

The trial's process is rank 0, and only it runs the meter. It sends each call on its loader and step to the other ranks
first. So all ranks take the same steps, and a batch counts only once the slowest rank has its own.
"""

import multiprocessing.util
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import torch

from speedtune.errors import SpeedtuneError, one_line
from speedtune.measure.training import Step
from speedtune.system.launch import in_a_group

_END = object()

Build = Callable[[int], tuple[Any, Step | None]]  # It returns a rank's loader and step.


def rank_gpus(ranks: int, count: int, first: int | None) -> list[int | None]:
    """Return each rank's GPU. With too few GPUs, as when a launcher shows only ours, the other ranks only load data."""
    if count < ranks:
        return [(first or 0) if count else None, *[None] * (ranks - 1)]
    return [((first or 0) + rank) % count for rank in range(ranks)]


class RankGroup:
    """A stand-in for a loader and a step, which repeats each call on all ranks."""

    def __init__(self, gpus: list[int | None], cpus: list[list[int]], device: str, build: Build) -> None:
        meeting = os.path.join(tempfile.mkdtemp(dir=multiprocessing.util.get_temp_dir()), "store")
        self._device, self._pipes = device, list[Connection]()
        self._theirs = 0
        join = partial(_join, meeting, gpus, cpus, build)
        for rank in range(1, len(gpus)):
            ours, theirs = multiprocessing.Pipe()
            if not os.fork():
                _follow(theirs, partial(join, rank), device)
            theirs.close()
            self._pipes.append(ours)
        with self.explained():
            self.loader, self._step = join(0)
        self.step = self._take_step if self._step else None

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Raise another rank's error, if there is one, in place of the closed connection that this rank sees."""
        try:
            yield
        except Exception:
            for rank, pipe in enumerate(self._pipes, 1):
                with suppress(OSError, EOFError):
                    if pipe.poll(0.2) and isinstance(problem := pipe.recv(), str):
                        raise SpeedtuneError(f"in rank {rank}: {problem}") from None
            raise

    def _tell(self, *order: Any) -> None:
        for pipe in self._pipes:
            pipe.send(order)

    def synchronize(self) -> None:
        self._tell("synchronize")
        wait_for_device(self._device)
        self._hear()

    def _hear(self) -> None:
        """Collect each rank's count of delivered samples, or raise the error that a rank sent instead."""
        answers = [pipe.recv() for pipe in self._pipes]
        for rank, answer in enumerate(answers, 1):
            if isinstance(answer, str):
                raise SpeedtuneError(f"in rank {rank}: {answer}")
        self._theirs = sum(answers)

    def delivered(self) -> int:
        return self.loader.stats().samples + self._theirs

    def _take_step(self, batch: Any) -> None:
        self._tell("step")
        self._step(batch)  # type: ignore[misc]

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> "RankGroup":
        self._tell("iter")
        self._batches = iter(self.loader)
        return self

    def __next__(self) -> Any:
        self._tell("next")
        batch = next(self._batches, _END)
        self._hear()
        if batch is _END:
            raise StopIteration
        return batch

    def close(self) -> None:
        self._tell("close")
        self._batches.close()

    def forget(self) -> None:
        self._tell("forget")
        self.loader.readers.forget()
        self.synchronize()

    def __bool__(self) -> bool:
        return True

    def state_dict(self) -> dict[str, Any]:
        return self.loader.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._tell("load", state)
        self.loader.load_state_dict(state)


def _join(
    meeting: str, gpus: list[int | None], cpus: list[list[int]], build: Build, rank: int
) -> tuple[Any, Step | None]:
    ranks, loopback = len(gpus), "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    if rank < len(cpus):
        with suppress(OSError):  # A cgroup may confine this process to its own CPUs.
            os.sched_setaffinity(0, cpus[rank])
    if (gpu := gpus[rank]) is not None:
        torch.cuda.set_device(gpu)
    store = torch.distributed.FileStore(meeting, ranks)
    backend = "gloo" if None in gpus else "cpu:gloo,cuda:nccl"
    torch.distributed.init_process_group(backend, store=store, rank=rank, world_size=ranks)
    return build(rank)


def wait_for_device(device: str) -> None:
    """Wait for the accelerator. CUDA counts even with `device='cpu'`, as a step may move its batches itself."""
    if device == "mps":
        torch.mps.synchronize()
    elif torch.cuda.is_initialized():
        torch.cuda.synchronize()
        if ":" in device and not in_a_group():
            torch.cuda.synchronize(device)


def _follow(pipe: Connection, join: Callable[[], tuple[Any, Step | None]], device: str) -> NoReturn:
    try:
        loader, step = join()
        batches: Any = None
        batch = None
        while True:
            order, *arguments = pipe.recv()
            if order == "next":
                batch = next(batches, _END)
                pipe.send(loader.stats().samples)
            elif order == "step" and step:
                if batch is _END:
                    raise SpeedtuneError("it ran out of batches before rank 0, which would hang a job")
                step(batch)
            elif order == "iter":
                batches = iter(loader)
            elif order == "close":
                batches.close()
            elif order == "forget":
                loader.readers.forget()
            elif order == "load":
                loader.load_state_dict(*arguments)
            else:
                wait_for_device(device)
                pipe.send(loader.stats().samples)
    except Exception as error:
        with suppress(OSError):
            pipe.send(one_line(error))
    finally:
        os._exit(1)
