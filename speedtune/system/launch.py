"""Under a launcher such as torchrun, every rank calls `tune()`. Rank 0 tunes, and the others wait for its result.

They wait on the rendezvous store. In a collective they would time out, and spin on the cores being measured.
"""

import json
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import timedelta
from functools import cache
from itertools import count
from typing import Any

import torch

from speedtune import errors
from speedtune.errors import SpeedtuneError, one_line
from speedtune.system.machine import is_a_slurm_task
from speedtune.system.torch_internals import default_store

_RANK_VARIABLES = re.compile(
    r"(LOCAL_|GROUP_|ROLE_|NODE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|ROLE_NAME|TORCHELASTIC_.*"
    r"|SLURM_(PROCID|LOCALID|NTASKS)|OMPI_COMM_WORLD_.*|PMI_(RANK|SIZE)"
)
_FIRST_PORT, _PORTS = 25_000, 4_000
"""This range of ports lies above Lightning's, and below torch's default port."""
_POLL_SECONDS = 0.25
_SILENCE_SECONDS = 600.0

_calls = count()


def without_rank_variables(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if not _RANK_VARIABLES.fullmatch(name)}


def in_a_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def rank_and_world() -> tuple[int, int]:
    if in_a_group():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    rank, world = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    launched = rank.isdigit() and world.isdigit() and {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()
    if launched:
        return int(rank), int(world)
    return (int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])) if _is_a_slurm_rank() else (0, 1)


def task_and_tasks() -> tuple[int, int]:
    """Return the same as `rank_and_world`, but count srun's tasks even if they are not ranks of one job."""
    if rank_and_world()[1] == 1 and is_a_slurm_task():
        return int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])
    return rank_and_world()


def _is_a_slurm_rank() -> bool:
    """Return whether srun's tasks form one job, which needs a rendezvous address or Lightning to supply one."""
    frameworks = {"lightning", "lightning_fabric", "pytorch_lightning"}
    return is_a_slurm_task() and ("MASTER_ADDR" in os.environ or not frameworks.isdisjoint(sys.modules))


def _meeting_place() -> tuple[str, int]:
    if {"RANK", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():  # Otherwise a child may need that port.
        return os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    nodes = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_NODELIST") or "127.0.0.1"
    first = re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]  # The list reads like gpu[07-09,12],big3.
    step = 97 * int(os.environ.get("SLURM_JOB_ID", 0)) + int(os.environ.get("SLURM_STEP_ID", 0))
    return os.environ.get("MASTER_ADDR", first), _FIRST_PORT + step % _PORTS


def ranks_on_this_node(world: int | None = None) -> int:
    world = world or rank_and_world()[1]
    for name in ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE"):
        if os.environ.get(name, "").isdigit():
            return max(1, min(world, int(os.environ[name])))
    if is_a_slurm_task() and (first := re.match(r"\d+", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))):
        return max(1, min(world, int(first[0])))  # The variable reads like 4(x2),3.
    return min(world, torch.cuda.device_count() or world) if world > 1 else 1


def from_rank_zero(work: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Run `work` on rank 0, and return its result or raise its error on every rank."""
    rank, world = rank_and_world()
    if world == 1:
        return work()
    store = default_store() if in_a_group() else _rendezvous_store(rank)
    key = f"speedtune/{next(_calls)}"
    return _follow(store, key) if rank else _lead(store, key, work, world)


@cache
def _rendezvous_store(rank: int) -> Any:
    """Return the store that `init_process_group` will use: torchrun's, or else one that rank 0 hosts and shares."""
    hosts = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    (address, port), timeout = _meeting_place(), timedelta(seconds=_SILENCE_SECONDS)
    return torch.distributed.TCPStore(address, port, None, hosts, timeout, wait_for_workers=False, multi_tenant=True)


def _lead(store: Any, key: str, work: Callable[[], dict[str, Any]], world: int) -> dict[str, Any]:
    done = threading.Event()

    def beat() -> None:
        with suppress(RuntimeError):
            while not done.wait(5):
                store.add(f"{key}/alive", 1)

    (beating := threading.Thread(target=beat, daemon=True)).start()
    word: dict[str, Any]
    try:
        word = {"result": (result := work())}
    except BaseException as error:
        word = {
            "error": type(error).__name__,
            "text": str(error) if isinstance(error, SpeedtuneError) else one_line(error),
        }
        raise
    finally:
        done.set()
        beating.join()
        _answer(store, key, json.dumps(word), world - 1)
    return result


def _answer(store: Any, key: str, word: str, others: int) -> None:
    """Post the result to each waiting rank's ticket, so that none reads a stale one if the store outlives a restart.

    Wait briefly for the ranks: the store may end with this process, and a launcher then ends the others.
    """
    expected, deadline = store.add(f"{key}/heard", 0) + others, time.monotonic() + 5
    answered = max(0, store.add(f"{key}/tickets", 0) - others)
    while missing := max(0, expected - store.add(f"{key}/heard", 0)):
        is_late = time.monotonic() > deadline
        last = store.add(f"{key}/tickets", 0) + is_late * missing
        for ticket in range(answered + 1, last + 1):
            store.set(f"{key}/{ticket}", word)
        if is_late:
            return
        answered = last
        time.sleep(_POLL_SECONDS / 5)


def _follow(store: Any, key: str) -> dict[str, Any]:
    beats, heard = 0, time.monotonic()
    try:
        answer = f"{key}/{store.add(f'{key}/tickets', 1)}"
        while not store.check([answer]):
            time.sleep(_POLL_SECONDS)
            if (now := store.add(f"{key}/alive", 0)) != beats:
                beats, heard = now, time.monotonic()
            elif time.monotonic() - heard > _SILENCE_SECONDS:
                raise SpeedtuneError("Rank 0 has not been in tune() for ten minutes. Every rank must call it.")
        word = json.loads(store.get(answer))
        store.add(f"{key}/heard", 1)
    except RuntimeError as error:
        raise SpeedtuneError(f"Lost rank 0 while it was tuning: {one_line(error)}") from None
    if "error" in word:
        kind = getattr(errors, word["error"], SpeedtuneError)
        raise kind(f"On rank 0: {word['text']}")
    return word["result"]
