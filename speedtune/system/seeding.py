"""Seed the user's code for each batch, so that a seed or a loaded state reproduces the augmentation."""

import pickle
import random
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

GENERATORS = (random.Random, np.random.RandomState, np.random.BitGenerator, torch.Generator)
GLOBALS = (random._inst, np.random.mtrand._rand, torch.default_generator)
_TORCH = 2


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.BitGenerator):
        return generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _restore(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.BitGenerator):
        generator.state = state
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)


def _reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.BitGenerator):
        generator.state = type(generator)(seed).state
    else:
        (generator.manual_seed if isinstance(generator, torch.Generator) else generator.seed)(seed)


def _value(generator: Any) -> bytes:
    state = _state_of(generator)
    return state.numpy().tobytes() if isinstance(state, torch.Tensor) else pickle.dumps(state)


def _numbers(seed: int, count: int) -> list[int]:
    """Return a different seed per generator. The global ones are all Mersenne Twisters, so equal seeds correlate."""
    return np.random.SeedSequence(seed).generate_state(count).tolist()


def torch_generator(seed: int) -> torch.Generator:
    """Return a new generator in the state that `seeded` gives torch's global one."""
    return torch.Generator().manual_seed(_numbers(seed, len(GLOBALS))[_TORCH])


class Seeder:
    """A seeder of the global generators and those in the user's objects, whose copies would repeat in each worker.

    Generators in equal states form a group, which gets one seed and so stays equal. With `joins_globals`, one of the
    user's can be in a group with a global one. That is for code that had no workers, since torch reseeds only those.
    """

    def __init__(self, find_own: Callable[[], Sequence[Any]] = list, joins_globals: bool = False) -> None:
        self._find_own, self._joins_globals = find_own, joins_globals
        self._seeded: list[tuple[Any, int]] | None = None
        self._has_run = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Seeder, (self._find_own, self._joins_globals)

    def refresh(self) -> list[tuple[Any, int]]:
        """Find the generators again, and return each with the number of its group."""
        self._seeded, self._has_run = [(each, group) for group, each in enumerate(GLOBALS)], False
        own = self._find_own()
        groups = {_value(each): group for each, group in self._seeded if own and self._joins_globals}
        for each in own:
            self._seeded.append((each, groups.setdefault(_value(each), len(self._seeded))))
        return self._seeded

    def _generators(self) -> list[tuple[Any, int]]:
        return self.refresh() if self._seeded is None else self._seeded

    @contextmanager
    def sparing_what_is_seeded(self) -> Iterator[None]:
        """Stop seeding each global generator that the block changes, and all the user's if it changes or adds one."""
        generators = self._generators()
        own = [(each, _state_of(each)) for each, _ in generators[len(GLOBALS) :]]
        for each, _ in own:  # Otherwise, seeding one to the state that it already has would go unnoticed.
            _reseed(each, zlib.crc32(_value(each)))
        before = {id(each): _value(each) for each, _ in generators}
        yield
        changed = {id(each): _value(each) for each in (*GLOBALS, *(self._find_own() if own else ()))}
        changed = {key: value for key, value in changed.items() if before.get(key) != value}
        for each, state in own:
            if id(each) not in changed and _value(each) not in changed.values():  # A new copy of it must stay equal.
                _restore(each, state)
        spares_own = not changed.keys() <= set(map(id, GLOBALS))
        self._seeded = [
            pair for pair in generators[: len(GLOBALS) if spares_own else None] if id(pair[0]) not in changed
        ]
        self._has_run = spares_own

    @contextmanager
    def seeded(self, seed: int, carried: list[Any] | None = None) -> Iterator[None]:
        """Seed the generators for the block, and restore their states afterwards. This is not thread-safe.

        Blocks that share a list `carried` are seeded only once: each goes on from where the last one ended.
        """
        generators = self._generators()
        states = [_state_of(generator) for generator, _ in generators]
        numbers = _numbers(seed, 1 + max((group for _, group in generators), default=0))
        for place, (generator, group) in enumerate(generators):
            _restore(generator, carried[place]) if carried else _reseed(generator, numbers[group])
        try:
            yield
        finally:
            if not self._has_run and generators and generators[-1][1] >= len(GLOBALS):
                self._adopt_copies(generators, states)
            if carried is not None:
                carried[:] = [_state_of(generator) for generator, _ in generators]
            for (generator, _), state in zip(generators, states, strict=True):
                _restore(generator, state)

    def _adopt_copies(self, generators: list[tuple[Any, int]], states: list[Any]) -> None:
        """Put each generator that the first batch has copied from a seeded one into that one's group."""
        self._has_run, known = True, {id(each) for each, _ in generators}
        places = {_value(each): place for place, (each, _) in enumerate(generators)}
        for each in self._find_own():
            if id(each) not in known and (place := places.get(_value(each))) is not None:
                generators.append((each, generators[place][1]))
                states.append(states[place])


seeded = Seeder().seeded
