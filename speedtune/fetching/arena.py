"""Reusable shared memory for passing batches from workers, which avoids allocating new pages for every batch.

Each worker fills slots in its own segment. A slot is free again once the training process has dropped every tensor in
it, and every process forked in the meantime, which may still see those tensors, has exited. If a slot is sent to
another process by any other means, there is no telling when that process drops it, so the arena closes permanently.
"""

import ctypes
import mmap
import os
import sys
import weakref
from contextlib import suppress
from itertools import count
from multiprocessing.reduction import DupFd
from typing import Any, NamedTuple

import numpy as np
import psutil

from speedtune.system.launch import ranks_on_this_node
from speedtune.system.machine import free_memory

_SEGMENT_BYTES = 2**30
_MEMORY_SHARE = 0.25
"""A loader's arena may use this share of the free memory. Batches beyond that use torch's own shared memory."""
_SLOTS = 1023
_OFFSET, _SIZE, _SENT, _RETURNED = range(4)
_HEADER = (_SLOTS + 1) * 4 * 8
_CLOSE_ON_EXEC = 1
_POPULATE_READ, _POPULATE_WRITE = 22, 23
"""These `madvise` options map all of a slot's pages in one call, instead of one page fault each."""


class _Forks:
    """The processes forked during some period. They inherit a pipe's write end, so EOF shows that all have exited."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._reading, writing = os.pipe()
        self._writing: int | None = writing
        os.set_blocking(self._reading, False)
        weakref.finalize(self, _close, self._pid, self._reading).atexit = False

    @property
    def is_open(self) -> bool:
        """Return whether further forks can join this group."""
        return self._writing is not None and self._pid == os.getpid()

    def have_ended(self) -> bool:
        if self._writing is not None:
            writing, self._writing = self._writing, None
            os.close(writing)
        try:
            return os.read(self._reading, 1) == b""
        except BlockingIOError:
            return False


def _close(pid: int, descriptor: int) -> None:
    if os.getpid() == pid:
        os.close(descriptor)


def _file_in_memory() -> int:
    """Create a memfd through the C library, since conda's builds of Python lack `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"speedtune batches", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "A file in memory could not be created.")
    return descriptor


def new_arena(workers: int) -> "Arena | None":
    """Return an arena for this many workers, or None if batches must fall back to torch's own shared memory."""
    segment = min(_SEGMENT_BYTES, int(free_memory() * _MEMORY_SHARE / ranks_on_this_node() / workers))
    with suppress(OSError):  # A limit on address space or file size may forbid it.
        return Arena(workers, segment) if sys.platform == "linux" and segment >= 2**20 else None
    return None


class Slot(NamedTuple):
    """A range of bytes in one worker's segment."""

    arena: "Arena"
    worker: int
    number: int
    array: np.ndarray


