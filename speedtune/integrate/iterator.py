"""The iterator of a loader that is being tuned."""

from collections import deque
from time import perf_counter
from typing import Any

from torch.utils.data.dataloader import _BaseDataLoaderIter

from speedtune.errors import one_line
from speedtune.integrate.passes import PASS, Pass
from speedtune.integrate.pools import FastPool, Fault, Order, Pool
from speedtune.integrate.samplers import HELD_BACK
from speedtune.integrate.windows import SHORT_PASS
from speedtune.reuse.workers import LONGEST_SECONDS
from speedtune.system.seeding import seed_from
from speedtune.system.signals import is_from_a_handler

PATIENCE = 8.0
"""Seconds that one of our workers may be later than the loader's own have ever been."""


class TunedIterator(_BaseDataLoaderIter):
    """It draws from the loader's sampler when torch's iterator would, and hands each draw to the present pool.

    A change of setting only changes the pool for later draws. The old one delivers what it holds, and then ends.
    """

    def __init__(self, loader: Any) -> None:
        self._pool: Pool | None = None
        self._own: Pool | None = None
        """With persistent workers, which keep their state while ours stand in."""
        self._sent: deque[tuple[Order, Pool]] = deque()
        self._passes = self._pools = 0
        super().__init__(loader)
        stock = "MultiProcessing" if self._num_workers else "SingleProcess"
        self._profile_name = f"enumerate(DataLoader)#_{stock}DataLoaderIter.__next__"
        self._stays = bool(self._persistent_workers and self._num_workers)
        self._pass.arguments.pin_memory = self._pin_memory  # torch has warned already if it cannot
        if self._num_workers:
            loader.check_worker_number_rationality()
            super()._reset(loader, first_iter=True)
        self._begin()

    @property
    def _pass(self) -> Pass:
        return getattr(self, PASS)

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        before = self._pass
        super()._reset(loader, first_iter)
        if self._pass is before:  # speedtune has been disabled
            setattr(self, PASS, before.following(perf_counter()))
        self._passes += 1
        for pool in {pool for _, pool in self._sent} - {self._pool, self._own}:
            pool.close()
        self._sent.clear()
        try:
            for pool in filter(None, dict.fromkeys([self._own, self._pool])):
                pool.begin_another_pass(self._patience)
        except Fault as fault:
            self._unsent.clear()
            self._fall_back(str(fault))
        self._begin()

    def _begin(self) -> None:
        self._unsent: deque[Order] = deque()
        self._drawn = self._early = 0
        self._refused: object = ()
        self._follow(is_fresh=not self._passes)
        for _ in range(self._pass.own_depth):
            self._draw_in_turn()
        self._submit()
        self._pass.started()

    @property
    def _patience(self) -> float:
        patience = PATIENCE + self._pass.tuner.longest_wait
        return min(patience, self._timeout) if self._timeout else patience

    def _next_data(self) -> Any:
        if self._pass.has_ended and not self._stays and self._num_workers:
            raise StopIteration
        if not self._num_workers:
            self._draw_in_turn()
        if self._unsent or self._sent:
            self._follow()
            self._submit()
        while self._sent:
            pool = self._sent[0][1]
            held = pool.held
            try:
                return pool.take(self._patience)
            except Fault as fault:
                self._fall_back(str(fault))
                self._submit()
            finally:
                # An error of the dataset's uses its batch up. A timeout or Ctrl-C does not.
                if self._sent and self._sent[0][1] is pool:
                    self._move_on(pool, held - pool.held)
        self._end_pass()
        raise StopIteration

    def _move_on(self, pool: Pool, batches: int) -> None:
        current = self._pass
        current.setting, current.workers, current.depth = pool.setting, pool.workers, pool.depth
        for _ in range(batches):
            self._sent.popleft()
            if self._num_workers:
                self._draw_in_turn()
        self._close_if_unused(pool)
        self._submit()

    def _draw_in_turn(self) -> None:
        if self._early:
            self._early -= 1
        else:
            self._draw()

    def _draw(self) -> bool:
        try:
            index = self._next_index()
        except StopIteration:
            return False
        self._unsent.append(Order(self._drawn, index, self._seed(self._drawn)))
        self._drawn += 1
        return True

    def _seed(self, number: int) -> int:
        return seed_from(self._base_seed, self._rank, self._passes, number)

    def _submit(self) -> None:
        if (pool := self._pool) is None:
            return
        while pool.held < max(1, pool.depth):
            if not self._unsent:
                may_be_early = 0 < self._drawn < (self._pass.settled_length or 0) - HELD_BACK
                if not (pool.setting and pool.workers and may_be_early and self._draw()):
                    return
                self._early += 1
            pool.submit(order := self._unsent.popleft())
            self._sent.append((order, pool))

    def _follow(self, *, is_fresh: bool = False) -> None:
        """Change to the tuner's setting where that is safe. `is_fresh` says that the dataset has just been noted."""
        current, pool = self._pass, self._pool
        wanted = current.tuner.setting_for(current)
        if isinstance(pool, FastPool):
            if not self._num_workers and current.changes.has_just_changed():
                current.tuner.changed_in_a_pass()
                self._recall()
                wanted = None
            elif not pool.way.is_usable:
                wanted = wanted if current.tuner.way_for(wanted) not in (None, pool.way) else None
        is_draining = self._sent and self._sent[0][1] is not self._pool
        if self._pool and (is_draining or wanted in (self._pool.setting, self._refused)):
            return
        if wanted and not (is_fresh or current.changes.is_as_noted()):
            self._refused = wanted
            current.tuner.refused(current, self._pool.setting if self._pool else None)
            if isinstance(self._pool, FastPool) and not self._pool.way.is_usable:
                self._use(self._own_pool())
        elif wanted:
            self._start(wanted)
        # New workers of its own would see what has changed in this pass, and so ours stay unless they cannot.
        elif self._pool and self._num_workers and self._is_optional() and not current.changes.is_as_noted():
            self._refused = None
            current.tuner.refused(current, self._pool.setting)
        else:
            self._use(self._own_pool())
        if self._pool is None:
            self._use(self._own_pool())

    def _is_optional(self) -> bool:
        return isinstance(self._pool, FastPool) and self._pool.way.is_usable and self._own is None

    def _start(self, setting: Any) -> None:
        current = self._pass
        idle, current.state.idle_pool = current.state.idle_pool, None
        way = current.tuner.way_for(setting)
        assert way is not None
        digest = current.changes.digest
        if idle and (idle.setting, idle.way, idle.digest) == (setting, way, digest) and idle.age < LONGEST_SECONDS:
            self._use(idle)
            return
        try:
            if idle:
                idle.close()
            self._use(FastPool(current.arguments, self._pool_seed(), way, setting, current.changes))
        except Exception as error:
            if is_from_a_handler(error):
                raise
            self._fall_back(f"another setting could not start ({one_line(error)})")

    def _own_pool(self) -> Pool:
        pool = self._own or Pool(self._pass.arguments, self._pool_seed())
        self._own = pool if self._stays else None
        return pool

    def _pool_seed(self) -> int:
        """Workers that start in the middle of a pass must not repeat the draws of the first ones."""
        self._pools += 1
        return self._base_seed if self._pools == 1 else self._seed(-self._pools)  # type: ignore[return-value]

    def _use(self, pool: Pool) -> None:
        before, self._pool = self._pool, pool
        if before:
            self._close_if_unused(before)

    def _close_if_unused(self, pool: Pool) -> None:
        if pool is not self._pool and pool is not self._own and not pool.held:
            pool.close()

    def _recall(self) -> None:
        """Take back every order, from the first that one of our pools holds."""
        kept: deque[tuple[Order, Pool]] = deque()
        while self._sent and not isinstance(self._sent[0][1], FastPool):
            kept.append(self._sent.popleft())
        holders = {self._pool, *(pool for _, pool in self._sent)}
        self._unsent.extendleft(order for order, _ in reversed(self._sent))
        self._sent, self._pool = kept, None
        for pool in filter(None, holders):
            if isinstance(pool, FastPool):
                pool.abandon()
            elif not any(pool is holder for _, holder in kept):
                pool.begin_another_pass(self._patience) if pool is self._own else pool.close()

    def _fall_back(self, reason: str) -> None:
        self._pass.tuner.give_up(reason)
        if not (self._pool and self._pool.setting is None and all(pool is self._pool for _, pool in self._sent)):
            self._recall()
            self._use(self._own_pool())

    def _end_pass(self) -> None:
        if self._stays or (pool := self._pool) is None:
            return
        current, self._pool = self._pass, None
        if isinstance(pool, FastPool) and pool.workers and pool.way.may_keep_workers and current.age < SHORT_PASS:
            current.state.idle_pool = pool
        else:
            pool.close()

    @property
    def _workers(self) -> list[Any]:
        """Frameworks end a loader's workers through this and `_shutdown_workers`."""
        return [worker for pool in self._all_pools() if pool.workers for worker in pool._iterator._workers]

    def _shutdown_workers(self) -> None:
        for pool in self._all_pools():
            pool.close()

    def _all_pools(self) -> list[Pool]:
        return list(filter(None, dict.fromkeys([self._pool, self._own, *(pool for _, pool in self._sent)])))
