"""Seed the user's code for each batch, so that a seed or a loaded state reproduces the augmentation."""

import pickle
import random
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
    """A seeder of the global generators and those in the user's objects, whose copies would repeat in each worker."""

    def __init__(self, find_own: Callable[[], Sequence[Any]] = list) -> None:
        self._find_own = find_own
        self._seeded: list[tuple[Any, int]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Seeder, (self._find_own,)

    def refresh(self) -> list[tuple[Any, int]]:
        """Find the generators again and assign each a seed index. Those in equal states share one, and stay equal."""
        own, numbers = self._find_own(), dict[bytes, int]()
        grouped = [(each, len(GLOBALS) + numbers.setdefault(_value(each), len(numbers))) for each in own]
        self._seeded = [*zip(GLOBALS, range(len(GLOBALS)), strict=True), *grouped]
        return self._seeded

    def _generators(self) -> list[tuple[Any, int]]:
        return self.refresh() if self._seeded is None else self._seeded

    @contextmanager
    def sparing_what_is_seeded(self) -> Iterator[None]:
        """Stop seeding any generator whose state this block changes, such as one that a `worker_init_fn` seeds."""
        before = [(pair, _value(pair[0])) for pair in self._generators()]
        yield
        self._seeded = [pair for pair, value in before if _value(pair[0]) == value]

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Seed the generators for the block, and restore their states afterwards. This is not thread-safe."""
        generators = self._generators()
        states = [_state_of(generator) for generator, _ in generators]
        numbers = _numbers(seed, 1 + max((place for _, place in generators), default=0))
        for generator, place in generators:
            _reseed(generator, numbers[place])
        try:
            yield
        finally:
            for (generator, _), state in zip(generators, states, strict=True):
                _restore(generator, state)


seeded = Seeder().seeded