class Arena:
    """One in-memory file with a segment of slots for each worker. Only pages that have been written use memory."""

    def __init__(self, workers: int, segment: int, descriptor: Any = None) -> None:
        self.workers, self._segment = workers, segment // mmap.PAGESIZE * mmap.PAGESIZE
        self._descriptor = descriptor.detach() if descriptor else _file_in_memory()
        self._pid = os.getpid()
        weakref.finalize(self, _close, self._pid, self._descriptor).atexit = False
        if descriptor is None:
            os.ftruncate(self._descriptor, workers * self._segment)
        self._memory = mmap.mmap(self._descriptor, workers * self._segment)
        self._tables = np.ndarray((workers, _SLOTS, 4), np.int64, self._memory, 0, (self._segment, 32, 8))
        self._closed = np.ndarray((), np.int64, self._memory, _HEADER - 8)
        self.pids: list[int] | None = None
        """These are the process ids of the workers that use the arena, or None until they have started."""
        self._held: dict[int, tuple[int, int, list[_Forks | None]]] = {}
        self._dropped: list[int] = []
        self._tokens = count()
        self._filling: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()
        """In a worker, these are the arrays of the slots that it still references."""
        self._mapped: set[int] = set()
        _arenas.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Arena, (self.workers, self._segment, DupFd(self._descriptor))

    @property
    def is_closed(self) -> bool:
        return bool(self._closed)

    def close(self) -> None:
        """Stop all processes from reusing or allocating slots."""
        self._closed[...] = 1

    def is_idle(self) -> bool:
        return self.pids is not None and not any(map(psutil.pid_exists, self.pids))

    def lend(self) -> None:
        """Prepare the arena for new workers. Slots that the previous workers sent but nobody received are freed."""
        self.pids = None
        self._reclaim()
        self._tables[:, :, _RETURNED] = self._tables[:, :, _SENT]
        for worker, slot, _ in list(self._held.values()):
            self._tables[worker, slot, _RETURNED] -= 1

    def take(self, worker: int, size: int) -> Slot | None:
        """In a worker, return `size` bytes of a free slot, or None if the segment is full."""
        table = self._tables[worker]
        used = int(np.count_nonzero(table[:, _SIZE]))
        sizes = table[:used, _SIZE]
        fits = (table[:used, _SENT] == table[:used, _RETURNED]) & (size <= sizes) & (sizes <= 2 * size + mmap.PAGESIZE)
        free = (each for each in np.flatnonzero(fits).tolist() if each not in self._filling)
        slot = next(free, used)
        if self.is_closed:  # Check this last: the arena closes before the slot that closed it appears free.
            return None
        if slot == used:
            step = max(mmap.PAGESIZE, 1 << max(0, size.bit_length() - 4))
            start, room = int(table[used - 1, :2].sum()) if used else _HEADER, -(-size // step) * step
            if used == _SLOTS or start + room > self._segment:
                return None
            table[slot, :2] = start, room
        if slot not in self._mapped:
            self._mapped.add(slot)
            with suppress(OSError):  # Linux has had these since 5.14.
                advice = _POPULATE_WRITE if slot == used else _POPULATE_READ
                self._memory.madvise(advice, worker * self._segment + int(table[slot, _OFFSET]), size)
        taken = self.slot(worker, slot, size)
        self._filling[slot] = taken.array
        return taken

    def send(self, slot: Slot) -> None:
        """In a worker, mark a slot as sent to the training process."""
        self._tables[slot.worker, slot.number, _SENT] += 1

    def receive(self, worker: int, slot: int, size: int) -> Slot:
        """In the training process, return a slot that a worker sent. It is not reused while its array is alive."""
        self._reclaim()
        received, token = self.slot(worker, slot, size), next(self._tokens)
        self._held[token] = worker, slot, []
        weakref.finalize(received.array, self._drop, token).atexit = False
        return received

    def slot(self, worker: int, slot: int, size: int) -> Slot:
        start = worker * self._segment + self._tables[worker, slot, _OFFSET]
        return Slot(self, worker, slot, np.frombuffer(self._memory, np.uint8, size, start))

    def _drop(self, token: int) -> None:
        if os.getpid() != self._pid:
            return
        worker, slot, forks = self._held[token]
        if all(each is not None and each.have_ended() for each in forks):
            del self._held[token]
            self._tables[worker, slot, _RETURNED] += 1
        else:
            self._dropped.append(token)

    def _reclaim(self) -> None:
        for _ in range(len(self._dropped)):
            with suppress(IndexError):
                self._drop(self._dropped.pop(0))


_arenas: "weakref.WeakSet[Arena]" = weakref.WeakSet()
_latest: "weakref.ref[_Forks] | None" = None


def _before_fork() -> None:
    """Prevent the reuse of every slot that is now in use, until the process about to be forked has exited."""
    global _latest
    held = [forks for arena in list(_arenas) if arena._pid == os.getpid() for *_, forks in list(arena._held.values())]
    latest = _latest() if _latest else None
    if held and not (latest and latest.is_open):
        ended = {each for each in {each for forks in held for each in forks} if each and each.have_ended()}
        for forks in held:
            forks[:] = [each for each in forks if each not in ended]
        latest = None  # With no pipe to show when the process exits, the slots are never reused.
        with suppress(OSError):
            _latest = weakref.ref(latest := _Forks())
    for forks in held:
        if latest not in forks:
            forks.append(latest)


os.register_at_fork(before=_before_fork)
