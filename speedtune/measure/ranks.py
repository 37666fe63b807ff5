"""One trial as several `torch.distributed` ranks.

The trial's process is rank 0, and alone runs the meter. Whatever it asks of its loader and step, it first tells the
other ranks to do too. So all take the same steps, and a batch counts when the slowest rank has its own.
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

Build = Callable[[int], tuple[Any, Step | None]]
"""Gives a rank its loader and its step."""


def rank_gpus(ranks: int, count: int, first: int | None) -> list[int | None]:
    """Where a launcher shows this process only its own GPU, the other ranks have none, and only load."""
    if count < ranks:
        return [(first or 0) if count else None, *[None] * (ranks - 1)]
    return [((first or 0) + rank) % count for rank in range(ranks)]


class RankGroup:
    """A loader's face, and a step's, over all ranks."""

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
        """When another rank fails, all that this one sees is a closed connection."""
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
        """A rank answers with the samples that it has delivered, or with what went wrong."""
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
        with suppress(OSError):  # a control group may confine us to our own
            os.sched_setaffinity(0, cpus[rank])
    if (gpu := gpus[rank]) is not None:
        torch.cuda.set_device(gpu)
    store = torch.distributed.FileStore(meeting, ranks)
    backend = "gloo" if None in gpus else "cpu:gloo,cuda:nccl"
    torch.distributed.init_process_group(backend, store=store, rank=rank, world_size=ranks)
    return build(rank)


def wait_for_device(device: str) -> None:
    """Also for a step that takes its batches on the CPU, and moves them itself."""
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
